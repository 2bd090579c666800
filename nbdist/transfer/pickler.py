"""How a pushed or pulled value is pickled.

Tensors travel as raw bytes, so that every dtype works and none is tied to the sender's GPU. torch
is imported only to receive one.
"""

import io
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from nbdist import identity
from nbdist.errors import TransferError
from nbdist.transfer import storages
from nbdist.transfer.cell_objects import Deferred, PushPullPickler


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
        self._table = storages.StorageTable()
        self._most_bytes = self._allowed = most_bytes
        self._gather = gather

    def add(self, value: Any) -> None:
        """Raises TooLarge before anything is copied off a GPU."""
        self.dump(value)
        size = self._file.tell() + sum(each.raw().nbytes for each in self._buffers)
        if size + self._table.compacted_size() > self._most_bytes:
            raise TooLarge

    def parts(self) -> list[memoryview]:
        """Two pickles, then their buffers, which are views of the values' own memory.

        The values take theirs from the front, and the storages from the back.
        """
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        placed = self._table.compacted()
        _StoragePickler(file, protocol=5, buffer_callback=buffers.append).dump(placed)
        raw = (buffer.raw() for buffer in (*self._buffers, *reversed(buffers)))
        return [file.getbuffer(), self._file.getbuffer(), *raw]

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if _is_dtensor(value):
            return self._reduce_dtensor(value)
        if torch and isinstance(value, torch.UntypedStorage):
            return torch.Tensor.untyped_storage, (storages.as_tensor(value),)
        if torch and isinstance(value, torch.Tensor) and not value.is_meta:
            if type(value) is torch.Tensor and storages.is_dense(value):
                return self._reduce_tensor(value)
            # A Parameter and a sparse tensor reduce to dense ones, which come back here.
            if value.device.type != "cpu" and not isinstance(value, torch.nn.Parameter):
                return value.cpu().__reduce_ex__(5)
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        arguments = Deferred(storages.tensor_at, self._table.add(tensor)), tensor.requires_grad
        return _requiring_grad, arguments, vars(tensor) or None, None, None, _set_attributes

    def _reduce_dtensor(self, tensor: Any) -> Any:
        if not self._gather:
            raise Sharded
        if tensor.device_mesh.get_coordinate() is None:
            raise TransferError(
                "holds a DTensor whose mesh leaves this rank out.\n"
                "Choose one of its ranks with --rank."
            )
        self._allowed -= tensor.numel() * tensor.element_size()
        if self._allowed < 0:
            raise TooLarge
        # Off the GPU at once, so that it holds one whole tensor at a time.
        whole = tensor.detach().full_tensor().cpu()
        return self._reduce_tensor(whole.requires_grad_(tensor.requires_grad))


class _StoragePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if not (torch and isinstance(value, torch.UntypedStorage)):
            return NotImplemented
        data = pickle.PickleBuffer(storages.bytes_of(value.cpu())) if value.nbytes() else b""
        return _rebuild_storage, (data, value.device.type != "cpu")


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
    return storages.bytes_of(torch.UntypedStorage(size, device="cpu"))


def _rebuild_storage(data: Any, from_gpu: bool) -> Any:
    import torch

    device = identity.context().device if from_gpu and identity.is_rank() else "cpu"
    if not len(data):
        return torch.UntypedStorage(0, device=device)
    if is_storage(data):
        return storages.as_tensor(data.torch_storage).to(device).untyped_storage()
    # A copy, because a storage over someone else's buffer cannot be resized.
    return torch.frombuffer(data, dtype=torch.uint8).to(device, copy=True).untyped_storage()


def _requiring_grad(tensor: Any, requires_grad: bool) -> Any:
    return tensor.requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
