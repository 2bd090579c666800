"""How a pushed or pulled value is pickled.

Tensors travel as raw bytes, so that every dtype works and none is tied to the sender's GPU. torch
is imported only to receive one.
"""

import ctypes
import io
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from nbdist import identity
from nbdist.errors import TransferError
from nbdist.transfer.cell_objects import PushPullPickler


class TooLarge(Exception):
    pass


class Sharded(Exception):
    """The value holds a DTensor, which only all its ranks together can make whole."""


def help_gather(values: Iterable[Any]) -> None:
    """Take part in the collectives with which another rank pickles its values of the same names."""
    helper = _GatherHelper(sys.maxsize, gather=True)
    for value in values:
        helper.add(value)


class TensorPickler(PushPullPickler):
    def __init__(self, most_bytes: int, gather: bool) -> None:
        self._file = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        super().__init__(self._file, protocol=5, buffer_callback=self._buffers.append)
        self._most_bytes = self._allowed = most_bytes
        self._gather = gather

    def add(self, value: Any) -> None:
        self.dump(value)
        if self._file.tell() + sum(each.raw().nbytes for each in self._buffers) > self._most_bytes:
            raise TooLarge

    def parts(self) -> list[memoryview]:
        """The pickles, then their buffers, which are views of the values' own memory."""
        return [self._file.getbuffer(), *(buffer.raw() for buffer in self._buffers)]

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


class _GatherHelper(TensorPickler):
    """Walks a value in the order of `TensorPickler`, and keeps none of its tensors."""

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

    device = identity.context().device if from_gpu and identity.is_rank() else "cpu"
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
