"""Summarises values where they live. It starts no collective, and changes nothing."""

from __future__ import annotations

import cmath
import math
import re
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Sized
from enum import Enum
from typing import Any

import torch
import xxhash

from nbdist.rank.summaries import checksums
from nbdist.rank.summaries.kinds import is_a, is_sharded, shard_of
from nbdist.values.summary import FREED, LAZY, META, OPAQUE, Summary

_LONGEST_TEXT = 80
# Their repr is their value.
_SCALARS = (type(None), bool, int, float, complex, str, bytes, bytearray, range, slice, Enum)
_SCALARS_OF = {"torch", "torch.distributed.tensor.placement_types", "torch.distributed.device_mesh"}
_SCALARS_OF |= {"datetime", "decimal", "fractions", "pathlib", "pathlib._local", "uuid"}
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)
_PACKED = re.compile(r"bits.*|float4.*|u?int[1-7]")  # dtypes on which torch cannot compute
_NONE = Summary("NoneType", "None", checksum=0)
_SUMMED = {torch.float32, torch.float64, torch.bfloat16}  # float16 would often overflow


def summarise(
    values: Iterable[Any],
    statistics: bool = False,
    checksum: bool = True,
    searched: Callable[[int, int], bool] = lambda position, nbytes: True,
) -> list[Summary]:
    """All at once, so that a GPU is waited for a few times, and not for each.

    An array that is not `searched` is said to have no NaNs and no infinities.
    """
    described = [describe(each) for each in values]
    summaries = [each for each, _ in described]
    arrays = {i: array for i, (_, array) in enumerate(described) if array is not None}
    wanted = [searched(i, summaries[i].nbytes) for i in arrays]
    read = _read([*arrays.values()], statistics, checksum, wanted)
    for i, numbers in zip(arrays, read, strict=True):
        summaries[i] = summaries[i]._replace(**numbers)
    return summaries


def count_nonfinite(tensors: Iterable[torch.Tensor]) -> tuple[int, int]:
    """The NaNs and the infinities."""
    found = summarise(tensors, checksum=False)
    return sum(each.nans for each in found), sum(each.infinities for each in found)


def describe(value: Any) -> tuple[Summary, torch.Tensor | None]:
    """What is known without reading an array, and the array if there is one to read."""
    if value is None:  # as most gradients are between steps
        return _NONE, None
    if issubclass(type(value), torch.Tensor):
        return _of_tensor(value)
    if is_a(value, "numpy", "ndarray", "generic"):
        return _of_numpy(value)
    name = type(value).__name__
    if (text := text_of(value)) is None:
        is_sized = issubclass(type(value), dict | list | tuple) and isinstance(value, Sized)
        return Summary(name, f"length {len(value)}" if is_sized else "", unread=OPAQUE), None
    nan = isinstance(value, float | complex) and cmath.isnan(value)
    infinite = isinstance(value, float | complex) and not nan and cmath.isinf(value)
    short = text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…"
    hashed = checksums.of_text(text)
    return Summary(name, short, checksum=hashed, nans=int(nan), infinities=int(infinite)), None


def text_of(value: Any) -> str | None:
    """A text that stands for all of a plain value, in any process. None if it is no plain one."""
    kind = type(value)
    if issubclass(kind, int) and value.bit_length() > 4096:  # its repr would raise
        return hex(value)
    if issubclass(kind, _NAMED) or is_a(value, "numpy", "ufunc"):
        return str(getattr(value, "__qualname__", None) or getattr(value, "__name__", "callable"))
    if kind is re.Pattern:  # its repr is cut short
        return f"re.compile({value.pattern!r}, {value.flags})"
    if issubclass(kind, set | frozenset):  # each process has its own order
        items = [text_of(each) for each in value]
        return None if None in items else f"{{{', '.join(sorted(map(str, items)))}}}"
    if kind is tuple:  # in a set, or as a key
        items = [text_of(each) for each in value]
        return None if None in items else f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"
    if issubclass(kind, _SCALARS) or kind is torch.Size:
        return repr(value)
    if kind.__module__ in _SCALARS_OF or is_a(value, "numpy", "generic", "dtype"):
        is_hidden = issubclass(kind, torch.Tensor | tuple) or " at 0x" in repr(value)
        return None if is_hidden else repr(value)
    return None


def _of_tensor(tensor: Any) -> tuple[Summary, torch.Tensor | None]:
    name, dtype = type(tensor).__name__, str(tensor.dtype).removeprefix("torch.")
    if torch.nn.parameter.is_lazy(tensor):
        return Summary(name, dtype=dtype, device=str(tensor.device), unread=LAZY), None
    local, text, placements, mesh = tensor, "", tuple[str, ...](), tuple[int, ...]()
    if is_sharded(tensor):
        local, mesh = shard_of(tensor), tuple(tensor.device_mesh.shape)
        placements = tuple(repr(each).replace("dim=", "").lstrip("_") for each in tensor.placements)
    if type(local).__name__ == "AsyncCollectiveTensor":
        local, name = local.trigger_wait(), name if mesh else "Tensor"
    if local.is_nested:
        shape = local_shape = (local.size(0),)
        text = f"nested #{checksums.of_text(repr([each.shape for each in local.unbind()])):x}"
        local = local.detach().contiguous().values()
    else:
        shape, local_shape = tuple(tensor.shape), tuple(local.shape)
    array, unread, nbytes = None, "", local.numel() * local.element_size()
    if local.is_meta:
        unread = META
    elif type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or local.is_mkldnn:
        unread = OPAQUE
    elif local.layout != torch.strided:
        sparse = local.detach().to_sparse_coo().coalesce()
        array, nbytes = sparse.values(), sparse.values().nbytes + sparse.indices().nbytes
        text = f"sparse, {len(array):,} stored at #{checksums.checksum([sparse.indices()]):x}"
    elif local.is_quantized:
        array = local.dequantize()
    elif nbytes and not local.untyped_storage().nbytes():  # FSDP frees what it has gathered
        unread = FREED
    else:
        array = local.detach()
        array = array if type(array) is torch.Tensor else array.as_subclass(torch.Tensor)
        if _PACKED.fullmatch(dtype):
            array = array.view(torch.uint8 if array.itemsize == 1 else torch.int16)
    device = str(local.device)
    found = Summary(name, text, shape, dtype, placements, mesh, local_shape, device, nbytes, unread)
    return found, array


def _of_numpy(value: Any) -> tuple[Summary, torch.Tensor | None]:
    shape, dtype = value.shape, value.dtype
    text = "" if shape else str(value)[:_LONGEST_TEXT]
    found = Summary(type(value).__name__, text, shape, str(dtype), (), (), shape, "cpu")
    found = found._replace(nbytes=value.nbytes)
    if dtype.hasobject:
        return found._replace(unread=OPAQUE), None
    if dtype.kind not in "biufc" or dtype.char in "gG":  # torch has no such dtype
        content = repr(value.tolist()).encode() if dtype.char in "gGV" else value.tobytes()
        return found._replace(checksum=xxhash.xxh3_64_intdigest(content)), None
    array = value.__array__()
    fits = dtype.isnative and all(e >= 0 and not e % dtype.itemsize for e in array.strides)
    if array.size < 2 or not fits:
        array = array.astype(dtype.newbyteorder("="), order="C")
    # torch warns of a read-only array, and a copy of a mapped file may not fit in memory.
    writeable = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    view = types.SimpleNamespace(__array_interface__=writeable, base=array)
    return found, torch.from_numpy(sys.modules["numpy"].asarray(view))


def _read(
    arrays: Sequence[torch.Tensor], statistics: bool, checksum: bool, searched: Sequence[bool]
) -> list[dict[str, Any]]:
    """The fields of each one's Summary that depend on its values."""
    found: list[dict[str, Any]] = [{} for _ in arrays]
    doubtful: set[int] = set()
    sums: list[tuple[int, torch.Tensor]] = []

    def look(i: int, chunk: torch.Tensor) -> None:
        """A sum is far quicker than a count, and is finite only if all values are."""
        if searched[i] and (chunk.is_floating_point() or chunk.is_complex()):
            total = (chunk if chunk.dtype in _SUMMED else widened(chunk)).sum()
            if not total.is_cpu:
                sums.append((i, total.isfinite().view(1)))
            elif not cmath.isfinite(total.item()):
                doubtful.add(i)

    if checksum:
        for numbers, each in zip(found, checksums.of_each(arrays, look), strict=True):
            numbers["checksum"] = each
    else:
        for i, array in enumerate(arrays):
            for chunk in checksums.chunks(array):
                look(i, chunk)
    finite = checksums.to_host([each for _, each in sums])
    doubtful.update(i for (i, _), each in zip(sums, finite, strict=True) if not each)

    wanted = range(len(arrays)) if statistics else sorted(doubtful)
    parts = [(i, _measure(c, i in doubtful)) for i in wanted for c in checksums.chunks(arrays[i])]
    on_host = iter(checksums.to_host([each for _, pair in parts for each in pair]))
    rows = defaultdict(list)
    for i, _ in parts:
        rows[i].append(next(on_host).tolist() + next(on_host).tolist())
    for i, own in rows.items():
        lows, highs, totals, norms, nans, infinities = zip(*own, strict=True)
        found[i].update(nans=int(sum(nans)), infinities=int(sum(infinities)))
        if statistics and (size := arrays[i].numel() - sum(nans) - sum(infinities)):
            found[i].update(minimum=min(lows), maximum=max(highs))
            found[i].update(mean=sum(totals) / size, norm=math.hypot(*norms))
    return found


def widened(values: torch.Tensor) -> torch.Tensor:
    """In a dtype that has every operator. Only uint64 loses anything."""
    if values.is_complex():
        return values.to(torch.complex128)
    if values.is_floating_point() or values.dtype == torch.uint64:
        return values.float() if values.element_size() < 4 else values.double()
    return values.long()


def _measure(chunk: torch.Tensor, doubtful: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The extremes, which stay exact for integers, and the sum, norm, NaNs and infinities."""
    values = widened(chunk)
    nans = infinities = values.new_zeros((), dtype=torch.float64)
    if doubtful:
        finite, nans = values.isfinite(), values.isnan().sum().double()
        infinities = len(values) - finite.sum() - nans
    low = high = values = values.abs() if values.is_complex() else values
    if doubtful:
        low, high, values = (values.where(finite, other) for other in (math.inf, -math.inf, 0.0))
    wide = values.double()
    norm = torch.linalg.vector_norm(wide)
    if chunk.dtype in (torch.float64, torch.complex128):  # their squares may leave the range
        scale = wide.abs().max().clamp(min=sys.float_info.min)
        norm = torch.linalg.vector_norm(wide / scale) * scale
    sums = [wide.sum(), norm, nans, infinities]
    return torch.stack([low.min(), high.max()]), torch.stack(sums)
