"""The ranks of one step, and the fresh group that they time.

They agree on what to do through the store, so that nothing but the payload crosses the group.
"""

from __future__ import annotations

import contextlib
import gc
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from nbdist.identity import context
from nbdist.protocol.hang_state import CommOp
from nbdist.rank import environment
from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.native import gloo
from nbdist.system import dns
from nbdist.timings.step_spec import StepSpec, Stopped

T = TypeVar("T")

_PATIENCE = timedelta(minutes=5)  # the head says what it is waiting for, and can interrupt
_MOST_ROUNDS = 20_000
_LONGEST_BATCH_S = 0.25  # an interrupt takes effect between batches
_STOP = "stop"
_WARNS_OF_SENDS = "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"

_stopping = ""  # the key of a step that the head wants ended
_nccl: list[Any] = []  # the backend in use, where the side thread can reach it


class BenchmarkGroup:
    def __init__(self, step: StepSpec) -> None:
        self.rank = step.members.index(context().rank)
        self.size = len(step.members)
        self.backend = step.backend
        self.device = torch.device(step.device or context().device_name)
        self.group: Any = None
        self._key = step.key
        self._turn = 0
        with dns.short_timeout(step.store[0]):
            store = dist.TCPStore(*step.store, timeout=_PATIENCE)
        self._store = dist.PrefixStore(step.key, store)
        # So that a rank whose peer has died can be freed from its wait in the store.
        pending = counters.PendingGroup(CommOp("new_group", step.members), store)
        counters.pending_groups[threading.get_ident()] = pending

    def share(self, value: float = 0.0) -> list[float]:
        """Wait for all members, and give the value of each."""
        self._turn += 1
        self._store.set(self._slot(self.rank), _STOP if _stopping == self._key else repr(value))
        said = self._store.multi_get([self._slot(rank) for rank in range(self.size)])
        self._store.delete_key(f"{self._turn - 1}/{self.rank}")  # everyone is past that turn
        if _STOP.encode() in said:
            raise Stopped
        return [float(each) for each in said]

    @torch_private.needed_for("Timing")
    def connect(self, device_type: str) -> float:
        """Make the group. Gives the time that it took."""
        self.share()
        store = dist.PrefixStore("group", self._store)
        make: Any = self._make_nccl if self.backend == "nccl" else dist.ProcessGroupGloo
        with environment.as_started(), gloo.adopting_threads():  # as the user's groups are
            began = time.perf_counter()
            backend = make(store, self.rank, self.size, _PATIENCE)
            seconds = time.perf_counter() - began
        self.group = torch_private.loose_group(store, backend, device_type)
        return seconds

    def _make_nccl(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        """Connected at once: a lazy group warns of each pair's first send, whatever is set."""
        with environment.holding({_WARNS_OF_SENDS: "0"}):  # so the user's groups still warn
            backend = torch_private.loose_nccl(store, rank, size, timeout, self.device)
        _nccl.append(backend)
        backend.eager_connect_single_device(self.device)
        return backend

    def finish_gpu_work(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def leave(self, in_order: bool) -> None:
        del counters.pending_groups[threading.get_ident()]
        if not in_order:
            self._turn += 1
            with contextlib.suppress(RuntimeError):
                self._store.set(self._slot(self.rank), _STOP)
        while _nccl:
            backend = _nccl.pop()
            backend.shutdown() if in_order else backend.abort()
        self.group = None  # gloo closes its sockets, which ends a peer's wait

    def _slot(self, rank: int) -> str:
        return f"{self._turn}/{rank}"


def run_step(step: StepSpec, measure: Callable[[BenchmarkGroup], T]) -> T:
    """Run one step, and leave neither connections nor memory behind."""
    bench = BenchmarkGroup(step)
    on_gpu = bench.device.type == "cuda"
    with torch.cuda.device(bench.device) if on_gpu else contextlib.nullcontext():
        if on_gpu:
            torch.cuda.synchronize()  # what the user has queued is not ours to time
        reserved = torch.cuda.memory_reserved() if on_gpu else 0
        try:
            value = measure(bench)
            bench.share()  # nobody hangs up on a peer that is still receiving
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the buffers and the group
            bench.leave(in_order=False)
            raise
        else:
            bench.leave(in_order=True)
        finally:
            if on_gpu and torch.cuda.memory_reserved() > reserved:
                torch.cuda.empty_cache()
    return value


def repeat(
    bench: BenchmarkGroup, once: Callable[[], object], seconds: float, least: int
) -> list[float]:
    """Run `once` as often as the time allows, and equally often on every member.

    Gives the time of each round but the first of a batch, in which the members fall into step.
    """
    samples: list[float] = []
    spent = 0.0
    batch = least
    while batch:
        new = _timed(once, batch + 1)[1:]
        samples += new
        spent += sum(new)
        left = min(seconds - spent, _LONGEST_BATCH_S)
        fitting = int(left * len(samples) / spent) - 1
        wanted = min(fitting, 8 * len(samples), _MOST_ROUNDS - len(samples))
        batch = int(min(bench.share(max(wanted, 0))))
    return samples


def _timed(once: Callable[[], object], rounds: int) -> list[float]:
    clock, samples = time.perf_counter, []
    collecting = gc.isenabled()
    gc.disable()  # as timeit does: a pass over the user's objects is not the link's time
    try:
        for _ in range(rounds):
            began = clock()
            once()
            samples.append(clock() - began)
    finally:
        if collecting:
            gc.enable()
    return samples


def stop(key: str) -> None:
    """On the side thread: end that step when its members next agree on something."""
    global _stopping
    _stopping = key


def abort() -> None:
    """On the side thread: end NCCL kernels that wait for a peer who will not come."""
    for backend in list(_nccl):
        backend.abort()
