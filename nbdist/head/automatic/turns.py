"""What comes before and after each operation, within its turn: a wake, a rollback or a save."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from nbdist.errors import ClusterError, Error, Interrupted, RankError
from nbdist.head import cell, mending
from nbdist.head.automatic import autosave, release, starting, writing
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery import heal
from nbdist.head.refill_sync import refill, sync
from nbdist.head.resize import resize
from nbdist.head.saves import loading, saving
from nbdist.head.snapshots import atomic, rollback, taking
from nbdist.head.snapshots.messages import with_line
from nbdist.head.startup import start
from nbdist.protocol.rpc import Call, name_of

_CHANGE_NOTHING = (saving.save, taking.snapshot, taking.drop)
# They end by themselves, and a save is better for having waited.
_SEEN_THROUGH = (
    *_CHANGE_NOTHING,
    *(loading.load, rollback.rollback, heal.heal_on_demand, resize, refill, sync),
)


async def run(head: Head, operation: Operation, call: Call[Any]) -> Any:
    vigil = head.vigil
    try:
        if _is_among(call, start.start):
            given, begin = _arguments(call), partial(call.run, head, operation)
            await starting.start(head, operation, given["options"], given["origin"], begin)
            head.backups.owed_rollback = False  # the new ranks are meant to be empty
            head.ranks.metrics.clear()
            return None
        if vigil.release and not _is_among(call, taking.drop):
            await release.wake(head, operation, vigil.release)
        if head.backups.owed_rollback and _needs_rollback(head, call):
            await rollback.catch_up(head, operation)
        while vigil.due:  # this one was first in the queue
            if said := await autosave.save_if_due(head, operation):
                operation.note(said, warning=True)
        vigil.changed |= not _is_among(call, *_CHANGE_NOTHING)
        if not _is_among(call, *_SEEN_THROUGH):
            return await _run_stoppably(head, operation, call)
        if _is_among(call, loading.load):
            return await _load(head, operation, _arguments(call))
        snapshot = head.backups.snapshot
        if _is_among(call, rollback.rollback) and snapshot and snapshot.taken_at < vigil.since:
            vigil.ancestor = None  # the save is of a later state
        value = await call.run(head, operation)
        if _is_among(call, saving.save):
            await writing.note_save(head, is_whole=not _arguments(call)["names"])
        return value
    finally:
        vigil.note_use()


async def _load(head: Head, operation: Operation, given: Mapping[str, Any]) -> str:
    """Afterwards the variables go on from the automatic save only if all of that has come back."""
    head.vigil.ancestor, names = None, given["names"]
    loaded = await loading.read(head, operation, given["folder"], names, given["import_path"])
    await writing.note_save(head, is_whole=loaded.exact and not names)
    return loaded.report


async def _run_stoppably(head: Head, operation: Operation, call: Call[Any]) -> Any:
    """One that is stopped for a save ends after that, so that it can say how it went."""
    vigil = head.vigil
    vigil.stoppable, vigil.pace = operation, 0.0
    try:
        try:
            return await call.run(head, operation)
        finally:
            vigil.stoppable = None
    except (Error, Interrupted) as error:
        if vigil.stopped is not operation:
            raise
        is_ours = vigil.has_interrupted and operation.interrupts == 1
        cause = vigil.due
        nothing = "There was nothing to save." if head.has_ranks else "The ranks ended unsaved."
        said = await autosave.save_if_due(head, operation) or f"{cause}. {nothing}"
        if isinstance(error, RankError):
            raise with_line(error, said) from None
        # `except Exception` should catch a stop that the user has not asked for, as for --timeout.
        kind = ClusterError if isinstance(error, Error) else RankError if is_ours else Interrupted
        raise kind(f"{error}\n{said}") from None


def _needs_rollback(head: Head, call: Call[Any]) -> bool:
    """During an outage, single ranks can still be looked at."""
    if _is_among(call, rollback.rollback, taking.drop, heal.heal_on_demand, resize):
        return False
    if head.is_degraded and _is_among(call, cell.run, atomic.run):
        return not _arguments(call)["options"].ranks
    return not (head.is_degraded and _is_among(call, mending.ranks_in_reach))


def _is_among(call: Call[Any], *functions: Callable[..., Any]) -> bool:
    return call.function in map(name_of, functions)


def _arguments(call: Call[Any]) -> dict[str, Any]:
    signature = inspect.signature(pkgutil.resolve_name(call.function))
    return signature.bind(None, None, *call.args, **call.kwargs).arguments
