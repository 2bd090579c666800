"""The ranks of one step, and the fresh group that they time.

They agree on what to do through the store, so that nothing but the payload crosses the group.
"""

from __future__ import annotations

import contextlib
import os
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
from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.native import gloo_threads
from nbdist.system import dns
from nbdist.timings.step_spec import StepSpec, Stopped

T = TypeVar("T")

_PATIENCE = timedelta(minutes=5)  # the head says what it is waiting for, and can interrupt
_STOP = "stop"
_WARNS_OF_SENDS = "TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING"

_stopping = ""  # the key of a step that the head wants ended
_nccl: list[Any] = []  # the backend in use, where the side thread can reach it


class BenchmarkGroup:
    def __init__(self, venue: StepSpec) -> None:
        self.place = venue.members.index(context().rank)
        self.size = len(venue.members)
        self.backend = venue.backend
        self.device = torch.device(venue.device or context().device_name)
        self.group: Any = None
        self._key = venue.key
        self._turn = 0
        with dns.impatient(venue.store[0]):
            store = dist.TCPStore(*venue.store, timeout=_PATIENCE)
        self._store = dist.PrefixStore(venue.key, store)
        # So that a rank whose peer has died can be freed from its wait in the store.
        making = counters.PendingGroup(CommOp("new_group", venue.members), store)
        counters.making[threading.get_ident()] = making

    def share(self, value: float = 0.0) -> list[float]:
        """Wait for all members, and give the value of each."""
        self._turn += 1
        self._store.set(self._slot(self.place), _STOP if _stopping == self._key else repr(value))
        said = self._store.multi_get([self._slot(place) for place in range(self.size)])
        self._store.delete_key(f"{self._turn - 1}/{self.place}")  # everyone is past that turn
        if _STOP.encode() in said:
            raise Stopped
        return [float(each) for each in said]

    def connect(self, device_type: str) -> float:
        """Make the group. Gives the time that it took."""
        self.share()
        store = dist.PrefixStore("group", self._store)
        make: Any = self._make_nccl if self.backend == "nccl" else dist.ProcessGroupGloo
        with gloo_threads.adopted():  # as the user's groups are
            began = time.perf_counter()
            backend = make(store, self.place, self.size, _PATIENCE)
            seconds = time.perf_counter() - began
        self.group = torch_private.loose_group(store, backend, device_type)
        return seconds

    def _make_nccl(self, store: dist.Store, place: int, size: int, timeout: timedelta) -> Any:
        """Connected at once: a lazy group warns of each pair's first send, whatever is set."""
        users = os.environ.get(_WARNS_OF_SENDS)
        os.environ[_WARNS_OF_SENDS] = "0"  # read as the group is made, so the user's still warn
        try:
            backend = torch_private.loose_nccl(store, place, size, timeout, self.device)
        finally:
            del os.environ[_WARNS_OF_SENDS]
            if users is not None:
                os.environ[_WARNS_OF_SENDS] = users
        _nccl.append(backend)
        backend.eager_connect_single_device(self.device)
        return backend

    def finish_gpu_work(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    def leave(self, in_order: bool) -> None:
        del counters.making[threading.get_ident()]
        if not in_order:
            self._turn += 1
            with contextlib.suppress(RuntimeError):
                self._store.set(self._slot(self.place), _STOP)
        while _nccl:
            backend = _nccl.pop()
            backend.shutdown() if in_order else backend.abort()
        self.group = None  # gloo closes its sockets, which ends a peer's wait

    def _slot(self, place: int) -> str:
        return f"{self._turn}/{place}"


def hold(venue: StepSpec, business: Callable[[BenchmarkGroup], T]) -> T:
    """Run one step, and leave neither connections nor memory behind."""
    meeting = BenchmarkGroup(venue)
    on_gpu = meeting.device.type == "cuda"
    with torch.cuda.device(meeting.device) if on_gpu else contextlib.nullcontext():
        if on_gpu:
            torch.cuda.synchronize()  # what the user has queued is not ours to time
        reserved = torch.cuda.memory_reserved() if on_gpu else 0
        try:
            value = business(meeting)
            meeting.share()  # nobody hangs up on a peer that is still receiving
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the buffers and the group
            meeting.leave(in_order=False)
            raise
        else:
            meeting.leave(in_order=True)
        finally:
            if on_gpu and torch.cuda.memory_reserved() > reserved:
                torch.cuda.empty_cache()
    return value


def stop(key: str) -> None:
    """On the side thread: end that step when its members next agree on something."""
    global _stopping
    _stopping = key


def abort() -> None:
    """On the side thread: end NCCL kernels that wait for a peer who will not come."""
    for backend in list(_nccl):
        backend.abort()
