"""Reduces tensors to a few numbers, on whatever device they are."""

from __future__ import annotations

import ctypes
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from nbdist.rank.recovery.variables import inner, is_sharded, parameters_of

ROW = 1024  # values that are summed together
_CHUNK = 2**22  # values at a time, so that little memory is needed
_SAMPLE, _SMALLEST_SAMPLE = 2**15, 16  # values of a model, and of each of its tensors
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The values that this rank holds, outside autograd."""
    detached = tensor.detach()
    return detached.to_local() if is_sharded(detached) else detached  # type: ignore[attr-defined]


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
    """Of every bit. Sums in two directions also notice values that have changed places."""
    sums = []
    for tensor in readable(tensors):
        whole, rest = rows(tensor)
        for chunk in _bits(whole).split(_CHUNK // ROW) if len(whole) else ():
            wide = chunk.long()
            sums += [wide.sum(0), wide.sum(1)]
        sums.append(rest)
    return digest(sums)


def of_state(optimizer: torch.optim.Optimizer) -> int:
    state = inner(optimizer).state
    held = (state.get(each, {}) for each in parameters_of(optimizer))
    return checksum(v for e in held for _, v in sorted(e.items()) if torch.is_tensor(v))


def rows(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its values as whole rows, and those that are left over."""
    flat = tensor.reshape(-1)
    count = len(flat) // ROW
    return flat[: count * ROW].reshape(count, ROW), flat[count * ROW :]


def row_sums(whole: torch.Tensor) -> torch.Tensor:
    return torch.cat([chunk.sum(1) for chunk in _bits(whole).split(_CHUNK // ROW)]).cpu()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(_INTEGERS[tensor.element_size()])


def count_nonfinite(tensors: Iterable[torch.Tensor]) -> tuple[int, int]:
    """The NaNs and the infinities."""
    nans = infinities = 0
    for tensor in readable(tensors):
        for chunk in tensor.reshape(-1).split(_CHUNK) if tensor.is_floating_point() else ():
            wide = chunk.float() if chunk.element_size() < 4 else chunk
            if not math.isfinite(wide.sum().item()):  # a sum is far quicker than a count
                nans += int(wide.isnan().sum())
                infinities += int(wide.isinf().sum())
    return nans, infinities
