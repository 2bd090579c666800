"""Compares what the ranks say of their models after a failure. Pure."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from nbdist.head.hangs.messages import fold
from nbdist.protocol.recovery import Replica, Survey
from nbdist.text.ranges import name_ranks


def to_reset(surveys: Mapping[int, Survey], mid_step: bool) -> tuple[set[str], set[str]]:
    """The keys of DDP models that must abandon their step, and of those that must start over.

    Starting over changes the order of the next step's sums, so it is kept for models whose
    buckets differ between ranks.
    """
    abandon, start_over = set(), set()
    for key in {key for survey in surveys.values() for key in survey.buckets}:
        holders = [survey for survey in surveys.values() if key in survey.buckets]
        if not _agree([survey.buckets[key] for survey in holders]):
            start_over.add(key)
        elif mid_step or not _agree([survey.progress[key] for survey in holders]):
            abandon.add(key)
    return abandon, start_over


def describe_drift(surveys: Mapping[int, Survey], distrusted: Collection[int] = ()) -> str:
    """What differs that should not, and the line that mends it. Empty if nothing does.

    A distrusted rank's weights may be wrong, so it is copied from only if all are.
    """
    copies: dict[tuple[str, tuple[int, ...]], dict[int, Replica]] = defaultdict(dict)
    for rank in sorted(surveys):
        for replica in surveys[rank].replicas:
            copies[replica.name, replica.members][rank] = replica
    drifted = {key: by_rank for key, by_rank in copies.items() if _have_drifted(by_rank)}

    lines = []
    if sharded := {name for (name, _), each in drifted.items() if _kind(each) == "sharded"}:
        lines.append(
            f"The shards of {_listed(sorted(sharded))} have taken different numbers of optimizer "
            "steps. No rank has a whole copy, so only a checkpoint can undo that."
        )
    by_members: dict[tuple[int, ...], dict[str, dict[int, Replica]]] = defaultdict(dict)
    for (name, members), by_rank in drifted.items():
        if _kind(by_rank) != "sharded":
            by_members[members][name] = by_rank
    for named in by_members.values():
        lines += _advise(named, distrusted)
    return "\n".join(lines)


def _advise(named: Mapping[str, Mapping[int, Replica]], distrusted: Collection[int]) -> list[str]:
    ranks = sorted({rank for by_rank in named.values() for rank in by_rank})
    camps = fold(
        (rank, tuple(each[rank].values if rank in each else None for each in named.values()))
        for rank in ranks
    ).values()
    largest = max(camps, key=lambda camp: (any(rank not in distrusted for rank in camp), len(camp)))
    odd = [rank for rank in ranks if rank not in largest]
    return [
        f"The replicas differ: {_listed(list(named))} on {name_ranks(odd)} against "
        f"{name_ranks(largest)}. They may have stopped on different steps. To make them equal:",
        f"  %nbdist sync {' '.join(map(_quoted, named))} --rank {largest[0]}",
    ]


def _quoted(name: str) -> str:
    """A magic's line is split as a shell's is."""
    return f'"{name}"' if "'" in name else name


def _have_drifted(by_rank: Mapping[int, Replica]) -> bool:
    values = len({replica.values for replica in by_rank.values()}) > 1
    updates = len({replica.updates for replica in by_rank.values()}) > 1
    # A plain module may be meant to differ, so it counts only if it also fell behind.
    return {"replicated": values, "sharded": updates}.get(_kind(by_rank), values and updates)


def _kind(by_rank: Mapping[int, Replica]) -> str:
    return next(iter(by_rank.values())).kind


def _agree(values: list[object]) -> bool:
    return values[0] is not None and all(value == values[0] for value in values)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
