"""Brings a rank back from a wait that nothing else will end. No signal reaches it there."""

import os
import threading

from nbdist.identity import context
from nbdist.rank import environment, execute, limits
from nbdist.rank.c10d import counters, silence, stores
from nbdist.rank.native import memory
from nbdist.rank.recovery import abort_gloo, abort_nccl


def free(regardless: bool = False) -> None:
    """On the side thread, again and again until the interrupted main thread is back.

    Unless `regardless`, a rank that is not waiting is left alone: its clean-up may need the groups.
    """
    if execute.insist() and abort_gloo.main_waits_for_threads():
        stores.end_waits()
    with limits.lifted():
        _end_waits(regardless)


def _end_waits(regardless: bool) -> None:
    main = os.getpid()  # the id of its thread
    ours, polled = environment.store_address(), memory.polls(main)
    pending = next(iter(list(counters.pending_groups.values())), None)
    # Ranks that are making a group wait in its store for each other's addresses.
    server = stores.stuck_on() or (stores.address_of(pending.store) if pending else None)
    in_python = stores.waits_in(threading.main_thread().ident or 0)
    in_ours = polled is not None and not in_python and stores.leads_to(ours, polled)
    if regardless or pending or server or in_ours or memory.is_held_unseen(main):
        counters.disconnected = True
        stores.hang_up(server or ours)
    elif not (abort_nccl.may_hold_main_thread() or abort_gloo.may_hold_main_thread()):
        return
    counters.disconnected = True
    disconnect()


def disconnect() -> None:
    """End all of this rank's communication, without blocking, so that whatever waits fails."""
    if context().device.type == "cuda":
        silence.mute()  # torch's watchdog takes an abort for a network error
    abort_nccl.abort()
    abort_gloo.abort()
