"""A rank's testimony: what it has begun, and what it waits for. The head does the judging."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType

import torch.distributed as dist

from nbdist.identity import context
from nbdist.rank import (
    freeing,
    gloo,
    groups,
    ledger,
    native,
    nccl,
    pinning,
    recorder,
    scripts,
    stacks,
    torch_private,
    torch_symbols,
)
from nbdist.rank.ledger import ANY_PEER, Book, Post, Route
from nbdist.rank.recorder import Reading
from nbdist.rank.threads import may_communicate
from nbdist.waits import Exchange, Phase, RankState, Tally

Readings = Mapping[tuple[Book, str], Reading]

_MOST_FAILURES = 20  # in a row

_failures = 0
_in_cell = False
_last_counts: dict[str, int] = {}
_cached: tuple[object, Readings] = (None, {})


@dataclass(frozen=True)
class _Thread:
    ident: int
    tid: int
    name: str
    frames: list[FrameType]

    def may_communicate(self) -> bool:
        return may_communicate(self.frames, native.is_asleep(self.tid))


@contextmanager
def watching() -> Iterator[Tally]:
    """The hook around every cell. It counts a little at each end, and nothing in between."""
    global _in_cell
    groups.prepare()
    tally, before = Tally(communicated=True), None
    with groups.watchable():
        ledger.closed.clear()
        ledger.unawaited.clear()
        scripts.begin_cell()
        before = _progress()
    _in_cell = True
    try:
        yield tally
    finally:
        _in_cell = False
        freeing.unmute()
        with groups.watchable():
            scripts.end_cell()
            if not groups.why_foreign():
                tally.communicated = _progress() != before
                _count(tally)


def tally() -> Tally:
    """The counts of a rank that was left out of the cell."""
    counted = Tally()
    with groups.watchable():
        if not groups.why_foreign():
            _count(counted)
    return counted


def probe() -> RankState:
    """On the side thread. While collectives go by it only counts, which costs microseconds."""
    global _last_counts, _failures
    rank = context().rank
    if reason := groups.why_foreign():
        return RankState(rank, blind=reason)
    try:
        pinning.select_device()  # the recorder queries CUDA events
        counts, _last_counts = _last_counts, _begun(rank)
        if counts != _last_counts and _in_cell and not gloo.stopped_by:
            return RankState(rank, begun=_last_counts, activity=time.monotonic_ns())
        state = _examine(rank, _last_counts)
        _failures = 0
        return state
    except (KeyError, RuntimeError) as error:  # a thread is making or destroying a group
        _failures += 1
        if _failures > _MOST_FAILURES:
            return RankState(rank, blind=f"the ranks cannot be probed ({error!r})")
        return RankState(rank, activity=time.monotonic_ns())
    except torch_private.CHANGED as error:
        return RankState(rank, blind=torch_private.lacking(error))


def _progress() -> object:
    return _begun(0), [sum(book.posted.values()) for book in list(ledger.books.values())]


def _count(tally: Tally) -> None:
    tally.begun = ledger.collectives_begun(torch_private.groups())
    tally.group_count = torch_private.group_count()
    tally.broken = bool(ledger.failed_waits or gloo.stopped_by or freeing.has_cut)
    tally.left_open = bool(ledger.unawaited)
    tally.unfinished = tally.communicated and _may_be_busy()


def _may_be_busy() -> bool:
    if recorder.may_be_busy("gloo"):
        time.sleep(0.0002)  # a worker notes that it is done after it has woken us
    return (recorder.may_be_busy("gloo") and not gloo.is_idle()) or recorder.may_be_busy("nccl")


def _begun(rank: int) -> dict[str, int]:
    counts = {**ledger.closed, **ledger.made, **ledger.collectives_begun(torch_private.groups())}
    for book in list(ledger.books.values()):
        counts.update(nccl.posts_begun(book, rank))
    return counts


def _examine(rank: int, begun: dict[str, int]) -> RankState:
    in_cell = _in_cell  # once: the cell may begin or end at any point below
    main, others = _threads()
    state = RankState(rank, begun=begun, where=stacks.place(main.frames))
    if in_cell and not gloo.stopped_by and not _may_be_waiting(main):
        return replace(state, activity=time.monotonic_ns())

    traffic = gloo.traffic()  # first: what it shows to be over must not be listed as open below
    readings = _readings({thread.ident for thread in others})
    begun = _correct_counts(readings, begun)
    latest = [
        operation
        for reading in readings.values()
        for operation in dict.fromkeys([*reading.unfinished, reading.last])
        if operation
    ]
    state = replace(
        state, begun=begun, latest=tuple(latest), traffic=traffic, overflowed=gloo.overflowed()
    )
    if not in_cell:
        live = [main, *others] if main.may_communicate() else others
        return replace(state, idle=True, threads=tuple(thread.name for thread in live))

    waiter = _joined(main, others) or main
    phase, waits = _waits_of(waiter, readings, begun)
    if not waits:
        return replace(state, activity=time.monotonic_ns())
    call, during = stacks.library_call(waiter.frames)
    return replace(
        state,
        phase=phase,
        waits=tuple(waits),
        threads=tuple(thread.name for thread in others if thread is not waiter),
        activity=_activity(waiter, waits[0]),
        call=call,
        during=during,
    )


def _threads() -> tuple[_Thread, list[_Thread]]:
    """The main thread, and the others that could communicate."""
    tops = stacks.top_frames()
    threads = [
        _Thread(each.ident, native.tid_of(each), each.name, stacks.frames_of(tops[each.ident]))
        for each in threading.enumerate()
        if each.ident in tops
    ]
    main = next(each for each in threads if each.ident == threading.main_thread().ident)
    others = [t for t in threads if t is not main and t.may_communicate()]
    # torch's own threads run callbacks, as of DDP's hooks, and the collective ends after those.
    made = (t for t in threading.enumerate() if not t.name.startswith("Dummy-"))
    for ident in tops.keys() - {t.ident for t in made} - {t.ident for t in others}:
        frames = stacks.frames_of(tops[ident])
        if frames[0].f_code.co_filename not in (gloo.__file__, threading.__file__):
            others.append(_Thread(ident, 0, "in a callback", frames))
    return main, others


def _may_be_waiting(thread: _Thread) -> bool:
    """A cheap test that spares a busy rank the reading of its flight recorder."""
    return (
        thread.ident in ledger.making
        or thread.frames[-1].f_code.co_filename in (ledger.__file__, threading.__file__)
        or torch_symbols.awaited_by(thread.tid) is not None
        or nccl.in_use()
    )


def _joined(main: _Thread, others: list[_Thread]) -> _Thread | None:
    """The thread that the main one waits for without a deadline, if any."""
    for frame in main.frames[-2:]:
        if frame.f_code is threading.Thread.join.__code__ and frame.f_locals["timeout"] is None:
            return next((t for t in others if t.ident == frame.f_locals["self"].ident), None)
        if frame.f_code is Future.result.__code__ and frame.f_locals["timeout"] is None:
            return next((t for t in others if _works_on(t, frame.f_locals["self"])), None)
    return None


def _works_on(thread: _Thread, future: object) -> bool:
    """Whether a pool's thread is running the job behind this future."""
    runs = (each for each in thread.frames[:5] if each.f_code.co_name == "run")
    return any(getattr(each.f_locals.get("self"), "future", None) is future for each in runs)


def _waits_of(
    thread: _Thread, readings: Readings, begun: Mapping[str, int]
) -> tuple[Phase, list[Exchange]]:
    rank, top, asleep = context().rank, thread.frames[-1], native.is_asleep(thread.tid)
    if making := ledger.making.get(thread.ident):
        return Phase.WAITING, [making.operation] * (asleep or context().device.type == "cuda")
    if ledger.has_own_deadline(top):
        return Phase.RUNNING, []
    posts = ledger.posts_awaited_in(top)
    if posts:
        return Phase.WAITING, [_post(post, rank) for post in posts if asleep or not post[1][0]]
    if top.f_code.co_name == "monitored_barrier" and top.f_code.co_filename == ledger.__file__:
        members = top.f_locals["book"].members
        return Phase.WAITING, [Exchange("barrier", members, over_sockets=True)] * asleep

    if asleep and (posts is not None or torch_symbols.awaited_by(thread.tid)):
        group = stacks.group_in_use(thread.frames)
        only = ledger.books.get(group) if isinstance(group, dist.ProcessGroup) else None
        waits = [
            operation
            for (book, backend), reading in readings.items()
            if backend == "gloo" and only in (None, book)
            for operation in reading.unfinished
        ]
        if waits:
            return Phase.WAITING, waits

    phase = nccl.phase_at(top, asleep)
    call = stacks.library_call(thread.frames)[0]
    waits = [
        operation
        for (book, backend), reading in readings.items()
        if backend == "nccl" and phase is not Phase.RUNNING
        for operation in nccl.unfinished(book, reading, begun, rank, call)
    ]
    return phase, waits


def _post(post: Post, rank: int) -> Exchange:
    book, key, number, shape, dtype = post
    route = Route(*key)
    if not book.members:  # a group that torch's tables do not know
        return Exchange(route.verb, ())
    if not route.on_cpu:
        return nccl.post(book, route, number, rank)
    members = book.members if route.peer == ANY_PEER else (rank, book.members[route.peer])
    tensors = recorder.describe_tensors([shape], [dtype])
    return Exchange(route.verb, members, tensors=tensors, over_sockets=True)


def _activity(thread: _Thread, operation: Exchange) -> int:
    if operation.over_sockets:
        tids = (thread.tid, *native.threads_named(torch_symbols.AUTOGRAD_WORKER))
        return hash(tuple(map(native.cpu_time, tids)))
    return hash(tuple((id(frame.f_code), frame.f_lasti) for frame in thread.frames))


def _readings(threads: set[int]) -> Readings:
    """A full recorder takes tens of milliseconds to read, so it is read only after a change."""
    global _cached
    wanted = [
        (ledger.book_of(group), backend)
        for group in torch_private.groups()
        for backend in ledger.watched_backends(group)
    ]
    backends = sorted({backend for _, backend in wanted})
    workers = native.threads_named(torch_symbols.GLOO_WORKER)
    statuses = [torch_private.recorder_status(backend) for backend in backends]
    key = (wanted, statuses, threads, [native.cpu_time(tid) for tid in workers])
    if key != _cached[0]:
        entries = {backend: torch_private.recorder_entries(backend) for backend in backends}
        _cached = (
            key,
            {(b, name): recorder.read(entries[name], b, name, threads) for b, name in wanted},
        )
    return _cached[1]


def _correct_counts(readings: Readings, begun: Mapping[str, int]) -> dict[str, int]:
    """Sends and receives begun from C++ pass our wrappers by, and are counted as collectives."""
    corrected = dict(begun)
    for (book, backend), reading in readings.items():
        if backend == "gloo" and reading.last and reading.last_operation_id > book.last_monitored:
            corrected[reading.last.channel] = reading.last.number or 0
    return corrected
