"""Finds the wrong one among shards that were cut by hand. No rank can tell that by itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nbdist.rank.compare.findings import Account, Culprit, HandShard, Spot
from nbdist.text.table import group_by
from nbdist.values.slices import spell_box

Held = Mapping[int, HandShard]  # one parameter, by rank


def first_wrong(
    accounts: Sequence[Account], earliest: Culprit | None
) -> tuple[Spot, tuple[int, ...], str] | None:
    """The parameter, the ranks and the reason, unless something else departs before it."""
    pairs = ((each.rank, shard) for each in accounts for shard in each.hand_shards)
    by_place = group_by(pairs, lambda pair: pair[1].place).values()
    parameters = [dict(each) for each in sorted(by_place, key=lambda each: each[0][1].order)]
    keeps_order = any(len(e) > 1 and e == sorted(e) for e in map(_starts, parameters))
    for held in parameters:
        rank, shard = next(iter(held.items()))
        if earliest and shard.order > earliest.order:
            break
        strays = tuple(number for number, each in held.items() if not each.ranges)
        if not strays and len(held) == len(accounts) > 1 and (missing := _missing(held)):
            why = f"Each rank holds a slice of the reference's, but none holds {missing}."
            return shard.place, tuple(held), why
        if not earliest:  # padding, or another order, is no fault as long as the results agree
            continue
        if 0 < len(strays) < len(held):
            why = "The other ranks each hold a slice of the reference's, but this is none."
            return shard.place, strays, why
        if keeps_order and (starts := _starts(held)) != sorted(starts):
            box = _name_box(shard, shard.ranges[0])
            why = "Unlike other parameters' slices, these are not in the order of the ranks"
            return shard.place, tuple(held), f"{why}: rank {rank} holds {box}."
    return None


def _starts(held: Held) -> list[int]:
    """Of the slices, as they first appear. Empty if one is in doubt, as a bias of zeros is."""
    is_certain = all(len(each.ranges) == 1 for each in held.values())
    return list(dict.fromkeys(each.ranges[0][0] for each in held.values())) if is_certain else []


def _missing(held: Held) -> str:
    shard, reached = next(iter(held.values())), 0
    end = shard.shape[shard.dim]
    for start, stop in [*sorted(r for each in held.values() for r in each.ranges), (end, end)]:
        if start > reached:
            return _name_box(shard, (reached, start))
        reached = max(reached, stop)
    return ""


def _name_box(shard: HandShard, cut: tuple[int, int]) -> str:
    box = [cut if dim == shard.dim else (0, size) for dim, size in enumerate(shard.shape)]
    return spell_box(tuple(box))
