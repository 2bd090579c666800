"""Tells apart values that print alike, so that their output is not folded."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nbdist.identity import context
from nbdist.output.fingerprint import TOO_LARGE, Fingerprint
from nbdist.rank.summaries import checksums, entries, summary
from nbdist.rank.summaries.kinds import is_a

_MOST_ENTRIES = 10_000
_GPU_BYTES, _CPU_BYTES, _FILE_BYTES = 2**36, 2**31, 2**28  # each about a second's reading
_FLAT = {int, float, str, bool, type(None)}
_LONGEST_FLAT = 10**6


def of_shown(value: Any, models: Callable[[], Iterable[Any]] = tuple) -> Fingerprint | None:
    """None on a lone rank, and if it cannot be read, which must not fail a cell."""
    try:
        return _fingerprint(value, models) if context().world_size > 1 else None
    except entries.TooManyEntries:
        return TOO_LARGE
    except Exception:
        return None


def _fingerprint(value: Any, models: Callable[[], Iterable[Any]]) -> Fingerprint:
    has_nan = False
    if (
        type(value) in (list, tuple)
        and len(value) <= _LONGEST_FLAT
        and {*map(type, value)} <= _FLAT
    ):
        has_nan = any(each != each for each in value)
        value = repr(value)  # far quicker than an entry for each
    # Only its model tells that an optimizer holds FSDP1's shards.
    owners = models() if issubclass(type(value), torch.optim.Optimizer) else ()
    every = entries.walk(value, "", owners, _MOST_ENTRIES, cautious=True)
    found = list(filter(_should_agree, every))
    if sum(_cost(each.value) for each in found) > 1:
        return TOO_LARGE
    summaries = summary.summarise(each.value for each in found)
    parts, shown = defaultdict(list), []
    for entry, each in zip(found, summaries, strict=True):
        part = repr((entry.key or entry.path, each.shape, each.dtype, each.checksum))
        parts[entry.share.members].append(part)
        if each.placements and entry.role == "value":
            shown.append(part)
    shared = [(hash(ranks), checksums.of_text(repr(sorted(own)))) for ranks, own in parts.items()]
    has_nan |= any(each.nans for each in summaries)
    return Fingerprint(tuple(shared), checksums.of_text(repr(shown)), has_nan)


def _cost(value: Any) -> float:
    """Of reading it, as a part of what a cell may be slowed by."""
    if is_a(value, "numpy", "ndarray"):
        return int(value.nbytes) / (_FILE_BYTES if is_a(value, "numpy", "memmap") else _CPU_BYTES)
    if not issubclass(type(value), torch.Tensor) or (array := summary.describe(value)[1]) is None:
        return 0
    return array.nbytes / (_CPU_BYTES if array.is_cpu else _GPU_BYTES)


def _should_agree(entry: entries.ValueEntry) -> bool:
    """A model's gradients and running statistics may well be each rank's own. So may a pipeline's
    stage, which only a search of all objects would tell from a replica."""
    may_be_staged = not entry.share.members and "torch.distributed.pipelining" in sys.modules
    return entry.role in ("value", "container") or (
        entry.role in ("parameter", "state") and not may_be_staged
    )
