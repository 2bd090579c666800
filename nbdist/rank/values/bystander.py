"""Lets a thread read tensors while another trains, and keeps it from disturbing that one."""

from __future__ import annotations

import contextlib
import dis
import random
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from functools import cache
from types import FrameType, ModuleType
from typing import Any

import torch

from nbdist.rank import call_stack
from nbdist.rank.c10d import hooks, streams, torch_private
from nbdist.rank.native import cuda_threads
from nbdist.rank.values.alone import Refused, alone, refuse_collective
from nbdist.rank.values.evaluate import FILE

GPU_PATIENCE_S = 2.0

_LAUNCH_S = 1.0  # by then a kernel has the address, and the stream keeps the order
_COMMUNICATES = re.compile("c10d|_dtensor|symm_mem")
_SEEDS = re.compile(r"(manual_)?seed(_all)?|set_rng_state(_all)?|fork_rng")
# These read memory without an operator. After `numpy`, FSDP could never free that memory again.
_UNSEEN_READS = {"numpy", "__array__", "__dlpack__", "__repr__"}

_reading: dict[int, list[torch.UntypedStorage]] = {}  # by thread, during one operator
_turn = threading.Condition()


class GpuBusy(Refused):
    """What was queued on the GPU before has not finished."""


class Bystander:
    """A dispatch mode: it sees each of its thread's operators before torch does."""

    def __init__(self) -> None:
        self.moved_at = time.monotonic()
        self.on_gpu = False  # inside an operator that may wait for it
        self.is_abandoned = False
        self._own = weakref.WeakSet[torch.UntypedStorage]()  # those that it has made
        self._awaited: set[torch.device] = set()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Raises Refused before a collective, a write or a draw from the cell's random numbers."""
        _guard_storages()
        with torch.no_grad(), _Copying(), torch_private.dispatching_to(self), alone(_spare_random):
            sys.settrace(self._trace)
            try:
                yield
            finally:
                sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Ends an abandoned loop in the user's code. A library may be half imported."""
        if not _is_users(frame):
            return None
        if self.is_abandoned:
            raise Refused
        return self._trace

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_abandoned:
            raise Refused
        if _COMMUNICATES.search(operator.namespace):
            raise refuse_collective(operator.name().partition("::")[2].strip("_"))
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if any(each.__name__ == "FakeTensor" for each in types):  # DTensor works out a shape
            return operator(*args, **kwargs)
        # A DTensor takes it apart, and its operators come back here.
        if any(e.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for e in types):
            if is_random:
                raise _refuse_draw()
            return NotImplemented
        writes = torch_private.written_arguments(operator)
        given = {**dict(zip(writes, args, strict=False)), **kwargs}
        written = _arrays([value for name, value in given.items() if writes[name]])
        if any(each.untyped_storage() not in self._own for each in written):
            raise Refused(
                "The expression changes a tensor in place, and peek only reads.\n"
                "Use the form that makes a new one, as x.abs() for x.abs_()."
            )
        tensors = _arrays(list(given.values()))
        if not operator.is_view:
            for device in {each.device for each in tensors if each.is_cuda} - self._awaited:
                self._await(device)
        self.on_gpu = any(each.is_cuda for each in tensors)
        with _holding(tensors):
            result = _draw(operator, given, tensors) if is_random else operator(*args, **kwargs)
        self.on_gpu, self.moved_at = False, time.monotonic()
        is_new = operator is torch.ops.aten.lift_fresh.default  # as from torch.tensor
        older = set() if is_new else {each.untyped_storage() for each in tensors}
        self._own |= {each.untyped_storage() for each in _arrays([result])} - older
        return result

    def _await(self, device: torch.device) -> None:
        """By asking again and again, since a thread that waits inside CUDA cannot give up."""
        self.on_gpu, deadline = True, time.monotonic() + GPU_PATIENCE_S
        reached = streams.mark(torch.cuda.current_stream(device))
        while time.monotonic() < deadline:
            cuda_threads.await_driver(reached)
            if reached.query():
                self._awaited.add(device)
                return
            time.sleep(0.002)
        raise GpuBusy


class _Copying(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _UNSEEN_READS:
            args = (args[0].clone(), *args[1:])
        return func(*args, **(kwargs or {}))


def _arrays(values: Any) -> list[torch.Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for each in values for tensor in _arrays(each)]
    is_array = isinstance(values, torch.Tensor) and values.layout == torch.strided
    return [values] * (is_array and not values.is_meta)


@contextlib.contextmanager
def _holding(tensors: list[torch.Tensor]) -> Iterator[None]:
    """FSDP frees a storage while tensors still point into it. To read that would end the rank."""
    try:
        with _turn:
            storages = _reading[threading.get_ident()] = [e.untyped_storage() for e in tensors]
        if any(t.numel() and not s.nbytes() for t, s in zip(tensors, storages, strict=True)):
            raise Refused(
                "The expression reads a tensor whose memory has been freed, as FSDP does between "
                "passes.\nPeek at the whole model, which shows its shards."
            )
        yield
    finally:
        with _turn:
            _reading.pop(threading.get_ident(), None)
            _turn.notify_all()


@cache
def _guard_storages() -> None:
    def resize(original: Any, storage: torch.UntypedStorage, size: int) -> Any:
        def is_unread() -> bool:
            return not any(each is storage for held in _reading.values() for each in held)

        with _turn:
            _turn.wait_for(is_unread, None if storage.device.type == "cpu" else _LAUNCH_S)
            return original(storage, size)

    torch_private.hide_from_compiler(resize.__code__)
    hooks.wrap(torch.UntypedStorage, "resize_", resize)


def _draw(operator: Any, given: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
    """From a generator of its own. The cell's cannot be put back while the cell draws from it."""
    if given.get("dropout_p", 0 if "attention" in operator.name() else None) == 0:
        return operator(**given)
    device = given.get("device") or (tensors[0].device if tensors else "cpu")
    named = given.get("generator")
    generator = named.clone_state() if named else torch.Generator(device)
    try:
        return operator.overloadpacket(**{**given, "generator": generator})
    except RuntimeError:  # it takes none
        raise _refuse_draw() from None


def _spare_random(frame: FrameType, event: str, function: Any) -> None:
    code, shared = frame.f_code, getattr(random.random, "__self__", None)
    if event == "c_call":
        is_draw = getattr(function, "__self__", None) is shared and function.__name__ != "getstate"
    elif event != "call":
        return
    elif code.co_filename.endswith(("/torch/random.py", "/torch/cuda/random.py")):
        is_draw = bool(_SEEDS.fullmatch(code.co_name))
    else:
        is_draw = _is_users(frame) and _names_numpys_generator(frame)
    if is_draw:
        raise _refuse_draw()


def _is_users(frame: FrameType) -> bool:
    return frame.f_code.co_filename == FILE or call_stack.is_users(frame)


def _names_numpys_generator(frame: FrameType) -> bool:
    """No event tells of a call into Cython, so this looks for the likes of `np.random.rand`."""
    numpy = sys.modules.get("numpy.random")
    if not numpy or not any(name in numpy.mtrand.__all__ for name in frame.f_code.co_names):
        return False
    value = None
    for each in dis.get_instructions(frame.f_code):
        if each.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            value = frame.f_globals.get(each.argval)
        else:
            is_step = each.opname in ("LOAD_ATTR", "LOAD_METHOD") and type(value) is ModuleType
            value = vars(value).get(each.argval) if is_step else None
        name = each.argval if isinstance(each.argval, str) else ""
        if name in numpy.mtrand.__all__ and name.islower() and value is getattr(numpy, name, 0):
            return not name.startswith("get_")
    return False


def _refuse_draw() -> Refused:
    return Refused(
        "The expression would change the random numbers that the cell gets, and peek only reads.\n"
        "Once the ranks are idle, use show, which puts the random states back."
    )
