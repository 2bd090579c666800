"""Values packed for a push or a pull: a pickle, and the large buffers that it refers to.

Tensors travel as raw bytes, so that every dtype works and none is tied to the sender's GPU. torch
is imported only to unpack one.
"""

from __future__ import annotations

import ctypes
import io
import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cloudpickle

from nbdist.errors import TransferError
from nbdist.identity import context

CHUNK = 4 * 2**20  # larger parcels travel in pieces of this size

Manifest = Mapping[str, Sequence[bytearray | int]]  # for each name: a part itself, or its size
Piece = tuple[int, int, int]  # a part, and a start and an end in it

_RANK_NAMES = ("torch", "dist", "rank", "local_rank", "world_size", "device")


def _pack_one(name: str, value: Any) -> list[memoryview]:
    """The pickle, then its buffers, which are views of the value's own memory."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    try:
        _Pickler(file, buffers).dump(value)
        return [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    except Exception as error:
        raise TransferError(
            f"{name} ({type(value).__name__}) cannot be copied to another process: "
            f"{_brief(error)}.\n"
            "Copy the data that it holds instead, such as a model's state_dict()."
        ) from None


def pack(values: Mapping[str, Any]) -> tuple[Manifest, list[memoryview]]:
    """A manifest that fits one message, and in order the parts that it has no room for."""
    room = CHUNK
    manifest: dict[str, list[bytearray | int]] = {name: [] for name in values}
    large = []
    for name, value in values.items():
        for part in _pack_one(name, value):
            if len(part) <= room:
                room -= len(part)
                manifest[name].append(bytearray(part))
            else:
                manifest[name].append(len(part))
                large.append(part)
    return manifest, large


def sizes(manifest: Manifest) -> list[int]:
    """The sizes of the parts that travel apart."""
    return [part for parts in manifest.values() for part in parts if isinstance(part, int)]


def chunks(sizes: Sequence[int]) -> Iterator[list[Piece]]:
    """Cuts parts of these sizes into messages, each filled to CHUNK bytes."""
    chunk: list[Piece] = []
    room = CHUNK
    for part, size in enumerate(sizes):
        start = 0
        while start < size:
            end = min(size, start + room)
            chunk.append((part, start, end))
            room -= end - start
            start = end
            if not room:
                yield chunk
                chunk, room = [], CHUNK
    if chunk:
        yield chunk


def read_chunk(parts: Sequence[memoryview], chunk: Sequence[Piece]) -> bytes:
    return b"".join(parts[part][start:end] for part, start, end in chunk)


def write_chunk(parts: Sequence[bytearray], chunk: Sequence[Piece], data: bytes) -> None:
    rest = memoryview(data)
    for part, start, end in chunk:
        memoryview(parts[part])[start:end], rest = rest[: end - start], rest[end - start :]


def unpack(manifest: Manifest, large: list[bytearray]) -> dict[str, Any]:
    """The values by name. Empties `large` as it goes, to free the memory."""
    large.reverse()
    values = {}
    for name, parts in manifest.items():
        data, *buffers = (large.pop() if isinstance(part, int) else part for part in parts)
        try:
            values[name] = pickle.loads(data, buffers=buffers)
        except Exception as error:
            raise TransferError(
                f"{name} arrived but cannot be rebuilt: {type(error).__name__}: {_brief(error)}.\n"
                "Its classes must be importable on both sides, or defined in a cell."
            ) from None
    return values


def _brief(error: Exception) -> str:
    return str(error).partition("\n")[0][:300].rstrip(".")


class _CellGlobals(dict[str, Any]):
    """The globals of a function from a cell: what it brought along, then the receiver's names."""

    def __missing__(self, name: str) -> Any:
        return vars(sys.modules["__main__"])[name]

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        if context().source == "nbdist":
            for name in _RANK_NAMES:
                self.pop(name, None)


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _CellGlobals(__name__="__main__")

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.UntypedStorage):
            return _reduce_storage(value)
        if torch and isinstance(value, torch.Tensor) and not value.is_meta:
            if type(value) is torch.Tensor and _is_dense(value, torch):
                return _reduce_tensor(value)
            # A Parameter and a sparse tensor reduce to dense ones, which come back here.
            if value.device.type != "cpu" and not isinstance(value, torch.nn.Parameter):
                return value.cpu().__reduce_ex__(5)
        return super().reducer_override(value)


def _is_dense(tensor: Any, torch: Any) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def _reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    data = tensor.detach().resolve_conj().resolve_neg()
    if 2 * data.numel() * data.element_size() < data.untyped_storage().nbytes():
        data = data.clone()  # a small view must not bring all of a large tensor
    layout = (data.storage_offset(), tuple(data.shape), data.stride())
    arguments = (data.untyped_storage(), data.dtype, layout, tensor.requires_grad)
    return _rebuild_tensor, arguments, vars(tensor) or None, None, None, _set_attributes


def _reduce_storage(storage: Any) -> tuple[Any, ...]:
    on_cpu = storage.cpu()
    memory: Any = (ctypes.c_ubyte * on_cpu.nbytes()).from_address(on_cpu.data_ptr())
    memory.owner = on_cpu
    data = pickle.PickleBuffer(memory) if on_cpu.nbytes() else b""
    return _rebuild_storage, (data, storage.device.type != "cpu")


def _rebuild_storage(data: Any, from_gpu: bool) -> Any:
    import torch

    if not len(data):
        return torch.UntypedStorage(0)
    device = context().device if from_gpu and context().source == "nbdist" else "cpu"
    # A copy, because a storage over someone else's buffer cannot be resized.
    return torch.frombuffer(data, dtype=torch.uint8).to(device, copy=True).untyped_storage()


def _rebuild_tensor(storage: Any, dtype: Any, layout: Any, requires_grad: bool) -> Any:
    import torch

    empty = torch.empty(0, dtype=dtype, device=storage.device)
    return empty.set_(storage, *layout).requires_grad_(requires_grad)


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
