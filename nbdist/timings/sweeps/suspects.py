"""Which links look slow beside others of their kind, and whether a second look bears that out."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from nbdist.text.table import group_by
from nbdist.timings.links import LOOPBACK, SHARED_GPU
from nbdist.timings.sweeps.measurements import PairRow, percentile

RETRIALS = 5

# How many times worse a link must be. Small messages and shared cores are at the scheduler's mercy.
_BANDWIDTH_FACTOR = 1.8
_NOISY_FACTOR = 3.0
_SHARED_CORE_FACTOR = 5.0
_LINK_BOUND_BYTES = 2**20


@dataclass(frozen=True)
class SuspectLink:
    row: PairRow
    measure: str  # "gb_per_s" or "median_s"
    typical: PairRow  # a link of its kind to hold it against
    threshold: float

    @property
    def factor(self) -> float:
        return cost(self.row, self.measure) / cost(self.typical, self.measure)


def cost(row: PairRow, measure: str) -> float:
    """A figure that is larger for a slower link."""
    return row.median_s if measure == "median_s" else 1 / row.gb_per_s


def find(rows: Sequence[PairRow]) -> list[SuspectLink]:
    """By bandwidth at the largest size and latency at the smallest. The worst come first."""
    sizes = [row.bytes for row in rows]
    found = []
    for measure, size in (("gb_per_s", max(sizes)), ("median_s", min(sizes))):
        links = [r for r in rows if r.bytes == size and r.link not in (SHARED_GPU, LOOPBACK)]
        kinds = group_by(links, lambda row: (row.backend, row.link))
        suspects = [each for kind in kinds.values() for each in _among(kind, measure)]
        found += sorted(suspects, key=lambda suspect: -suspect.factor)
    return found


def _among(kind: Sequence[PairRow], measure: str) -> list[SuspectLink]:
    suspects = []
    for row in kind:
        others = [other for other in kind if other is not row]
        if not others:
            continue
        # Sharing a core changes the figures, so a link must also stand out among those like it.
        alike = [o for o in others if o.shared_core == row.shared_core and _pair(o) != _pair(row)]
        references = [_typical(group, measure) for group in (others, alike) if group]
        typical = max(references, key=lambda each: cost(each, measure))
        suspect = SuspectLink(row, measure, typical, _threshold(row, typical, measure))
        if suspect.factor >= suspect.threshold:
            suspects.append(suspect)
    return suspects


def _threshold(row: PairRow, typical: PairRow, measure: str) -> float:
    link_bound = measure == "gb_per_s" and row.bytes >= _LINK_BOUND_BYTES
    if row.shared_core:  # its small messages measure the scheduler alone
        return _SHARED_CORE_FACTOR if link_bound else math.inf
    return _BANDWIDTH_FACTOR if link_bound and not typical.shared_core else _NOISY_FACTOR


def _pair(row: PairRow) -> set[int]:
    return {row.src, row.dst}


def _typical(rows: Sequence[PairRow], measure: str) -> PairRow:
    # Not the median: one slow node of three spoils most of the links.
    wanted = percentile([cost(row, measure) for row in rows], 0.35)
    return next(row for row in rows if cost(row, measure) == wanted)


def still_slow(suspect: SuspectLink, own: Sequence[PairRow], typical: Sequence[PairRow]) -> bool:
    """From the retrials of both links so far.

    Noise only ever slows a link down, so one good round clears it. And if the whole machine has
    become slow, so has the typical link.
    """
    usual = cost(suspect.typical, suspect.measure)
    if typical:
        usual = max(usual, statistics.median(cost(row, suspect.measure) for row in typical))
    by_latency = suspect.measure == "median_s"
    best = min(row.min_s if by_latency else 1 / row.peak_gb_per_s for row in own)
    return best >= suspect.threshold * usual
