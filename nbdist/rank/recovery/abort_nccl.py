"""Aborts NCCL's communicators, and says which results that may have spoilt.

The head has every rank `halt`, then `abort`. A heal then calls `await_aborts` and `suspect`.
"""

import time
from concurrent.futures import Future, wait
from contextlib import suppress

import torch

from nbdist.identity import context
from nbdist.protocol.recovery import Suspect
from nbdist.rank.c10d import counters, nccl_hooks, nccl_queue, torch_private
from nbdist.rank.hangs import nccl_watch, stacks
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.native import cuda_threads
from nbdist.rank.recovery import safe_steps

_ABORT_S = 3.0

_replay_was_open = False
_aborts: list[Future[None]] = []


def may_hold_main_thread() -> bool:
    nccl_watch.refresh()
    return bool(nccl_queue.host_waits) or nccl_queue.may_be_open()


def halt() -> None:
    """On the side thread of every rank, before any of them aborts."""
    global _replay_was_open
    nccl_watch.refresh()
    nccl_queue.halt()
    if nccl_queue.in_graphs:
        with suppress(RuntimeError):
            _replay_was_open |= not torch.cuda.default_stream(context().device).query()


def abort() -> None:
    """An abort waits for its kernels, even for those behind another's. So all run at once."""
    if not nccl_hooks.installed or nccl_queue.aborted:
        return
    halt()
    nccl_queue.aborted = True
    with suppress(TorchIncompatible):
        for group in torch_private.groups():
            if own := counters.watched_backends(group).get("nccl"):
                backends = [own, *counters.of(group).pairs.values()]
                _aborts.extend(cuda_threads.start(each.abort) for each in backends)


def await_aborts() -> bool:
    """False if one is still under way at the deadline. It is then left to itself."""
    deadline = time.monotonic() + _ABORT_S
    late = wait(_aborts, _ABORT_S).not_done
    _aborts.clear()
    if nccl_hooks.installed and not late:
        # What ran behind them may have broken the GPU, as with a wild index.
        nccl_watch.await_gpu(deadline - time.monotonic())
    return not late


def suspect() -> Suspect | None:
    """The first aborted kernel whose result the rank may have gone on to use."""
    global _replay_was_open
    replayed, _replay_was_open = _replay_was_open, False
    if kernels := [each for each in list(nccl_queue.suspects) if each.writes and each.launched]:
        first = min(kernels, key=lambda kernel: kernel.number)
        call, during = stacks.library_call(first.frames)
        return Suspect(
            call or first.operations[-1].name,
            stacks.place(first.frames),
            during,
            safe_steps.fate(first.number),
        )
    return Suspect("a CUDA graph's replay", "", "", safe_steps.fate(0)) if replayed else None
