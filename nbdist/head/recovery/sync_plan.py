"""Decides which ranks a sync writes to, part by part, and refuses what would do harm. Pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbdist.errors import RankError
from nbdist.protocol.replicas import Members, Part
from nbdist.text.ranges import name_ranks

Described = Mapping[int, Mapping[str, Sequence[Part]]]  # by rank, then by name


@dataclass
class SyncPlan:
    """For one variable."""

    routes: dict[str, Members] = field(default_factory=dict)
    changed: set[int] = field(default_factory=set)  # the ranks whose values differ now
    plain: set[str] = field(default_factory=set)  # changed models that no wrapper covers
    skipped: list[str] = field(default_factory=list)  # the labels of each rank's own parts
    lacking: list[int] = field(default_factory=list)

    def targets(self) -> set[int]:
        return {rank for each in self.routes.values() for rank in each}


def plan(
    described: Described, source: int, into: Sequence[int] | None, force: bool
) -> dict[str, SyncPlan]:
    # What torch says nothing about goes as far as the first model that it does.
    parts = (part for each in described[source].values() for part in each)
    scope = into or next((part.members for part in parts if part.members), None) or described
    others = [rank for rank in scope if rank != source]
    return {
        name: _plan(name, described, source, others, into is not None, force)
        for name in described[source]
    }


def _plan(
    name: str, described: Described, source: int, others: Sequence[int], chosen: bool, force: bool
) -> SyncPlan:
    found, parts = SyncPlan(), described[source][name]
    theirs = {r: {p.label: p for p in each[name]} for r, each in described.items() if name in each}
    sizes = {r: sum(not part.is_buffer for part in each.values()) for r, each in theirs.items()}
    is_wrapped = any(part.members for part in parts)
    lacking = set()
    for part in parts:
        if part.members:
            ranks = [r for r in part.members if r != source and (not chosen or r in others)]
        else:  # what a wrapper leaves out, it leaves out on purpose
            ranks = list(others) if chosen or not is_wrapped or part.is_buffer else []
        lacking |= {rank for rank in ranks if rank not in theirs}
        ranks = [rank for rank in ranks if rank in theirs]
        may_stay = part.is_buffer and sizes[source] > 0  # unless buffers are all that there is
        if may_stay and not all(_fits(part, theirs[r].get(part.label)) for r in ranks):
            found.skipped.append(part.label)  # such as a cache that grows with the input
            continue
        for rank in ranks:
            _check(name, part, theirs[rank].get(part.label), source, rank, force)
            if sizes[rank] != sizes[source]:
                raise _misfit(name, source, rank)
        ranks = [r for r in ranks if source in (theirs[r][part.label].members or (source,))]
        if ranks:
            found.routes[part.label] = tuple(ranks)
        elif not part.members or part.members == (source,):
            found.skipped.append(part.label)
        changed = {rank for rank in ranks if theirs[rank][part.label].checksum != part.checksum}
        found.changed |= changed
        if changed and part.model and not part.members:
            found.plain.add(part.model)
    found.lacking = sorted(lacking)
    if not found.changed and any(part.sharded and len(part.members) == 1 for part in parts):
        raise RankError(f"Cannot sync {name}: it is sharded, so each rank's part is its own.")
    if lacking and not found.routes:
        raise RankError(
            f"Cannot sync {name}: it is not defined on {name_ranks(lacking)}.\n"
            "%nbdist refill copies variables that a rank lacks."
        )
    if chosen and (apart := set(others) - found.targets() - lacking) and parts:
        raise RankError(
            f"Cannot sync {name} into {name_ranks(apart)}: it is no replica of rank {source}'s "
            "there.\nLeave out --into to copy it to the ranks that hold one."
        )
    return found


def _fits(part: Part, other: Part | None) -> bool:
    return other is not None and other.layout == part.layout


def _check(name: str, part: Part, other: Part | None, source: int, rank: int, force: bool) -> None:
    if other is None or not _fits(part, other):
        raise _misfit(name, source, rank)
    if not force and (part.nans > other.nans or _nonfinite(part) > _nonfinite(other)):
        where = f"{part.label} in {name}" if part.label else name
        raise refuse_nonfinite(where, source, rank)


def _nonfinite(part: Part) -> int:
    return part.nans + part.infinities


def _misfit(name: str, source: int, rank: int) -> RankError:
    return RankError(
        f"Cannot sync {name}: its shapes differ from those on rank {source}, on rank {rank}."
    )


def refuse_nonfinite(what: str, source: int, target: int) -> RankError:
    return RankError(
        f"Nothing was copied: on rank {source}, {what} holds NaN or inf where rank {target} has "
        "finite values.\nCopy from another rank with --rank, or add --force to overwrite them."
    )
