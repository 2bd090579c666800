"""gloo's threads and sockets: how they are scheduled, whether bytes move, whether one has died."""

import ctypes
import fcntl
import os
import socket
import stat
import struct
import termios
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.native import memory, symbols
from nbdist.rank.native.symbols import GLOO_LOOP, GLOO_WORKER
from nbdist.system import processes

_ESTABLISHED = 1
_TCP_INFO = struct.Struct("B119xQQ")  # the state, bytes acknowledged, bytes received
_A_TURN_NS = 20_000_000  # a loop that runs this long without reading a byte is going nowhere
_SETTLE_S = 1.0
_WORKERS_PER_LOOP = 2
_IDLE_SLACK_NS = 20_000_000

# Why one of gloo's threads has stopped, since the groups were last made. Empty if none has.
stopped_by = ""
kept_forever: list[object] = []

_abandoned: set[int] = set()  # threads of earlier groups that can never be woken
_awake_since: dict[int, int] = {}


@contextmanager
def adopting_threads() -> Iterator[None]:
    """Around the making of a group: name its threads, and have Linux schedule its socket loop."""
    inherited = memory.thread_name(threading.get_native_id())
    before = set(memory.threads_named(""))
    yield
    pythons = set(map(memory.tid_of, threading.enumerate()))
    new = sorted(set(memory.threads_named("")) - before - pythons)
    _name(new, inherited)
    for tid in new:
        if memory.thread_name(tid) == GLOO_LOOP:
            _forbid_preempting(tid)
            if memory.closed:  # now, because a loop that spins later would never show it
                memory.forget_epoll(tid)
                memory.epoll_of(tid, _SETTLE_S)


@contextmanager
def waking_seldom() -> Iterator[None]:
    """Around the making of a lasting group that has only gloo: NCCL's threads need exact timers.

    An idle loop wakes every 10 ms. Threads inherit their maker's timer slack, which lets Linux put
    that off and wake all ranks together. A message still wakes a loop at once, but closing the
    group waits for one turn of it for each peer.
    """
    usual = processes.set_timer_slack(_IDLE_SLACK_NS)
    try:
        yield
    finally:
        processes.set_timer_slack(usual)


def traffic() -> int | None:
    """A number that changes when bytes move or workers run. None while bytes are on their way."""
    counts: list[object] = []
    for connection in connections():
        state, acknowledged, received = _TCP_INFO.unpack(
            connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        )
        if state == _ESTABLISHED:
            if _queued(connection, termios.TIOCOUTQ):
                return None
            counts.append((acknowledged, received, _queued(connection, termios.FIONREAD)))
    loops, workers = memory.threads_named(GLOO_LOOP), memory.threads_named(GLOO_WORKER)
    if not loops or not all(map(has_had_its_turn, loops)):
        return None
    if memory.closed and None in map(memory.epoll_of, loops):  # some connections went uncounted
        return None
    if not all(map(memory.is_asleep, workers)):
        return None
    return hash((*counts, *map(memory.cpu_time, workers)))


def is_idle() -> bool:
    """Whether every worker sleeps, and none of them inside a collective."""
    # gloo's waits have the group's timeout, and a worker's wait for its next job has none.
    is_busy = memory.has_deadline if memory.closed else symbols.awaited_by
    return all(memory.is_asleep(tid) and not is_busy(tid) for tid in live_workers())


def live_workers() -> set[int]:
    return set(memory.threads_named(GLOO_WORKER)) - _abandoned


def abandon(backends: Iterable[object]) -> None:
    """Keep backends whose threads are stuck for good: their destructors would wait for them."""
    global stopped_by
    kept_forever.extend(backends)
    _abandoned.update(memory.threads_named(GLOO_WORKER))
    stopped_by = ""


def survive_size_mismatch(keep_transfers: Callable[[], object]) -> None:
    """gloo throws on its own thread when a message is too long, and nothing there catches it."""
    with suppress(OSError, TorchIncompatible):  # a closed gate, or no libstdc++: the rank will die
        set_terminate = memory.set_terminate()
        set_terminate.restype = ctypes.CFUNCTYPE(None)

        def on_terminate() -> None:
            tid = threading.get_native_id()
            if memory.thread_name(tid) == GLOO_LOOP:
                keep_transfers()  # their destructors would wait for this thread
                _stop_here(tid)
            previous()

        handler = ctypes.CFUNCTYPE(None)(on_terminate)
        kept_forever.append(handler)
        previous = set_terminate(handler)


def overflowed() -> bool:
    return "preamble.length" in stopped_by


def _stop_here(tid: int) -> None:
    """A terminate handler may not return or unwind, but it may sleep."""
    global stopped_by
    for _, _, pair in symbols.gloo_connections():
        memory.unlock_if_mine(pair, tid)
    stopped_by = memory.uncaught_message() or "an error in gloo"
    threading.Event().wait()


def has_had_its_turn(tid: int) -> bool:
    """Whether a thread has dealt with all that it can. A loop wakes many times a second."""
    for _ in range(5):
        if memory.is_asleep(tid):
            _awake_since.pop(tid, None)
            return True
        time.sleep(0.001)
    # A loop spins on a message whose Work was dropped, a worker on a stopped loop's buffer.
    now = memory.cpu_time(tid)
    return now - _awake_since.setdefault(tid, now) > _A_TURN_NS


def _queued(connection: socket.socket, request: int) -> int:
    return int(struct.unpack("i", fcntl.ioctl(connection, request, bytes(4)))[0])


def connections() -> Iterator[socket.socket]:
    for descriptor, inode, _ in _polled() if memory.closed else symbols.gloo_connections():
        try:
            copy = os.dup(descriptor)
        except OSError:
            continue
        found = os.fstat(copy)  # gloo may have just closed it, and the number be reused
        if found.st_ino != inode or not stat.S_ISSOCK(found.st_mode):
            os.close(copy)
            continue
        with borrow(copy) as connection:
            is_tcp = connection.family in (socket.AF_INET, socket.AF_INET6)
            if is_tcp and not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                yield connection


def _polled() -> Iterator[tuple[int, int, object]]:
    """All that gloo's loops watch, which takes no look at their memory. Listeners are among it."""
    for loop in memory.threads_named(GLOO_LOOP):
        if (epoll := memory.epoll_of(loop)) is not None:
            yield from memory.polled_by(epoll)


def borrow(descriptor: int) -> socket.socket:
    """Wrap a duplicate. Python would otherwise apply a default timeout to the original too."""
    blocking = os.get_blocking(descriptor)
    connection = socket.socket(fileno=descriptor)
    os.set_blocking(descriptor, blocking)
    return connection


def _name(new: list[int], inherited: str) -> None:
    """Threads are found by name, and torch 2.9 gives gloo's none. NCCL's must not get one."""

    def named(name: str) -> list[int]:
        return [tid for tid in new if memory.thread_name(tid) == name]

    deadline = time.monotonic() + _SETTLE_S
    sleepers = []
    for tid in named(inherited):
        while (call := memory.system_call(tid)[0]) == "running" and time.monotonic() < deadline:
            time.sleep(0.001)
        if call == "epoll" and memory.thread_name(tid) == inherited:
            memory.rename_thread(tid, GLOO_LOOP)
        elif call == "futex" and not memory.has_deadline(tid):
            sleepers.append(tid)
    # A watchdog's sleep has a deadline, and NCCL connects only after gloo's workers have started.
    for tid in sleepers:
        is_missing = len(named(GLOO_WORKER)) < _WORKERS_PER_LOOP * len(named(GLOO_LOOP))
        if is_missing and memory.thread_name(tid) == inherited:
            memory.rename_thread(tid, GLOO_WORKER)


def _forbid_preempting(loop: int) -> None:
    """The loop spins while a sender holds a connection's lock.

    If it has taken the core from that very sender, both stall until the scheduler's next tick, and
    a message of 0.1 ms takes 4. A batch thread has the same share of the core, but waits its turn.
    """
    with suppress(OSError):  # a sandbox may refuse
        if os.sched_getscheduler(loop) == os.SCHED_OTHER:
            os.sched_setscheduler(loop, os.SCHED_BATCH, os.sched_param(0))
