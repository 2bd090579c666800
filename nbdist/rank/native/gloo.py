"""gloo's side of a hang: whether bytes still move, and how to free whoever waits for them."""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
import stat
import struct
import termios
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from torch.distributed import ProcessGroup

from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.native import memory, symbols
from nbdist.rank.native.symbols import GLOO_LOOP, GLOO_WORKER

FREED = "nbdist has closed this process group to free the ranks"

_ESTABLISHED = 1
_TCP_INFO = struct.Struct("B119xQQ")  # the state, bytes acknowledged, bytes received
_A_TURN_NS = 20_000_000  # a loop that runs this long without reading a byte is going nowhere
_SETTLE_S = 0.03
_MOST_ADDED_WORKERS = 32

# Why one of gloo's threads has stopped, since the groups were last made. Empty if none has.
stopped_by = ""

_abandoned: set[int] = set()  # threads of earlier groups that can never be woken
_added: Counter[int] = Counter()  # workers, by backend
_kept_forever: list[object] = []
_awake_since: dict[int, int] = {}


def traffic() -> int | None:
    """A number that changes when bytes move or workers run. None while bytes are on their way."""
    counts: list[object] = []
    for connection in _connections():
        state, acknowledged, received = _TCP_INFO.unpack(
            connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        )
        if state == _ESTABLISHED:
            if _queued(connection, termios.TIOCOUTQ):
                return None
            counts.append((acknowledged, received, _queued(connection, termios.FIONREAD)))
    loops, workers = memory.threads_named(GLOO_LOOP), memory.threads_named(GLOO_WORKER)
    if not loops or not all(map(_has_had_its_turn, loops)):
        return None
    if memory.closed and None in map(memory.epoll_of, loops):  # some connections went uncounted
        return None
    if not all(map(memory.is_asleep, workers)):
        return None
    return hash((*counts, *map(memory.cpu_time, workers)))


def is_idle() -> bool:
    """Whether every worker sleeps, and none of them inside a collective."""
    workers = set(memory.threads_named(GLOO_WORKER)) - _abandoned
    # gloo's waits have the group's timeout, and a worker's wait for its next job has none.
    is_busy = memory.has_deadline if memory.closed else symbols.awaited_by
    return all(memory.is_asleep(tid) and not is_busy(tid) for tid in workers)


def cut() -> None:
    """Close every connection to a peer. Most waits raise at once, here and at the peers."""
    for connection in _connections():
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def wake(waiters: Iterable[int], groups: Collection[ProcessGroup]) -> None:
    """After a cut, fail the waits that gloo has overlooked.

    It tells nobody about a message that was half sent or half read, or a receive from any source.
    """
    workers = set(memory.threads_named(GLOO_WORKER)) - _abandoned
    threads = {*waiters, *workers}
    asleep = _sleepers(threads)
    if not asleep:
        return
    running = _running_collectives(groups) if stopped_by else set()
    time.sleep(_SETTLE_S)  # whoever the cut has reached is gone by now, with their objects
    if stopped_by:
        # A worker that waits for a core may yet end its collective, and a second ending aborts.
        workers = set(memory.threads_named(GLOO_WORKER)) - _abandoned
        turns = [_has_had_its_turn(tid) for tid in workers]
        if not all(turns) or running != _running_collectives(groups):
            return
        for work in running:
            symbols.fail_collective(work, FREED)
    in_callback = False
    for tid, awaited, _ in asleep & _sleepers(threads):
        if tid not in workers:
            if stopped_by or symbols.is_transfer(awaited):
                symbols.fail_wait(awaited, FREED)
        elif not symbols.is_transfer(awaited):
            in_callback = True
        elif not stopped_by:  # a stopped loop holds on to the buffer, and the worker would spin
            symbols.fail_wait(awaited, FREED)
    if in_callback:
        _add_workers(_backends(groups))


def abandon(backends: Iterable[object]) -> None:
    """Keep backends whose threads are stuck for good: their destructors would wait for them."""
    global stopped_by
    _kept_forever.extend(backends)
    _abandoned.update(memory.threads_named(GLOO_WORKER))
    stopped_by = ""


def survive_size_mismatch() -> None:
    """gloo throws on its own thread when a message is too long, and nothing there catches it."""
    with suppress(OSError, AttributeError):  # a closed gate, or no libstdc++: the rank will die
        set_terminate = memory.cxx_runtime()["_ZSt13set_terminatePFvvE"]
        set_terminate.restype = ctypes.CFUNCTYPE(None)

        def on_terminate() -> None:
            tid = threading.get_native_id()
            if memory.thread_name(tid) == GLOO_LOOP:
                _stop_here(tid)
            previous()

        handler = ctypes.CFUNCTYPE(None)(on_terminate)
        _kept_forever.append(handler)
        previous = set_terminate(handler)


def overflowed() -> bool:
    return "preamble.length" in stopped_by


def _stop_here(tid: int) -> None:
    """A terminate handler may not return or unwind, but it may sleep."""
    global stopped_by
    counters.keep_transfers()  # their destructors would wait for this thread
    for _, _, pair in symbols.gloo_connections():
        memory.unlock_if_mine(pair, tid)
    stopped_by = memory.uncaught_message() or "an error in gloo"
    threading.Event().wait()


def _backends(groups: Iterable[ProcessGroup]) -> dict[int, object]:
    """gloo's, by address."""
    return {
        torch_private.backend_address(group, "gloo"): backend
        for group in groups
        if (backend := counters.watched_backends(group).get("gloo"))
    }


def _running_collectives(groups: Iterable[ProcessGroup]) -> set[memory.Object]:
    return {work for each in _backends(groups) for work in symbols.running_collectives(each)}


def _add_workers(backends: Mapping[int, object]) -> None:
    """Callbacks, as PowerSGD's, can hold every worker while they wait for a queued collective."""
    for address, backend in backends.items():
        busy = list(symbols.running_collectives(address))
        if busy and _added[address] < _MOST_ADDED_WORKERS:
            _added[address] += 1
            _kept_forever.append(backend)
            symbols.add_worker(address)


def _sleepers(threads: Iterable[int]) -> set[tuple[int, memory.Object, int]]:
    return {
        (tid, awaited, memory.cpu_time(tid))
        for tid in threads
        if (awaited := symbols.awaited_by(tid))
    }


def _has_had_its_turn(tid: int) -> bool:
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


def _connections() -> Iterator[socket.socket]:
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
