"""Where a rank's values lie in the whole tensor: of a plain one, a DTensor or FSDP1's flat one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from nbdist.rank.summaries import checksums
from nbdist.rank.summaries.kinds import is_sharded
from nbdist.saves.keys import NEVER_SHARED, Sizes

_LARGEST_CHUNK = 2**25  # bytes: all that a save or a load needs of memory besides the tensors


class Unkeyable(Exception):
    """Its text says why something cannot be put under keys, or be filled from them."""


class Tile(NamedTuple):
    offset: Sizes
    values: torch.Tensor  # a view of the live ones


class Tiled(NamedTuple):
    dtype: torch.dtype
    shape: Sizes
    tiles: list[Tile]
    rule: str = ""


def of_tensor(tensor: Any) -> Tiled:
    lazy = torch.nn.parameter.is_lazy(tensor)
    if lazy or tensor.is_meta:
        raise Unkeyable(f"it has a {'lazy' if lazy else 'meta'} tensor, with no values yet")
    local = checksums.local(tensor)
    if not _is_plain(local):
        raise Unkeyable("it has a tensor that is no plain array, such as a sparse or quantized one")
    shape, offset, rule = tuple(local.shape), (0,) * local.dim(), ""
    if is_sharded(tensor) and tensor.device_mesh.get_coordinate() is None:
        return Tiled(tensor.dtype, tuple(tensor.shape), [])
    if is_sharded(tensor):
        box = box_of(tensor)
        if box is not None and (tuple(box.sizes) == shape or not local.numel()):
            shape, offset = tuple(tensor.shape), tuple(box.offsets)
        else:
            rule = NEVER_SHARED
    return Tiled(local.dtype, shape, [Tile(offset, local)] * bool(local.numel()), rule)


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
        and bool(tensor.untyped_storage().nbytes() or not tensor.numel())
    )


def box_of(tensor: Any) -> Any:
    """The `offsets` and `sizes` that a DTensor's placements give this rank, if they are one box."""
    return tensor.__create_chunk_list__()[0] if _is_one_box(tensor) else None


def _is_one_box(tensor: Any) -> bool:
    """A strided shard is one only as FSDP2 makes it, of a shard of tensor parallelism."""
    along = list(zip(tensor.placements, tensor.device_mesh.shape, strict=True))
    for i, (each, _) in enumerate(along):
        if each.is_partial():
            return False
        later = (size for other, size in along[i + 1 :] if _dim(other) == _dim(each))
        if getattr(each, "split_factor", 1) not in (1, math.prod(later)):
            return False
    return True


def _dim(placement: object) -> int | None:
    return getattr(placement, "dim", None)


def of_range(values: torch.Tensor, shape: Sizes, first: int) -> Tiled:
    """For values that follow each other in the flattened tensor, from `first` on."""
    tiles, at = [], 0
    while at < len(values):
        offset, sizes = _longest_box(shape, first + at, len(values) - at)
        tiles.append(Tile(offset, values[at : at + math.prod(sizes)].view(sizes)))
        at += math.prod(sizes)
    return Tiled(values.dtype, shape, tiles)


def _longest_box(shape: Sizes, start: int, most: int) -> tuple[Sizes, Sizes]:
    steps = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    offset = tuple(start // step % size for step, size in zip(steps, shape, strict=True))
    for dim, step in enumerate(steps):
        if start % step == 0 and step <= most:
            count = min(most // step, shape[dim] - offset[dim])
            return offset, (*[1] * dim, count, *shape[dim + 1 :])
    return (), ()


def split(tile: Tile) -> Iterator[Tile]:
    """Into chunks, each of which is one stretch of memory if the tile is."""
    offset, values = tile
    if values.nbytes <= _LARGEST_CHUNK:
        yield tile
        return
    dim = max((d for d in range(values.dim()) if values.size(d) > 1), key=values.stride)
    step = max(1, values.size(dim) * _LARGEST_CHUNK // values.nbytes)
    for i, part in enumerate(values.split(step, dim)):
        yield from split(Tile((*offset[:dim], offset[dim] + i * step, *offset[dim + 1 :]), part))


def is_one_stretch(values: torch.Tensor) -> bool:
    order = sorted(range(values.dim()), key=values.stride, reverse=True)
    return values.permute(order).is_contiguous()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
