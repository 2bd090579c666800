"""Waits for a communicator's peers in Python, where the wait can be seen and ended.

NCCL makes a communicator, and connects it at its first use, on the calling thread. No abort reaches
the former, and one during the latter is unsafe. So ranks first meet in the store.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from nbdist.errors import CommAborted
from nbdist.rank.c10d import nccl_queue
from nbdist.rank.native import cuda_threads

T = TypeVar("T")

_LONGEST_PAUSE_S = 0.02


def announce(store: dist.Store, key: str) -> int:
    """Count as having come, without waiting. Gives how many have."""
    return store.add(f"nbdist/met/{key}", 1)


def rendezvous(store: dist.Store, key: str, size: int, timeout: timedelta | None = None) -> None:
    is_aborted = nccl_queue.watch_for_abort()
    began, come = time.monotonic(), announce(store, key)
    while come < size:
        waited = time.monotonic() - began
        if is_aborted():
            raise CommAborted
        if timeout and waited > timeout.total_seconds():
            raise dist.DistStoreError(f"Only {come} of {size} ranks came within {timeout}.")
        time.sleep(min(0.0002 + waited / 10, _LONGEST_PAUSE_S))
        come = store.add(f"nbdist/met/{key}", 0)


def abandonable(function: Callable[[], T]) -> T:
    """Make a communicator. A peer that dies after the rendezvous leaves that stuck for good."""
    stream = torch.cuda.current_stream()
    infers, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def as_the_caller() -> T:
        with torch.cuda.stream(stream), torch.inference_mode(infers):
            torch.set_grad_enabled(has_grad)
            return function()

    return cuda_threads.run_unless(nccl_queue.watch_for_abort(), as_the_caller)
