"""Brings a rank back from a wait that nothing else will end. No signal reaches it there."""

from __future__ import annotations

import os
import socket
import stat
import threading
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from nbdist.rank import gloo, ledger, native, nccl, recorder, stacks, torch_private, torch_symbols

has_cut = False  # since the groups were made

_real_stderr: int | None = None
_muting = threading.Lock()


def free(regardless: bool = False) -> None:
    """On the side thread, again and again until the interrupted main thread is back.

    Unless `regardless`, a rank that is not waiting is left alone: its clean-up may need the groups.
    """
    global has_cut
    main = threading.main_thread()
    making = ledger.making.get(main.ident or 0)
    top = stacks.top_frames()[main.ident or 0]
    on_gpu = recorder.may_be_busy("nccl")
    with suppress(*torch_private.CHANGED):
        on_gpu = on_gpu or nccl.is_connecting(stacks.frames_of(top))
    waiters = (native.tid_of(main), *native.threads_named(torch_symbols.AUTOGRAD_WORKER))
    held = top.f_code.co_filename == ledger.__file__ or any(map(torch_symbols.awaited_by, waiters))
    if top.f_code.co_filename == threading.__file__:  # it waits for a thread, which may be held
        held = held or any(
            torch_symbols.awaited_by(native.tid_of(t)) for t in threading.enumerate()
        )
    in_store = _peer_port(native.polls(native.tid_of(main))) == int(os.environ["MASTER_PORT"])
    regardless = regardless or native.is_held_unseen(native.tid_of(main))
    if not (regardless or making or on_gpu or held or in_store or gloo.stopped_by):
        return
    has_cut = True
    if regardless or making or on_gpu or in_store:
        # Ranks that are making a group or a communicator wait there for each other's addresses.
        own = ledger.innermost(making.store) if making else None
        _hang_up(own.port if isinstance(own, dist.TCPStore) else int(os.environ["MASTER_PORT"]))
    disconnect()


def disconnect() -> None:
    """End all of this rank's communication, so that whatever waits for it fails."""
    gloo.cut()
    with suppress(*torch_private.CHANGED):
        groups = torch_private.groups()
        nccl.abort(groups)
        gloo.wake(map(native.tid_of, threading.enumerate()), groups)


def unmute() -> None:
    global _real_stderr
    with _muting:
        if _real_stderr is not None:
            os.dup2(_real_stderr, 2)
            os.close(_real_stderr)
            _real_stderr = None


def _hang_up(port: int) -> None:
    _mute()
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


def _mute() -> None:
    """torch logs the lost store with pages of C++ frames. Python's stderr goes another way."""
    global _real_stderr
    with _muting:
        if _real_stderr is None:
            _real_stderr = os.dup(2)
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), 2)
