"""Tensors as places in storages, so that those which share memory still do when they are rebuilt.

With plain pickling, FSDP's parameters, tied weights and DDP's gradients would come apart from their
buffers without any error. A pickle here holds only a number for each tensor, and the storages
travel beside it. Saves hold these records and the name `tensor_at`, so those must stay.
"""

from __future__ import annotations

import ctypes
import io
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from nbdist import identity

OWN_GPU = "own"


class StorageBlock(NamedTuple):
    """A storage, without its data."""

    size: int
    device: str  # "cpu", OWN_GPU, or a GPU's name
    pinned: bool = False


class TensorSpan(NamedTuple):
    """A tensor's place in a block, in elements."""

    block: int
    dtype: Any
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class StorageTable:
    """The storages that some picklers have met, each once. Nothing is copied."""

    def __init__(self) -> None:
        self.storages: list[Any] = []
        self.spans: list[TensorSpan] = []
        self._blocks: dict[object, int] = {}
        self._numbers: dict[TensorSpan, int] = {}

    def add(self, tensor: Any) -> int:
        """Gives the number of a dense tensor's span."""
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return self.place(tensor.untyped_storage(), TensorSpan(0, tensor.dtype, *layout))

    def place(self, storage: Any, span: TensorSpan) -> int:
        if (block := self._blocks.setdefault(_key(storage), len(self.storages))) == len(
            self.storages
        ):
            self.storages.append(storage)
        span = span._replace(block=block)
        if (number := self._numbers.setdefault(span, len(self.spans))) == len(self.spans):
            self.spans.append(span)
        return number

    def find(self, storage: Any, span: TensorSpan) -> int | None:
        return self._numbers.get(span._replace(block=self._blocks.get(_key(storage), -1)))

    def compacted_size(self) -> int:
        sparse = self._sparsely_used()
        return sum(sparse.get(i, each.nbytes()) for i, each in enumerate(self.storages))

    def compacted(self) -> list[tuple[Any, TensorSpan]]:
        """Each span with its storage. A small view of a large one gets a copy of its own."""
        sparse, placed = self._sparsely_used(), []
        for span in self.spans:
            storage = self.storages[span.block]
            if span.block in sparse:
                copy = view_of(storage, span).clone()
                storage, span = (
                    copy.untyped_storage(),
                    span._replace(offset=0, stride=copy.stride()),
                )
            placed.append((storage, span))
        return placed

    def _sparsely_used(self) -> dict[int, int]:
        """The bytes in use of those blocks that are mostly unused, and whose spans lie apart."""
        by_block = defaultdict(list)
        for span in self.spans:
            by_block[span.block].append(span)
        used = {block: sum(map(_size, spans)) for block, spans in by_block.items()}
        return {
            block: size
            for block, size in used.items()
            if 2 * size < self.storages[block].nbytes() and not _may_overlap(by_block[block])
        }


def _key(storage: Any) -> object:
    """By address, since numpy's memory has a new storage each time. Freed ones have none."""
    size = storage.nbytes()
    return (storage.device, storage.data_ptr(), size) if size else id(storage)


def _size(span: TensorSpan) -> int:
    size: int = span.dtype.itemsize
    for length in span.shape:
        size *= length
    return size


def _extent(span: TensorSpan) -> tuple[int, int]:
    """In bytes."""
    last = sum((length - 1) * step for length, step in zip(span.shape, span.stride, strict=True))
    end = span.offset + last + 1 if _size(span) else span.offset
    return span.offset * span.dtype.itemsize, end * span.dtype.itemsize


def _may_overlap(spans: Iterable[TensorSpan]) -> bool:
    return any(start < end for (_, end), (start, _) in pairwise(sorted(map(_extent, spans))))


def is_dense(tensor: Any) -> bool:
    import torch

    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and not is_special


def as_tensor(storage: Any) -> Any:
    """Its bytes."""
    import torch

    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def bytes_of(storage: Any) -> Any:
    """A buffer over a CPU storage, which keeps it alive."""
    memory: Any = (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr())
    memory.torch_storage = storage
    return memory


def block_of(storage: Any) -> StorageBlock:
    is_own = storage.device.type != "cpu" and storage.device == identity.context().device
    return StorageBlock(storage.nbytes(), OWN_GPU if is_own else str(storage.device))


def new_storage(block: StorageBlock) -> Any:
    import torch

    device = identity.context().device if block.device == OWN_GPU else block.device
    pinned = block.pinned and torch.cuda.is_available()
    empty = torch.empty(block.size, dtype=torch.uint8, device=device, pin_memory=pinned)
    return empty.untyped_storage()


def view_of(storage: Any, span: TensorSpan) -> Any:
    import torch

    size, empty = storage.nbytes(), torch.empty(0, dtype=span.dtype, device=storage.device)
    tensor = empty.set_(storage, span.offset, span.shape, span.stride)
    if storage.nbytes() != size:  # FSDP had freed it, and `set_` has made room
        storage.resize_(size)
    return tensor


def tensor_at(number: int) -> Any:
    """Stands in a pickle for the tensor of a span."""
    raise pickle.UnpicklingError("its tensors are kept beside the pickle")


class SpanUnpickler(pickle.Unpickler):
    def __init__(
        self, data: Any, tensors: Callable[[int], Any], buffers: Iterable[Any] = ()
    ) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self.stand_ins: dict[Any, Any] = {tensor_at: tensors}

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.stand_ins.get(found, found) if module.startswith("nbdist.") else found
