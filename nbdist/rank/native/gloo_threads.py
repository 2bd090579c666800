"""Names the threads of a new gloo group, and tells Linux how to schedule its socket loop."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nbdist.rank.native import memory
from nbdist.rank.native.symbols import GLOO_LOOP, GLOO_WORKER
from nbdist.system import processes

_SETTLE_S = 1.0
_IDLE_SLACK_NS = 20_000_000


@contextmanager
def adopted() -> Iterator[None]:
    """Around the making of a group."""
    inherited = memory.thread_name(threading.get_native_id())
    before = set(memory.threads_named(""))
    yield
    pythons = set(map(memory.tid_of, threading.enumerate()))
    deadline = time.monotonic() + _SETTLE_S
    for tid in set(memory.threads_named(inherited, GLOO_LOOP)) - before - pythons:
        if memory.thread_name(tid) == inherited:
            _name(tid, inherited, deadline)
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


def _name(tid: int, inherited: str, deadline: float) -> None:
    """Threads are found by name, and torch 2.9 gives gloo's none."""
    while (call := memory.system_call(tid)[0]) == "running" and time.monotonic() < deadline:
        time.sleep(0.001)
    if call in ("epoll", "futex") and memory.thread_name(tid) == inherited:
        memory.rename_thread(tid, GLOO_LOOP if call == "epoll" else GLOO_WORKER)


def _forbid_preempting(loop: int) -> None:
    """The loop spins while a sender holds a connection's lock.

    If it has taken the core from that very sender, both stall until the scheduler's next tick, and
    a message of 0.1 ms takes 4. A batch thread has the same share of the core, but waits its turn.
    """
    with suppress(OSError):  # a sandbox may refuse
        if os.sched_getscheduler(loop) == os.SCHED_OTHER:
            os.sched_setscheduler(loop, os.SCHED_BATCH, os.sched_param(0))
