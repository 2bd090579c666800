"""Ends gloo's waits: closes its connections, and then fails the waits that this has not reached."""

from __future__ import annotations

import selectors
import socket
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from torch.distributed import ProcessGroup

from nbdist.rank import call_stack
from nbdist.rank.c10d import counters, hooks, torch_private
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.native import gloo, memory, symbols

FREED = "nbdist has closed this process group to free the ranks"

_SETTLE_S = 0.03
_MOST_ADDED_WORKERS = 32

_added: Counter[int] = Counter()  # workers, by backend


def main_waits_for_threads() -> bool:
    """As `join` and the end of `asyncio.run` do. One of those threads may be held."""
    top = call_stack.main_frame()
    return bool(top and top.f_code.co_filename in (threading.__file__, selectors.__file__))


def may_hold_main_thread() -> bool:
    main, top = threading.main_thread(), call_stack.main_frame()
    waiters = [memory.tid_of(main), *memory.threads_named(symbols.AUTOGRAD_WORKER)]
    if main_waits_for_threads():
        waiters += map(memory.tid_of, threading.enumerate())
    in_hook = top and hooks.awaited_by(main.ident or 0, top)
    return bool(in_hook or gloo.stopped_by or any(map(symbols.awaited_by, waiters)))


def abort() -> None:
    """Close every connection to a peer. Most waits raise at once, here and at the peers."""
    for connection in gloo.connections():
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
    with suppress(TorchIncompatible):
        _wake(map(memory.tid_of, threading.enumerate()), torch_private.groups())


def _wake(waiters: Iterable[int], groups: Collection[ProcessGroup]) -> None:
    """Fail the waits that gloo has overlooked.

    It tells nobody about a message that was half sent or half read, or a receive from any source.
    """
    workers = gloo.live_workers()
    threads = {*waiters, *workers}
    asleep = _sleepers(threads)
    if not asleep:
        return
    running = _running_collectives(groups) if gloo.stopped_by else set()
    time.sleep(_SETTLE_S)  # whoever the cut has reached is gone by now, with their objects
    if gloo.stopped_by:
        # A worker that waits for a core may yet end its collective, and a second ending aborts.
        workers = gloo.live_workers()
        turns = [gloo.has_had_its_turn(tid) for tid in workers]
        if not all(turns) or running != _running_collectives(groups):
            return
        for work in running:
            symbols.fail_collective(work, FREED)
    in_callback = False
    for tid, awaited, _ in asleep & _sleepers(threads):
        if tid not in workers:
            if gloo.stopped_by or symbols.is_transfer(awaited):
                symbols.fail_wait(awaited, FREED)
        elif not symbols.is_transfer(awaited):
            in_callback = True
        elif not gloo.stopped_by:  # a stopped loop keeps the buffer, and the worker would spin
            symbols.fail_wait(awaited, FREED)
    if in_callback:
        _add_workers(_backends(groups))


def _backends(groups: Iterable[ProcessGroup]) -> dict[int, object]:
    """gloo's, by address."""
    return {
        symbols.gloo_address(group): backend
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
            gloo.kept_forever.append(backend)
            symbols.add_worker(address)


def _sleepers(threads: Iterable[int]) -> set[tuple[int, memory.Object, int]]:
    return {
        (tid, awaited, memory.cpu_time(tid))
        for tid in threads
        if (awaited := symbols.awaited_by(tid))
    }
