"""Measures how far a rank's part of a tensor is from the reference's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from nbdist.options.expression import read_tolerance
from nbdist.rank.compare.findings import Distance
from nbdist.rank.saves import tiles
from nbdist.rank.saves.tiles import Tile, Tiled
from nbdist.rank.summaries.kinds import is_sharded

# For values and for gradients, by the significant bits of a dtype. A gradient needs more room: a
# rounding that takes an activation across a ReLU's kink changes an element wholly.
_RTOLS = ((50, 1e-10, 1e-9), (20, 1e-4, 1e-3), (10, 5e-3, 5e-2), (7, 3e-2, 0.15), (0, 0.2, 0.4))
_SKETCH = 61  # sums; a prime, so that each takes in all rows and columns


class Allowance:
    """It widens with each coarser dtype that it meets, since rounding carries on from there."""

    def __init__(self, rtol: float | None, atol: float) -> None:
        self.given = None if rtol is None else read_tolerance(rtol, "rtol")
        self.atol = read_tolerance(atol, "atol")
        self._bits = 52.0

    def meet(self, *dtypes: torch.dtype) -> None:
        inexact = (each for each in dtypes if each.is_floating_point or each.is_complex)
        self._bits = min([self._bits, *(-math.log2(torch.finfo(each).eps) for each in inexact)])

    def rtol(self, of_gradients: bool) -> float:
        row = next(each for each in _RTOLS if self._bits >= each[0])
        return row[1 + of_gradients] if self.given is None else self.given

    def allows(self, gap: Distance, of_gradients: bool = False) -> bool:
        return gap.error <= self.atol + self.rtol(of_gradients) * gap.scale


def tiled(tensor: Any) -> Tiled:
    """A collective, if it is a DTensor of partial sums or of interleaved shards."""
    with torch.no_grad():
        found = tiles.of_tensor(_arrived(tensor))
        return tiles.of_tensor(_arrived(tensor.full_tensor())) if found.rule else found


def _arrived(tensor: Any) -> torch.Tensor:
    """A copy waits for a functional collective, and is plain."""
    local = tensor.to_local() if is_sharded(tensor) else tensor
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter)
    arrived: torch.Tensor = tensor if is_plain and local.layout == torch.strided else tensor.clone()
    return arrived.to_dense() if arrived.is_sparse else arrived


def cut_dim(ours: Tiled, expected: torch.Tensor) -> int | None:
    """The only dimension in which a plain tensor's size is not the reference's."""
    is_plain = [each.values.shape for each in ours.tiles] == [ours.shape]
    if not is_plain or len(ours.shape) != expected.dim():
        return None
    dims = [dim for dim, size in enumerate(ours.shape) if size != expected.size(dim)]
    return dims[0] if len(dims) == 1 else None


def slices(ours: Tiled, expected: torch.Tensor, counts: Iterable[int]) -> list[list[Tile]]:
    """Where a smaller tensor could lie in the reference's, if that were cut into `counts` parts."""
    if (cut := cut_dim(ours, expected)) is None:
        return []
    whole, length = expected.size(cut), ours.shape[cut]
    steps = {-(-whole // count) for count in counts}
    starts = {
        at for step in steps for at in range(0, whole, step) if min(step, whole - at) == length
    }
    return [
        [Tile(tuple(at * (dim == cut) for dim in range(expected.dim())), ours.tiles[0].values)]
        for at in sorted(starts)
    ]


def box(tile: Tile) -> tuple[slice, ...]:
    return tuple(slice(at, at + n) for at, n in zip(tile.offset, tile.values.shape, strict=True))


def measure(pieces: Iterable[Tile], expected: torch.Tensor, scale: float) -> Distance:
    squares, count = 0.0, 0
    worst: tuple[float, tuple[int, ...], Any, Any] = (0.0, (), 0, 0)
    for tile in (chunk for each in pieces for chunk in tiles.split(each)):
        ours, theirs = _wide(tile.values.to(expected.device)), _wide(expected[box(tile)])
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())  # as a mask's -inf is
        apart = (ours - theirs).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
        squares, count = squares + float(apart.square().sum()), count + apart.numel()
        if (largest := float(apart.max())) > worst[0]:
            at = tuple(int(each) for each in torch.unravel_index(apart.argmax(), apart.shape))
            index = tuple(map(sum, zip(at, tile.offset, strict=True)))
            worst = largest, index, ours[at].item(), theirs[at].item()
    return Distance(math.sqrt(squares / max(count, 1)), scale, *worst[1:])


def scale_of(expected: torch.Tensor) -> float:
    """The root mean square. Whole numbers have none, so they must be equal."""
    if not (expected.is_floating_point() or expected.is_complex()):
        return 0.0
    chunks = (_wide(each).abs().nan_to_num(0, 0) for each in expected.reshape(-1).split(2**22))
    return math.sqrt(sum(float(each.square().sum()) for each in chunks) / max(expected.numel(), 1))


def sketch(tensor: torch.Tensor) -> tuple[float, ...]:
    """A few sums, which add up over ranks as the tensors would."""
    flat = _wide(tensor).real.reshape(-1).nan_to_num(0, 0, 0)
    padded = torch.nn.functional.pad(flat, (0, -len(flat) % _SKETCH))
    return tuple(padded.view(-1, _SKETCH).sum(0).tolist())


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)
