"""gloo as a `backends.Backend`. A thread that waits for gloo sleeps on the operation itself."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import torch.distributed as dist

from nbdist.identity import context
from nbdist.rank import gloo, ledger, native, recorder, stacks, torch_private, torch_symbols
from nbdist.rank.ledger import ANY_PEER, Book, Post, Route
from nbdist.rank.recorder import Reading
from nbdist.rank.threads import Thread
from nbdist.waits import Exchange, Phase, RankState, Tally

Readings = Mapping[Book, Reading]

_cached: tuple[object, Readings] = (None, {})


def begun() -> dict[str, int]:
    return {**ledger.closed, **ledger.collectives_begun(torch_private.groups())}


def count(tally: Tally) -> None:
    tally.begun = {**tally.begun, **ledger.collectives_begun(torch_private.groups())}
    tally.broken |= bool(ledger.failed_waits or gloo.stopped_by)
    tally.left_open |= bool(ledger.unawaited)
    if tally.communicated and recorder.may_be_busy():
        time.sleep(0.0002)  # a worker notes that it is done after it has woken us
        tally.unfinished |= recorder.may_be_busy() and not gloo.is_idle()


def observe(state: RankState, waiter: Thread | None, others: Sequence[Thread]) -> RankState:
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
    tids = (waiter.tid, *native.threads_named(torch_symbols.AUTOGRAD_WORKER))
    activity = hash(tuple(map(native.cpu_time, tids)))
    return replace(state, phase=Phase.WAITING, waits=tuple(waits), activity=activity)


def holds_up(main: Thread) -> bool:
    file = main.frames[-1].f_code.co_filename
    waiters = [main.tid, *native.threads_named(torch_symbols.AUTOGRAD_WORKER)]
    if file == threading.__file__:  # it waits for a thread, which may be held
        waiters += map(native.tid_of, threading.enumerate())
    return (
        file == ledger.__file__
        or bool(gloo.stopped_by)
        or any(map(torch_symbols.awaited_by, waiters))
    )


def disconnect() -> None:
    gloo.cut()
    with suppress(*torch_private.CHANGED):
        gloo.wake(map(native.tid_of, threading.enumerate()), torch_private.groups())


def _may_be_waiting(thread: Thread) -> bool:
    """A cheap test that spares a busy rank the reading of its flight recorder."""
    return thread.frames[-1].f_code.co_filename == ledger.__file__ or _sleeps_on_gloo(thread)


def _sleeps_on_gloo(thread: Thread) -> bool:
    """With tensors on a GPU, it is a thread of autograd's that waits for DDP's buckets."""
    tids = [thread.tid]
    if context().device.type == "cuda" and stacks.is_in_backward(thread.frames[-1]):
        tids += native.threads_named(torch_symbols.AUTOGRAD_WORKER)
    return any(map(torch_symbols.awaited_by, tids))


def _waits_of(thread: Thread, readings: Readings) -> list[Exchange]:
    top = thread.frames[-1]
    if not native.is_asleep(thread.tid) or ledger.has_own_deadline(top):
        return []
    if posts := ledger.posts_awaited_in(top):
        return list(map(_post, posts))
    if top.f_code.co_name == "monitored_barrier" and top.f_code.co_filename == ledger.__file__:
        return [Exchange("barrier", top.f_locals["book"].members, over_sockets=True)]
    if posts is None and not _sleeps_on_gloo(thread):
        return []
    group = stacks.group_in_use(thread.frames)
    only = ledger.books.get(group) if isinstance(group, dist.ProcessGroup) else None
    return [
        operation
        for book, reading in readings.items()
        if only in (None, book)
        for operation in reading.unfinished
    ]


def _post(post: Post) -> Exchange:
    book, key, _, shape, dtype = post
    route = Route(*key)
    if not book.members:  # a group that torch's tables do not know
        return Exchange(route.verb, ())
    members = book.members
    if route.peer != ANY_PEER:
        members = (context().rank, members[route.peer])
    tensors = recorder.describe_tensors([shape], [dtype])
    return Exchange(route.verb, members, tensors=tensors, over_sockets=True)


def _readings(threads: set[int]) -> Readings:
    """A full recorder takes tens of milliseconds to read, so it is read only after a change."""
    global _cached
    groups = (each for each in torch_private.groups() if "gloo" in ledger.watched_backends(each))
    if not (books := list(map(ledger.book_of, groups))):
        return {}
    workers = native.threads_named(torch_symbols.GLOO_WORKER)
    key = (books, torch_private.recorder_status(), threads, list(map(native.cpu_time, workers)))
    if key != _cached[0]:
        entries = torch_private.recorder_entries()
        _cached = key, {book: recorder.read(entries, book, threads) for book in books}
    return _cached[1]


def _correct_counts(readings: Readings, begun: Mapping[str, int]) -> dict[str, int]:
    """Sends and receives begun from C++ pass our wrappers by, and are counted as collectives."""
    corrected = dict(begun)
    for book, reading in readings.items():
        if reading.last and reading.last_operation_id > book.last_monitored:
            corrected[reading.last.channel] = reading.last.number or 0
    return corrected
