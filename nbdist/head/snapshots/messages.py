"""Puts snapshots and rollbacks into words. Pure."""

from collections.abc import Iterable, Mapping

from nbdist.errors import Error, Interrupted, RankError
from nbdist.head.backups import Snapshot
from nbdist.head.hangs.messages import fold
from nbdist.head.recovery.drift import listed
from nbdist.protocol.snapshots import RolledBack
from nbdist.text import units
from nbdist.text.ranges import name_ranks

_GIVE_UP = "%nbdist snapshot --drop gives that up."
UNFINISHED = (
    "The rollback did not finish, so the ranks may differ. The snapshot is kept, and the next cell "
    f"rolls back first. {_GIVE_UP}"
)
OWED = f"The cell is rolled back before the next one, once the cluster has recovered. {_GIVE_UP}"


def with_line(error: Error | Interrupted, line: str) -> BaseException:
    """The same error, with one more line at its end."""
    if str(error).endswith(line):
        return error
    if isinstance(error, RankError):
        return RankError(f"{error}\n{line}", error.failures, f"{error.report}\n{line}")
    return type(error)(f"{error}\n{line}")


def describe_taken(snapshot: Snapshot) -> str:
    names, ranks = len(snapshot.names), len(snapshot.parts)
    what = f"{units.count(names, 'variable')} on {units.count(ranks, 'rank')}"
    return f"Snapshot of {what}: {units.size(snapshot.size)}. %nbdist rollback goes back to it."


def describe_unkept(snapshot: Snapshot) -> list[str]:
    left_out = {number: part.left_out for number, part in snapshot.parts.items()}
    holding = {number: part.holding for number, part in snapshot.parts.items()}
    return [
        *_by_ranks("Not in the snapshot{}, and left as it is by a rollback", left_out),
        *_by_ranks("Kept but for what it holds{}, and lost if its rank is replaced", holding),
    ]


def describe_superseded(earlier: Snapshot | None, taken: Snapshot) -> list[str]:
    """If the earlier one is from before a restart, and these ranks never had all of it."""
    if not earlier or earlier.is_lost or not earlier.filled.isdisjoint(taken.filled):
        return []
    gone = [name for name in earlier.names if name not in taken.names]
    when = f"the snapshot of {units.age(earlier.age)} ago, from before the restart"
    return [f"This has replaced {when}, which also had {listed(gone)}."] if gone else []


def describe_rollback(outcome: Mapping[int, RolledBack]) -> list[str]:
    removed = list(dict.fromkeys(name for each in outcome.values() for name in each.removed))
    unchanged = {number: each.unchanged for number, each in outcome.items()}
    missing = {number: each.missing for number, each in outcome.items()}
    return [
        *([f"Removed, since the snapshot has none such: {listed(removed)}."] if removed else []),
        *_by_ranks("Left as it is{}", unchanged),
        *_by_ranks("Missing{}, and to be made again", missing),
    ]


def describe_no_room(host: str, needed: int, free: int, earlier: Snapshot | None) -> str:
    fix = "Delete variables that you no longer need, or use %nbdist save DIR."
    if earlier and not earlier.is_lost:
        fix += " A new snapshot needs room beside the earlier one, which snapshot --drop frees."
    return (
        f"A snapshot needs {units.size(needed)} of memory on {host}, where the machine or the job "
        f"has only {units.size(free)} free.\n{fix}"
    )


def _by_ranks(title: str, reasons: Mapping[int, Mapping[str, str]]) -> Iterable[str]:
    holders = fold((rank, each) for rank, some in reasons.items() for each in some.items())
    alike: dict[tuple[int, ...], list[str]] = {}
    for (name, why), ranks in holders.items():
        alike.setdefault(tuple(ranks), []).append(f"{name} ({why})")
    for ranks_with, named in alike.items():
        where = f" on {name_ranks(ranks_with)}" * (len(ranks_with) < len(reasons))
        yield f"{title.format(where)}: {', '.join(named)}."
