"""gloo as a `WatchedBackend`. A thread that waits for gloo sleeps on the operation itself."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch.distributed as dist

from nbdist.identity import context
from nbdist.protocol.hang_state import CellCounts, CommOp, Phase, RankState
from nbdist.rank.c10d import counters, flight_recorder, torch_private
from nbdist.rank.c10d.counters import ANY_PEER, GroupCounters, Post, Route
from nbdist.rank.c10d.flight_recorder import Reading
from nbdist.rank.hangs import stacks
from nbdist.rank.hangs.thread_analysis import ThreadInfo
from nbdist.rank.native import gloo, memory, symbols

Readings = Mapping[GroupCounters, Reading]

_cached: tuple[object, Readings] = (None, {})


def begun() -> dict[str, int]:
    return {**counters.closed, **counters.collectives_begun(torch_private.groups())}


def count(tally: CellCounts) -> None:
    tally.begun = {**tally.begun, **counters.collectives_begun(torch_private.groups())}
    tally.broken |= bool(counters.failed_waits or gloo.stopped_by)
    tally.left_open |= bool(counters.unawaited)
    if tally.communicated and flight_recorder.may_be_busy():
        time.sleep(0.0002)  # a worker notes that it is done after it has woken us
        tally.unfinished |= flight_recorder.may_be_busy() and not gloo.is_idle()


def observe(state: RankState, waiter: ThreadInfo | None, others: Sequence[ThreadInfo]) -> RankState:
    is_running = waiter and state.phase is not Phase.WAITING and not _may_be_waiting(waiter)
    if is_running and not gloo.stopped_by:
        return state
    traffic = gloo.traffic()  # first: what it shows to be over must not be listed as open below
    readings = _readings({thread.ident for thread in others})
    latest = [
        operation
        for reading in readings.values()
        for operation in dict.fromkeys([*reading.unfinished, reading.last])
        if operation
    ]
    state = replace(
        state,
        begun=_correct_counts(readings, state.begun),
        latest=(*state.latest, *latest),
        traffic=traffic,
        overflowed=gloo.overflowed(),
    )
    if not waiter or state.phase is Phase.WAITING or not (waits := _waits_of(waiter, readings)):
        return state
    tids = (waiter.tid, *memory.threads_named(symbols.AUTOGRAD_WORKER))
    activity = hash(tuple(map(memory.cpu_time, tids)))
    return replace(state, phase=Phase.WAITING, waits=tuple(waits), activity=activity)


def holds_up(main: ThreadInfo) -> bool:
    file = main.frames[-1].f_code.co_filename
    waiters = [main.tid, *memory.threads_named(symbols.AUTOGRAD_WORKER)]
    if file == threading.__file__:  # it waits for a thread, which may be held
        waiters += map(memory.tid_of, threading.enumerate())
    return (
        file == counters.__file__ or bool(gloo.stopped_by) or any(map(symbols.awaited_by, waiters))
    )


def disconnect() -> None:
    gloo.cut()
    with suppress(*torch_private.CHANGED):
        gloo.wake(map(memory.tid_of, threading.enumerate()), torch_private.groups())


def _may_be_waiting(thread: ThreadInfo) -> bool:
    """A cheap test that spares a busy rank the reading of its flight recorder."""
    return thread.frames[-1].f_code.co_filename == counters.__file__ or _sleeps_on_gloo(thread)


def _sleeps_on_gloo(thread: ThreadInfo) -> bool:
    """With tensors on a GPU, it is a thread of autograd's that waits for DDP's buckets."""
    tids = [thread.tid]
    if context().device.type == "cuda" and stacks.is_in_backward(thread.frames[-1]):
        tids += memory.threads_named(symbols.AUTOGRAD_WORKER)
    return any(map(symbols.awaited_by, tids))


def _waits_of(thread: ThreadInfo, readings: Readings) -> list[CommOp]:
    top = thread.frames[-1]
    if not memory.is_asleep(thread.tid) or counters.has_own_deadline(top):
        return []
    if posts := counters.posts_awaited_in(top):
        return list(map(_post, posts))
    if top.f_code.co_name == "monitored_barrier" and top.f_code.co_filename == counters.__file__:
        return [CommOp("barrier", top.f_locals["book"].members, over_sockets=True)]
    if posts is None and not _sleeps_on_gloo(thread):
        return []
    group = stacks.group_in_use(thread.frames)
    only = counters.books.get(group) if isinstance(group, dist.ProcessGroup) else None
    return [
        operation
        for book, reading in readings.items()
        if only in (None, book)
        for operation in reading.unfinished
    ]


def _post(post: Post) -> CommOp:
    book, key, _, shape, dtype = post
    route = Route(*key)
    if not book.members:  # a group that torch's tables do not know
        return CommOp(route.verb, ())
    members = book.members
    if route.peer != ANY_PEER:
        members = (context().rank, members[route.peer])
    tensors = flight_recorder.describe_tensors([shape], [dtype])
    return CommOp(route.verb, members, tensors=tensors, over_sockets=True)


def _readings(threads: set[int]) -> Readings:
    """A full recorder takes tens of milliseconds to read, so it is read only after a change."""
    global _cached
    groups = (each for each in torch_private.groups() if "gloo" in counters.watched_backends(each))
    if not (books := list(map(counters.book_of, groups))):
        return {}
    workers = memory.threads_named(symbols.GLOO_WORKER)
    key = (books, torch_private.recorder_status(), threads, list(map(memory.cpu_time, workers)))
    if key != _cached[0]:
        entries = torch_private.recorder_entries()
        _cached = key, {book: flight_recorder.read(entries, book, threads) for book in books}
    return _cached[1]


def _correct_counts(readings: Readings, begun: Mapping[str, int]) -> dict[str, int]:
    """Sends and receives begun from C++ pass our wrappers by, and are counted as collectives."""
    corrected = dict(begun)
    for book, reading in readings.items():
        if reading.last and reading.last_operation_id > book.last_monitored:
            corrected[reading.last.channel] = reading.last.number or 0
    return corrected
