"""Measures how far two ranks' arrays differ, so that only blocks which differ travel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from nbdist.rank.summaries import checksums, summary
from nbdist.values.outline import BLOCK, Block, Mismatch, Tolerance

_held: dict[str, Any] = {}


def hold(values: Mapping[str, Any]) -> None:
    """For the calls below, until the next `hold`."""
    _held.clear()
    _held.update(values)


def of_entries(keys: Sequence[str]) -> dict[str, list[int]]:
    """On both ranks: the checksum of each block, for those entries that are arrays."""
    found = {}
    for key in keys:
        if (array := summary.describe(_held.get(key))[1]) is not None:
            starts = range(0, array.numel(), BLOCK)
            found[key] = checksums.of_each(_block(array, start) for start in starts)
    return found


def read(blocks: Sequence[Block]) -> list[bytes]:
    """On the reference. The head, which passes them on, has no torch."""
    return [checksums.to_bytes(values) for _, _, values in _blocks(blocks)]


def measure(
    blocks: Sequence[Block], contents: Sequence[bytes], tolerance: Tolerance
) -> list[Mismatch]:
    """On the other rank, given what `read` gave."""
    found = []
    for (shape, start, own), content in zip(_blocks(blocks), contents, strict=True):
        reference = torch.frombuffer(bytearray(content), dtype=torch.uint8).view(own.dtype)
        found.append(_mismatch(own.cpu(), reference, tolerance, shape, start))
    return found


def _blocks(blocks: Sequence[Block]) -> Iterator[tuple[torch.Size, int, torch.Tensor]]:
    arrays = {key: summary.describe(_held[key])[1] for key in {key for key, _ in blocks}}
    for key, number in blocks:
        array = arrays[key]
        assert array is not None
        yield array.shape, number * BLOCK, _block(array, number * BLOCK)


def _block(array: torch.Tensor, start: int) -> torch.Tensor:
    return checksums.stretch(array, start, min(start + BLOCK, array.numel()))


def _mismatch(
    own: torch.Tensor, reference: torch.Tensor, tolerance: Tolerance, shape: torch.Size, start: int
) -> Mismatch:
    """A NaN equals a NaN, and 0.0 equals -0.0."""
    if own.is_floating_point() or own.is_complex():
        wide = torch.complex128 if own.is_complex() else torch.float64
        ours, theirs = own.to(wide), reference.to(wide)
        apart = (ours - theirs).abs()
        if math.isfinite(apart.sum()):  # far quicker than isclose
            beyond = apart > tolerance.atol + (tolerance.rtol and tolerance.rtol * theirs.abs())
        else:
            beyond = ~torch.isclose(ours, theirs, *tolerance, equal_nan=True)
    else:  # in halves, since a float cannot tell large neighbours apart, and an integer overflows
        (high, low), (their_high, their_low) = _halves(own), _halves(reference)
        apart = ((high - their_high) * 2**32 + (low - their_low)).abs()
        beyond = apart > tolerance.atol + tolerance.rtol * reference.double().abs()
    largest = float(apart.nan_to_num(0, 0, 0).max())
    if not (count := int(beyond.count_nonzero())):
        return Mismatch(0, largest)
    first = int(beyond.byte().argmax())
    index, rest = [], start + first
    for size in reversed(shape):
        rest, at = divmod(rest, size)
        index.append(at)
    return Mismatch(count, largest, (*index[::-1],), *_apart(own[first], reference[first]))


def _halves(integers: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    bits = integers.long()
    high = bits >> 32 & 2**32 - 1 if integers.dtype == torch.uint64 else bits >> 32
    return high.double(), (bits & 2**32 - 1).double()


def _apart(own: torch.Tensor, reference: torch.Tensor) -> tuple[str, str]:
    """With as many digits as it takes to tell them apart."""
    one, other = own.item(), reference.item()
    for digits in range(6, 18) if isinstance(one, float | complex) else ():
        if (texts := (f"{one:.{digits}g}", f"{other:.{digits}g}"))[0] != texts[1]:
            return texts[0].replace("nan", "NaN"), texts[1].replace("nan", "NaN")
    return str(one), str(other)
