"""Takes a tensor's one value without waiting for the GPU.

The caller queues a copy into a slot of pinned memory, on its own stream, so later changes in place
come after it. A slot holds a NaN that no arithmetic makes until the copy has landed. Its reader
therefore needs no event and no call into CUDA, which could block or break a graph's capture.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from nbdist.errors import Error
from nbdist.protocol.metrics import PARTIAL
from nbdist.rank.c10d import torch_private
from nbdist.rank.incompatible import TorchIncompatible

__all__ = ["Tensor", "break_graph", "is_compiling", "keep_uncompiled", "scalar"]

_SLOTS = 8192  # a GPU's queue is shorter, and a host that fills that waits anyway
_SLOT_BYTES = 8
# As a double, and in its first half as a float, it is a signalling NaN.
_EMPTY = struct.pack("<Q", 0x7FF4_6E62_7FA6_6E62)


def _nbdist_log() -> None:
    """Under fullgraph=True, torch's error names this function."""


break_graph = torch_private.never_compiled(_nbdist_log)


def keep_uncompiled(function: Callable[..., Any]) -> None:
    with contextlib.suppress(TorchIncompatible):
        torch_private.hide_from_compiler(function.__code__)


def scalar(name: str, tensor: Any) -> tuple[str, float | GpuValue | None]:
    """Also gives the name to chart it under. None is for a value that another rank holds."""
    if tensor.numel() != 1 or tensor.is_complex() or tensor.is_meta:
        raise ValueError(
            f"nbdist.log needs one real number for {name!r}, and got a tensor of shape "
            f"{list(tensor.shape)} and {tensor.dtype} on {tensor.device}.\n"
            "Reduce it first, as with .mean() or .norm()."
        )
    if type(tensor) is not Tensor and hasattr(tensor, "placements"):
        if any(each.is_partial() for each in tensor.placements):
            name = f"{name}{PARTIAL}"
        if not (tensor := torch_private.local(tensor)).numel():
            return name, None
    if tensor.requires_grad:
        tensor = tensor.detach()
    if not tensor.is_cuda:
        return name, float(tensor.item())
    if torch.cuda.is_current_stream_capturing():
        raise Error(
            "nbdist.log cannot be part of a CUDA graph, whose replays run no Python.\n"
            "Call it after each replay."
        )
    return name, GpuValue(tensor)


class _Slots:
    def __init__(self) -> None:
        with torch.inference_mode(False):
            pinned = torch.empty(_SLOTS, dtype=torch.float64, device="cpu", pin_memory=True)
            # The usual float32 needs no conversion, which would be one more kernel.
            self.views = {"d": pinned.unbind(), "f": pinned.view(torch.float32)[::2].unbind()}
        memory = (ctypes.c_char * pinned.nbytes).from_address(pinned.data_ptr())
        self.bytes = memoryview(memory).cast("B")
        self.bytes[:] = _EMPTY * _SLOTS
        self.free = list(range(_SLOTS))


_slots = functools.cache(_Slots)


class GpuValue:
    __slots__ = ("_format", "_slot", "_tensor")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def fetch(self) -> bool:
        """Queue the copy, and let go of the tensor. False if no slot is free."""
        slots, tensor = _slots(), self._tensor
        del self._tensor
        if not slots.free:
            return False
        self._slot = slots.free.pop()
        self._format = "f" if tensor.dtype is torch.float32 else "d"
        source = tensor.reshape(()) if tensor.ndim else tensor
        slots.views[self._format][self._slot].copy_(source, non_blocking=True)
        return True

    def take(self) -> float | None:
        """The value, once. None until it has landed."""
        slots, start = _slots(), self._slot * _SLOT_BYTES
        found = slots.bytes[start : start + _SLOT_BYTES]
        if found == _EMPTY:
            return None
        value: float = struct.unpack_from(self._format, found)[0]
        found[:] = _EMPTY
        slots.free.append(self._slot)
        return value
