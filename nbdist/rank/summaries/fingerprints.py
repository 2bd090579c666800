"""Tells apart values that print alike, so that their output is not folded."""

from __future__ import annotations

import sys
from collections import defaultdict
from typing import Any

from nbdist.identity import context
from nbdist.output.fingerprint import TOO_LARGE, Fingerprint
from nbdist.rank.summaries import checksums, entries, summary

_MOST_ENTRIES, _MOST_BYTES = 10_000, 2**36
_FLAT = {int, float, str, bool, type(None)}
_LONGEST_FLAT = 10**6


def of_shown(value: Any) -> Fingerprint | None:
    """None on a lone rank, and if it cannot be read, which must not fail a cell."""
    try:
        return _fingerprint(value) if context().world_size > 1 else None
    except entries.TooManyEntries:
        return TOO_LARGE
    except Exception:
        return None


def _fingerprint(value: Any) -> Fingerprint:
    if (
        type(value) in (list, tuple)
        and len(value) <= _LONGEST_FLAT
        and {*map(type, value)} <= _FLAT
    ):
        value = repr(value)  # far quicker than an entry for each
    every = entries.walk(value, "", most=_MOST_ENTRIES, cautious=True)
    found = list(filter(_should_agree, every))
    if sum(summary.describe(each.value)[0].nbytes for each in found) > _MOST_BYTES:
        return TOO_LARGE
    summaries = summary.summarise(each.value for each in found)
    parts, shown = defaultdict(list), []
    for entry, each in zip(found, summaries, strict=True):
        part = repr((entry.key or entry.path, each.shape, each.dtype, each.checksum))
        parts[entry.share.members].append(part)
        if each.placements and entry.role == "value":
            shown.append(part)
    shared = [(hash(ranks), checksums.of_text(repr(sorted(own)))) for ranks, own in parts.items()]
    return Fingerprint(
        tuple(shared), checksums.of_text(repr(shown)), any(e.nans for e in summaries)
    )


def _should_agree(entry: entries.ValueEntry) -> bool:
    """A model's gradients and running statistics may well be each rank's own. So may a pipeline's
    stage, which only a search of all objects would tell from a replica."""
    may_be_staged = not entry.share.members and "torch.distributed.pipelining" in sys.modules
    return entry.role in ("value", "container") or (
        entry.role in ("parameter", "state") and not may_be_staged
    )
