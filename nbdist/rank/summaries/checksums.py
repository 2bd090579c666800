"""Reduces tensors to a few numbers, on whatever device they are."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import xxhash

from nbdist.rank.summaries.kinds import inner, parameters_of, shard_of
from nbdist.text.table import group_by

_ROW = 4096  # words that a GPU hashes into one
_SMALL = 2**12  # bytes: such an array is hashed on the host, wherever it is
_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**22  # values at a time: within a cache, and worth a launch
_SAMPLE, _SMALLEST_SAMPLE = 2**15, 16  # values of a model, and of each of its tensors

beside_gpu = False  # then the CPU hashes as a GPU does, since a rank may have moved its replica


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The values that this rank holds, outside autograd."""
    shard: torch.Tensor = shard_of(tensor)
    return shard.detach()


def readable(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The local values of those that are plain arrays of numbers."""
    made = (local(each) for each in tensors if not torch.nn.parameter.is_lazy(each))
    return [
        torch.view_as_real(each) if each.is_complex() else each
        for each in made
        if type(each) is torch.Tensor
        and each.layout == torch.strided
        and not (each.is_meta or each.is_quantized or each.is_nested)
        and each.untyped_storage().nbytes()  # FSDP frees what it has gathered
    ]


def sample(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of evenly spaced values of each tensor. It does not wait for a GPU."""
    share = max(_SMALLEST_SAMPLE, _SAMPLE // max(len(tensors), 1))
    alike = defaultdict(list)
    for tensor in readable(tensors):
        if not tensor.is_contiguous():  # as with channels_last, which flatten would copy whole
            tensor = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
        stride = tensor.numel() // share | 1  # odd, or it would often stay in one column
        alike[tensor.device, tensor.dtype].append(tensor.flatten()[::stride])
    return [torch.cat(each) for each in alike.values()]


def to_bytes(tensor: torch.Tensor) -> bytes:
    on_host = tensor.cpu().contiguous()
    return ctypes.string_at(on_host.data_ptr(), on_host.nbytes)


def digest(tensors: Iterable[torch.Tensor]) -> int:
    """Of small tensors."""
    return zlib.crc32(b"".join(map(to_bytes, tensors)))


def checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Of every bit of them all."""
    return of_text(repr(of_each(readable(tensors))))


def of_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def of_each(
    arrays: Iterable[torch.Tensor], visit: Callable[[int, torch.Tensor], None] | None = None
) -> list[int]:
    """Of the bits in the order of their indices, whatever the strides. It waits once for a GPU.

    `visit` gets each chunk while it is in the cache.
    """
    hashes = []
    pending: list[tuple[int, torch.Tensor]] = []
    keys = functools.cache(_keys)
    for i, array in enumerate(arrays):
        hashes.append(xxhash.xxh3_64())
        for chunk in chunks(array):
            if visit:
                visit(i, chunk)
            if chunk.is_cpu and not beside_gpu:
                hashes[i].update(_memory(chunk))
            elif array.nbytes <= _SMALL:
                pending.append((i, chunk.view(torch.uint8)))
            else:
                pending.append((i, _row_hashes(chunk, keys(chunk.device))))
    for (i, _), each in zip(pending, to_host([each for _, each in pending]), strict=True):
        hashes[i].update(_memory(each))
    return [each.intdigest() for each in hashes]


def _memory(tensor: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _keys(device: torch.device) -> torch.Tensor:
    """Odd numbers without a pattern. No generator is drawn from."""
    noise = bytearray(hashlib.shake_128(b"nbdist").digest(8 * _ROW))
    return (torch.frombuffer(noise, dtype=torch.int64) | 1).to(device, non_blocking=True)


def _row_hashes(chunk: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """A multilinear hash, which misses any given change once in 2³² at most.

    Plain sums would miss values that have changed places, and changes that cancel.
    """
    octets = chunk.view(torch.uint8)
    if (lacking := -len(octets) % (4 * _ROW)) or octets.storage_offset() % 4:
        octets = torch.cat([octets, octets.new_zeros(lacking)])
    return (octets.view(torch.int32).view(-1, _ROW) * keys).sum(1)


def to_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Small flat tensors, in one copy for each device and dtype."""
    found = list(tensors)
    away = (i for i, each in enumerate(found) if not each.is_cpu)
    for alike in group_by(away, lambda i: (found[i].device, found[i].dtype)).values():
        joined = torch.cat([found[i] for i in alike]).cpu()
        for i, each in zip(alike, joined.split([len(found[i]) for i in alike]), strict=True):
            found[i] = each
    return found


def chunks(array: torch.Tensor) -> Iterator[torch.Tensor]:
    """Flat and contiguous. Few values at a time, so that little memory is needed."""
    step, count = _CPU_CHUNK if array.is_cpu else _GPU_CHUNK, array.numel()
    return (stretch(array, start, min(start + step, count)) for start in range(0, count, step))


def stretch(array: torch.Tensor, start: int, stop: int) -> torch.Tensor:
    """`array.flatten()[start:stop]`, contiguous, without a copy of the whole."""
    if array.dim() < 2 or array.is_contiguous():
        flat = array if array.dim() == 1 else array.view(-1)
        if stop - start < flat.numel():
            flat = flat[start:stop]
        if flat.is_conj() or flat.is_neg():
            flat = flat.resolve_conj().resolve_neg()
        return flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    row = array.numel() // len(array)
    first, last = start // row, (stop - 1) // row
    if row <= stop - start:
        return stretch(array[first : last + 1].contiguous(), start % row, stop - first * row)
    spans = ((i, max(start - i * row, 0), min(stop - i * row, row)) for i in range(first, last + 1))
    return torch.cat([stretch(array[i], begin, end) for i, begin, end in spans])


def of_state(optimizer: torch.optim.Optimizer) -> int:
    state = inner(optimizer).state
    held = (state.get(each, {}) for each in parameters_of(optimizer))
    return checksum(v for e in held for _, v in sorted(e.items()) if torch.is_tensor(v))
