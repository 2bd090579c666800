"""Lets a thread read tensors while another trains, and keeps it from disturbing that one."""

from __future__ import annotations

import contextlib
import re
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from nbdist.rank.c10d import streams, torch_private
from nbdist.rank.c10d.operators import tensors_in
from nbdist.rank.native import cuda_threads
from nbdist.rank.summaries import summary
from nbdist.rank.summaries.kinds import is_sharded
from nbdist.rank.values import freeing, gradients, randomness
from nbdist.rank.values.alone import Refused, alone, refuse_collective
from nbdist.rank.values.evaluate import is_users
from nbdist.rank.values.show import Looker
from nbdist.values.summary import Summary

_GPU_PATIENCE_S = 2.0
_CELL_PATIENCE_S = 1.0
_BATCH = 64  # values that are summarised, and kept from being freed, at a time
_NUMBERS = ("checksum", "nans", "infinities", "minimum", "mean", "maximum", "norm")
_IN_FLIGHT = (
    "It is the result of a collective that the cell has not waited for yet.\n"
    "Peek at something that the cell has computed from it. Once the ranks are idle, use show."
)
_COMMUNICATES = re.compile("c10d|_dtensor|symm_mem")
# These read memory without an operator. After `numpy`, FSDP could never free that memory again.
_UNSEEN_READS = {"numpy", "__array__", "__dlpack__", "__repr__"}


class GpuBusy(Refused):
    """What was queued on the GPU before has not finished."""


class Bystander(Looker):
    """Under `guard` it is a dispatch mode, which sees its thread's operators first."""

    def __init__(self) -> None:
        freeing.install()
        self.moved_at = time.monotonic()
        self.on_gpu = False  # inside an operator that may wait for it
        self.is_abandoned = False
        self._own = weakref.WeakSet[torch.UntypedStorage]()  # those that it has made
        self._awaited: set[torch.device] = set()

    def care(self) -> AbstractContextManager[Any]:
        return _ReadingSafely(self)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Raises Refused before a collective, a write or a draw from the cell's random numbers."""
        with (
            torch.no_grad(),
            self.care(),
            torch_private.dispatching_to(self),
            alone(randomness.watch),
        ):
            sys.settrace(self._trace)
            try:
                yield
            finally:
                sys.settrace(None)

    def summarise(self, values: Sequence[Any], statistics: bool = False) -> list[Summary]:
        """Our own code needs no guard, which would make it ten times slower."""
        summaries = []
        for start in range(0, len(values), _BATCH):
            described = list(map(describe, values[start : start + _BATCH]))
            arrays = [array for _, array in described if array is not None]
            with self._reading(arrays):
                read = iter(super().summarise(arrays, statistics))
            for own, array in described:
                numbers = {} if array is None else next(read)._asdict()
                summaries.append(own._replace(**{n: numbers[n] for n in _NUMBERS if n in numbers}))
        return summaries

    @contextlib.contextmanager
    def _reading(self, tensors: list[torch.Tensor], is_view: bool = False) -> Iterator[None]:
        if self.is_abandoned:
            raise Refused
        devices = {each.device for each in tensors if each.is_cuda and not is_view}
        self.on_gpu = bool(devices)
        for device in devices - self._awaited:
            _await(device)
            self._awaited.add(device)
        with freeing.holding(tensors):
            yield
        self.on_gpu, self.moved_at = False, time.monotonic()

    def _pinned(self, value: Any) -> Any:
        """FSDP1 gives a parameter another storage by `.data`. An alias keeps the old one."""
        if isinstance(value, list):
            return list(map(self._pinned, value))
        is_foreign = any(each.untyped_storage() not in self._own for each in _arrays(value))
        return value.detach() if is_foreign and isinstance(value, torch.Tensor) else value

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Ends an abandoned loop in the user's code. A library may be half imported."""
        if not is_users(frame):
            return None
        if self.is_abandoned:
            raise Refused
        return self._trace

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if "wait_tensor" in operator.name():
            raise Refused(_IN_FLIGHT)
        if _COMMUNICATES.search(operator.namespace):
            raise refuse_collective(operator.name().partition("::")[2].strip("_"))
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if any(each.__name__ == "FakeTensor" for each in types):  # DTensor works out a shape
            return operator(*args, **kwargs)
        # A DTensor takes it apart, and its operators come back here.
        if any(e.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for e in types):
            if is_random:
                raise randomness.refusal()
            for each in args:
                _let_cell_wait(each)
            return NotImplemented
        if not operator.is_view:
            args = tuple(map(self._pinned, args))
        writes = torch_private.written_arguments(operator)
        given = {**dict(zip(writes, args, strict=False)), **kwargs}
        written = _arrays([value for name, value in given.items() if writes[name]])
        if any(each.untyped_storage() not in self._own for each in written):
            raise Refused(
                "The expression changes a tensor in place, and peek only reads.\n"
                "Use the form that makes a new one, as x.abs() for x.abs_()."
            )
        tensors = _arrays(list(given.values()))
        with self._reading(tensors, operator.is_view):
            result = (
                randomness.draw(operator, given, tensors)
                if is_random
                else operator(*args, **kwargs)
            )
        is_new = operator is torch.ops.aten.lift_fresh.default  # as from torch.tensor
        older = set() if is_new else {each.untyped_storage() for each in tensors}
        self._own |= {each.untyped_storage() for each in _arrays([result])} - older
        return result


def describe(value: Any) -> tuple[Summary, torch.Tensor | None]:
    """As `summary.describe`, which would take the cell's wait for a collective away from it."""
    _let_cell_wait(value)
    return summary.describe(value)


def _let_cell_wait(value: Any) -> None:
    """A step spends much of its time between starting a collective and having waited for it."""
    local: Any = torch_private.local(value) if is_sharded(value) else value
    deadline = time.monotonic() + _CELL_PATIENCE_S
    while type(local).__name__ == "AsyncCollectiveTensor" and not local.completed:
        if time.monotonic() > deadline:
            raise Refused(_IN_FLIGHT)
        time.sleep(0.002)


def _await(device: torch.device) -> None:
    """By asking again and again, since a thread that waits inside CUDA cannot give up."""
    deadline = time.monotonic() + _GPU_PATIENCE_S
    reached = streams.mark(torch.cuda.current_stream(device))
    while time.monotonic() < deadline:
        cuda_threads.await_driver(reached)
        if reached.query():
            return
        time.sleep(0.002)
    raise GpuBusy


class _ReadingSafely(torch.overrides.TorchFunctionMode):
    def __init__(self, bystander: Bystander) -> None:
        super().__init__()
        self._bystander, self._gradients = bystander, gradients.GradientReader()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if gradients.is_getter(func):
            self._bystander.moved_at = time.monotonic()
            return self._gradients.read(func, args[0])
        if getattr(func, "__name__", "") in _UNSEEN_READS:
            args = (args[0].clone(), *args[1:])
        return func(*args, **(kwargs or {}))


def _arrays(values: Any) -> list[torch.Tensor]:
    return [
        each for each in tensors_in(values) if each.layout == torch.strided and not each.is_meta
    ]
