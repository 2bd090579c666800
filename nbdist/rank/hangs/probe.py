"""Tells the head what this rank has begun and what it waits for. The head does the judging."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Protocol

from nbdist.errors import Failure
from nbdist.identity import context
from nbdist.protocol.hang_state import CellCounts, Phase, RankState
from nbdist.rank import call_stack
from nbdist.rank.c10d import counters, groups, init_shim, nccl_queue, silence, torch_private
from nbdist.rank.hangs import (
    gloo_watch,
    nccl_watch,
    pending_errors,
    stacks,
    thread_analysis,
    unjudged,
)
from nbdist.rank.hangs.thread_analysis import ThreadInfo
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.native import gloo, memory


class WatchedBackend(Protocol):
    """What hang watching asks of a communication backend."""

    def begun(self) -> dict[str, int]:
        """How many operations the rank has begun, by channel. It must be cheap."""

    def count(self, cell: CellCounts) -> None:
        """Add to what the rank says at the end of a cell."""

    def observe(
        self, state: RankState, waiter: ThreadInfo | None, others: Sequence[ThreadInfo]
    ) -> RankState:
        """Add what is unfinished, and what `waiter` waits for. There is none between cells."""


# gloo comes last, as it tells of its traffic whenever the rank waits, for whatever.
_BACKENDS: tuple[WatchedBackend, ...] = (nccl_watch, gloo_watch)
_MOST_FAILURES = 20  # in a row

_failures = 0
_in_cell = False
_last_counts: dict[str, int] = {}
_main_time = 0


@contextmanager
def watching() -> Iterator[CellCounts]:
    """The hook around every cell. It counts a little at each end, and nothing in between."""
    global _in_cell
    groups.prepare()
    pending_errors.begin_cell()
    cell, before = CellCounts(communicated=True, on_gloo=True), {}
    with groups.watchable():
        counters.closed.clear()
        counters.unawaited.clear()
        nccl_queue.begin_cell()
        init_shim.begin_cell()
        before = _progress()
    _in_cell = True
    try:
        yield cell
    finally:
        try:
            with groups.watchable():
                nccl_watch.end_cell()
        finally:
            _in_cell = False
        if not nccl_queue.aborted:  # else the heal that follows does
            silence.unmute()
        with groups.watchable():
            init_shim.end_cell()
            if not groups.why_foreign():
                changed = {name for name, count in _progress().items() if before.get(name) != count}
                cell.communicated = bool(changed)
                cell.on_gloo = any(name.endswith("/gloo") for name in changed)
                _count(cell)


def cell_counts() -> CellCounts:
    """The counts of a rank that was left out of the cell."""
    cell = CellCounts()
    with groups.watchable():
        if not groups.why_foreign():
            _count(cell)
    return cell


def probe() -> RankState:
    """On the side thread. While collectives go by it only counts, which costs microseconds."""
    global _last_counts, _main_time, _failures
    rank = context().rank
    if reason := groups.why_foreign():
        return _unwatchable(reason)
    try:
        counts, _last_counts = _last_counts, _begun()
        state = RankState(rank, begun=_last_counts, activity=time.monotonic_ns())
        ran, _main_time = _main_time, memory.cpu_time(os.getpid())
        # If the main thread has not run, the collectives are another's, and it may well be waiting.
        if counts != _last_counts and ran != _main_time and _in_cell and not gloo.stopped_by:
            others = [] if nccl_queue.is_empty() else thread_analysis.main_and_others()[1]
            return replace(state, queue=nccl_watch.queue(others))
        state = _examine(state)
        _failures = 0
        return state
    except (KeyError, RuntimeError) as error:  # a thread is making or destroying a group
        _failures += 1
        if _failures > _MOST_FAILURES:
            return RankState(rank, unwatchable=f"the ranks cannot be probed ({error!r})")
        return RankState(rank, activity=time.monotonic_ns())
    except TorchIncompatible as error:
        return _unwatchable(str(error))


def pending_error() -> tuple[Failure | None, bool]:
    """Just before the cell is stopped, which would bury it. And whether the cell is ending."""
    main, others = thread_analysis.main_and_others()
    is_ending = not any(map(call_stack.is_users, main.shown_frames))
    return pending_errors.in_full([main, *others] if _in_cell else others), is_ending


def queue() -> RankState:
    """Just what the GPU has yet to finish. A cut call or a lost GPU hides that."""
    if nccl_queue.failed or nccl_watch.sticky_error:
        return RankState(context().rank)
    return RankState(context().rank, queue=nccl_watch.queue([]), begun=nccl_watch.begun())


def _progress() -> dict[str, int]:
    counts = _begun()
    for group in list(counters.by_group.values()):
        for (on_cpu, verb, peer), count in list(group.transfers.items()):
            counts[f"{group.key}/{verb}/{peer}/{'gloo' if on_cpu else 'nccl'}"] = count
    return counts


def _count(cell: CellCounts) -> None:
    cell.group_count = torch_private.group_count()
    cell.broken = counters.disconnected
    for backend in _BACKENDS:
        backend.count(cell)


def _begun() -> dict[str, int]:
    counts = dict(counters.groups_made)
    for backend in _BACKENDS:
        counts.update(backend.begun())
    return counts


def _unwatchable(reason: str) -> RankState:
    waits = unjudged.when_unwatchable(*thread_analysis.main_and_others(), reason)
    return RankState(context().rank, unwatchable=reason, unjudged=tuple(waits))


def _examine(state: RankState) -> RankState:
    in_cell = _in_cell  # once: the cell may begin or end at any point below
    main, others = thread_analysis.main_and_others()
    waiter = (thread_analysis.joined_by(main, others) or main) if in_cell else None
    threads = [main, *others] if in_cell or main.may_communicate() else others
    where = stacks.place(main.shown_frames)
    state = replace(state, where=where, pending_error=pending_errors.brief(threads))
    pending = counters.pending_groups.get(waiter.ident) if waiter else None
    if waiter and pending and (memory.is_asleep(waiter.tid) or context().device.type == "cuda"):
        state = replace(state, phase=Phase.WAITING, waits=(pending.operation,), activity=0)
    for backend in _BACKENDS:
        state = backend.observe(state, waiter, others)

    if waiter is None:
        state = replace(state, idle=True, activity=0, threads=tuple(each.name for each in threads))
    elif state.phase is Phase.WAITING:
        threads = [each for each in others if each.ident != waiter.ident]
        call, during = stacks.library_call(waiter.frames)
        state = replace(state, threads=tuple(t.name for t in threads), call=call, during=during)
    return replace(state, unjudged=tuple(unjudged.find(main, threads, others, state.queue)))
