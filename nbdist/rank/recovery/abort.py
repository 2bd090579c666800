"""Brings a rank back from a wait that nothing else will end. No signal reaches it there."""

import os
import socket
import stat
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from nbdist.identity import context
from nbdist.rank.c10d import counters, silence
from nbdist.rank.native import gloo, memory
from nbdist.rank.recovery import abort_gloo, abort_nccl


def free(regardless: bool = False) -> None:
    """On the side thread, again and again until the interrupted main thread is back.

    Unless `regardless`, a rank that is not waiting is left alone: its clean-up may need the groups.
    """
    main = os.getpid()  # the id of its thread
    store_port = int(os.environ["MASTER_PORT"])
    pending = next(iter(list(counters.pending_groups.values())), None)
    in_store = _peer_port(memory.polls(main)) == store_port
    if regardless or pending or in_store or memory.is_held_unseen(main):
        # Ranks that are making a group wait there for each other's addresses.
        own = counters.innermost(pending.store) if pending else None
        counters.disconnected = True
        _hang_up(own.port if isinstance(own, dist.TCPStore) else store_port)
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


def _hang_up(port: int) -> None:
    silence.mute()
    for link in Path("/proc/self/fd").glob("*"):
        if _peer_port(int(link.name)) == port:
            with suppress(OSError), gloo.borrow(os.dup(int(link.name))) as connection:
                connection.shutdown(socket.SHUT_RDWR)


def _peer_port(descriptor: int | None) -> int | None:
    with suppress(OSError, OverflowError):
        if descriptor is not None and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            with gloo.borrow(os.dup(descriptor)) as connection:
                if connection.family in (socket.AF_INET, socket.AF_INET6):
                    return int(connection.getpeername()[1])
    return None
