"""Brings a rank back from a wait that nothing else will end. No signal reaches it there."""

from __future__ import annotations

import os
import socket
import stat
import threading
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from nbdist.identity import context
from nbdist.rank.c10d import counters
from nbdist.rank.hangs import backends, stacks
from nbdist.rank.hangs.thread_analysis import ThreadInfo
from nbdist.rank.native import gloo, memory

_real_stderr: int | None = None
_muting = threading.Lock()


def free(regardless: bool = False) -> None:
    """On the side thread, again and again until the interrupted main thread is back.

    Unless `regardless`, a rank that is not waiting is left alone: its clean-up may need the groups.
    """
    ident = threading.main_thread().ident or 0
    main = ThreadInfo(ident, os.getpid(), "", stacks.frames_of(stacks.top_frames()[ident]))
    making = next(iter(list(counters.making.values())), None)
    in_store = _peer_port(memory.polls(main.tid)) == int(os.environ["MASTER_PORT"])
    if regardless or making or in_store or memory.is_held_unseen(main.tid):
        # Ranks that are making a group wait there for each other's addresses.
        own = counters.innermost(making.store) if making else None
        counters.has_cut = True
        _hang_up(own.port if isinstance(own, dist.TCPStore) else int(os.environ["MASTER_PORT"]))
    elif not any(backend.holds_up(main) for backend in backends.ALL):
        return
    counters.has_cut = True
    disconnect()


def disconnect() -> None:
    """End all of this rank's communication, so that whatever waits for it fails."""
    if context().device.type == "cuda":
        mute()  # torch's watchdog takes an abort for a network error
    for backend in backends.ALL:
        backend.disconnect()


def unmute() -> None:
    global _real_stderr
    with _muting:
        if _real_stderr is not None:
            os.dup2(_real_stderr, 2)
            os.close(_real_stderr)
            _real_stderr = None


def _hang_up(port: int) -> None:
    mute()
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


def mute() -> None:
    """torch logs what we break with pages of C++ frames. Python's stderr goes another way."""
    global _real_stderr
    with _muting:
        if _real_stderr is None:
            _real_stderr = os.dup(2)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
