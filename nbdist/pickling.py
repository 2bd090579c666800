"""How a pushed or pulled value is pickled.

Tensors travel as raw bytes, so that every dtype works and none is tied to the sender's GPU. torch
is imported only to receive one.
"""

from __future__ import annotations

import ctypes
import io
import pickle
import sys
from typing import Any

import cloudpickle

from nbdist import identity
from nbdist.errors import TransferError

_RANK_NAMES = ("torch", "dist", "rank", "local_rank", "world_size", "device")


class TooLarge(Exception):
    pass


class Sharded(Exception):
    """The value holds a DTensor, which only all its ranks together can make whole."""


def dump(value: Any, allowed: int, gather: bool) -> list[memoryview]:
    """The pickle, then its buffers, which are views of the value's own memory."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file, buffers, allowed, gather).dump(value)
    parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    if sum(map(len, parts)) > allowed:
        raise TooLarge
    return parts


def help_gather(value: Any) -> None:
    """Take part in the collectives of another rank's `dump` of its value of the same name."""
    _Helper(io.BytesIO(), [], sys.maxsize, True).dump(value)


class _CellGlobals(dict[str, Any]):
    """The globals of a function from a cell: what it brought along, then the receiver's names."""

    def __missing__(self, name: str) -> Any:
        return vars(sys.modules["__main__"])[name]

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        if identity.on_rank():
            for name in _RANK_NAMES:
                self.pop(name, None)


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, buffers: list[pickle.PickleBuffer], allowed: int, gather: bool
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _CellGlobals(__name__="__main__")
        self._allowed = allowed
        self._gather = gather

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if _is_dtensor(value):
            return self._reduce_dtensor(value)
        if torch and isinstance(value, torch.UntypedStorage):
            self._allowed -= value.nbytes()
            if self._allowed < 0:  # before it is copied off a GPU
                raise TooLarge
            return _reduce_storage(value)
        if torch and isinstance(value, torch.Tensor) and not value.is_meta:
            if type(value) is torch.Tensor and _is_dense(value, torch):
                return _reduce_tensor(value)
            # A Parameter and a sparse tensor reduce to dense ones, which come back here.
            if value.device.type != "cpu" and not isinstance(value, torch.nn.Parameter):
                return value.cpu().__reduce_ex__(5)
        return super().reducer_override(value)

    def _reduce_dtensor(self, tensor: Any) -> Any:
        if not self._gather:
            raise Sharded
        if tensor.device_mesh.get_coordinate() is None:
            raise TransferError(
                "holds a DTensor whose mesh leaves this rank out.\n"
                "Choose one of its ranks with --rank."
            )
        if tensor.numel() * tensor.element_size() > self._allowed:
            raise TooLarge
        # Off the GPU at once, so that it holds one whole tensor at a time.
        whole = tensor.detach().full_tensor().cpu()
        return _reduce_tensor(whole.requires_grad_(tensor.requires_grad))


class _Helper(_Pickler):
    """Walks a value in the order of `dump`, and keeps none of its tensors."""

    def reducer_override(self, value: Any) -> Any:
        if _is_dtensor(value) and value.device_mesh.get_coordinate() is not None:
            value.detach().full_tensor()
        if isinstance(value, sys.modules["torch"].Tensor):
            return int, ()
        return super().reducer_override(value)


def _is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _is_dense(tensor: Any, torch: Any) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def _reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    data = tensor.detach().resolve_conj().resolve_neg()
    if 2 * data.numel() * data.element_size() < data.untyped_storage().nbytes():
        data = data.clone()  # a small view must not bring all of a large tensor
    layout = (data.storage_offset(), tuple(data.shape), data.stride())
    arguments = (data.untyped_storage(), data.dtype, layout, tensor.requires_grad)
    return _rebuild_tensor, arguments, vars(tensor) or None, None, None, _set_attributes


def _bytes_of(storage: Any) -> Any:
    """A buffer over a CPU storage, which keeps it alive."""
    memory: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    memory.torch_storage = storage
    return memory


def is_storage(buffer: Any) -> bool:
    return hasattr(buffer, "torch_storage")


def new_storage(size: int) -> Any:
    """A buffer to receive a storage in, which then needs no copy."""
    try:
        import torch
    except ImportError as error:
        raise TransferError(
            f"Cannot receive a tensor here: {error}.\n"
            "Install torch beside the notebook, or pull the tensor's .tolist() or .numpy()."
        ) from None
    return _bytes_of(torch.UntypedStorage(size, device="cpu"))


def _reduce_storage(storage: Any) -> tuple[Any, ...]:
    data = pickle.PickleBuffer(_bytes_of(storage.cpu())) if storage.nbytes() else b""
    return _rebuild_storage, (data, storage.device.type != "cpu")


def _rebuild_storage(data: Any, from_gpu: bool) -> Any:
    import torch

    device = identity.context().device if from_gpu and identity.on_rank() else "cpu"
    if not len(data):
        return torch.UntypedStorage(0, device=device)
    if is_storage(data):
        received = torch.empty(0, dtype=torch.uint8, device="cpu").set_(data.torch_storage)
        return received.to(device).untyped_storage()
    # A copy, because a storage over someone else's buffer cannot be resized.
    return torch.frombuffer(data, dtype=torch.uint8).to(device, copy=True).untyped_storage()


def _rebuild_tensor(storage: Any, dtype: Any, layout: Any, requires_grad: bool) -> Any:
    import torch

    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, *layout).requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
