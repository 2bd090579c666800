"""gloo as a `probe.WatchedBackend`. A thread that waits for it sleeps on the operation itself."""

import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch.distributed as dist

from nbdist.identity import context
from nbdist.protocol.hang_state import CellCounts, CommOp, Phase, RankState
from nbdist.rank import call_stack
from nbdist.rank.c10d import counters, flight_recorder, hooks, torch_private
from nbdist.rank.c10d.counters import ANY_PEER, GroupCounters, P2PPost
from nbdist.rank.c10d.flight_recorder import RecorderReading
from nbdist.rank.hangs import stacks
from nbdist.rank.hangs.thread_analysis import ThreadInfo
from nbdist.rank.native import gloo, memory, symbols

Readings = Mapping[GroupCounters, RecorderReading]

_cached: tuple[object, list[RecorderReading]] = (None, [])


def begun() -> dict[str, int]:
    return {**counters.closed, **counters.collectives_begun(torch_private.groups())}


def count(cell: CellCounts) -> None:
    cell.begun = {**cell.begun, **counters.collectives_begun(torch_private.groups())}
    cell.broken |= bool(counters.failed_waits or gloo.stopped_by)
    cell.left_open |= bool(counters.unawaited)
    if cell.communicated and flight_recorder.may_be_busy():
        time.sleep(0.0002)  # a worker notes that it is done after it has woken us
        cell.unfinished |= flight_recorder.may_be_busy() and not gloo.is_idle()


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


def awaited_by(thread: ThreadInfo, others: Sequence[ThreadInfo]) -> list[CommOp]:
    """For a thread other than the one that `observe` was given."""
    if not _may_be_waiting(thread):
        return []
    return _waits_of(thread, _readings({each.ident for each in others}))


def unfinished(others: Sequence[ThreadInfo]) -> list[CommOp]:
    readings = _readings({each.ident for each in others}) if flight_recorder.may_be_busy() else {}
    return [operation for reading in readings.values() for operation in reading.unfinished]


def unawaited() -> list[CommOp]:
    return sorted(map(_describe, list(counters.unawaited)), key=lambda o: (o.name, o.members))


def _may_be_waiting(thread: ThreadInfo) -> bool:
    """A cheap test that spares a busy rank the reading of its flight recorder."""
    return bool(hooks.awaited_by(thread.ident, thread.frames[-1])) or _sleeps_on_gloo(thread)


def _sleeps_on_gloo(thread: ThreadInfo) -> bool:
    """With tensors on a GPU, it is a thread of autograd's that waits for DDP's buckets."""
    tids = [thread.tid]
    if context().device.type == "cuda" and call_stack.is_in_backward(thread.frames[-1]):
        tids += memory.threads_named(symbols.AUTOGRAD_WORKER)
    return any(map(symbols.awaited_by, tids))


def _waits_of(thread: ThreadInfo, readings: Readings) -> list[CommOp]:
    awaited = hooks.awaited_by(thread.ident, thread.frames[-1])
    if not memory.is_asleep(thread.tid) or awaited == "with timeout":
        return []
    if isinstance(awaited, P2PPost):
        return [_describe(awaited)]
    if isinstance(awaited, CommOp):
        return [awaited]
    if awaited != "collective" and not _sleeps_on_gloo(thread):
        return []
    group = stacks.group_in_use(thread.frames)
    only = counters.by_group.get(group) if isinstance(group, dist.ProcessGroup) else None
    return [
        operation
        for counts, reading in readings.items()
        if only in (None, counts)
        for operation in reading.unfinished
    ]


def _describe(post: P2PPost) -> CommOp:
    (_, verb, peer), members = post.route, post.counts.members
    if not members:  # a group that torch's tables do not know
        return CommOp(verb, ())
    if peer != ANY_PEER:
        members = (context().rank, members[peer])
    tensors = flight_recorder.describe_tensors([post.shape], [post.dtype])
    return CommOp(verb, members, tensors=tensors, over_sockets=True)


def _readings(threads: set[int]) -> Readings:
    """A full recorder takes tens of milliseconds to read, so it is read only after a change."""
    global _cached
    groups = (each for each in torch_private.groups() if "gloo" in counters.watched_backends(each))
    if not (watched := list(map(counters.of, groups))):
        return {}
    workers = memory.threads_named(symbols.GLOO_WORKER)
    # Counters hold their NCCL backend, whose destructor can end a rank that has lost its GPU.
    whose = list(map(weakref.ref, watched))
    key = (whose, torch_private.recorder_status(), threads, list(map(memory.cpu_time, workers)))
    if key != _cached[0]:
        entries = torch_private.recorder_entries()
        _cached = key, [flight_recorder.read(entries, counts, threads) for counts in watched]
    return dict(zip(watched, _cached[1], strict=True))


def _correct_counts(readings: Readings, begun: Mapping[str, int]) -> dict[str, int]:
    """Sends and receives begun from C++ pass our wrappers by, and are counted as collectives."""
    corrected = dict(begun)
    for counts, reading in readings.items():
        if reading.last and reading.last_operation_id > counts.last_monitored:
            corrected[reading.last.channel] = reading.last.number or 0
    return corrected
