"""What is measured. Times are in seconds, and rates in 10⁹ bytes a second."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_SAMPLES_KEPT = 48


@dataclass(frozen=True)
class PairRow:
    backend: str
    src: int
    dst: int
    bytes: int
    link: str
    shared_core: bool
    fresh: bool  # whether this size's first call was also the first on its group
    connect_s: float  # making the group, before any call
    warmup_s: float  # the first call at this size
    median_s: float  # one way: half of a ping-pong
    p99_s: float
    min_s: float
    iqr_s: float
    rounds: int
    samples_s: tuple[float, ...]
    gb_per_s: float
    peak_gb_per_s: float  # one way, in the best window
    both_ways_gb_per_s: float
    window: int
    copy_s: float | None = None  # the part of median_s spent copying between GPU and CPU
    remeasured: bool = False  # it seemed slow, and one measure is the best of its retrials

    @property
    def key(self) -> tuple[str, int, int, int]:
        return self.backend, self.src, self.dst, self.bytes

    @property
    def label(self) -> str:
        return f"{self.link}, shared core" if self.shared_core else self.link


@dataclass(frozen=True)
class SlowLink:
    """A link that stayed slow when it was timed again, in turn with a typical one."""

    backend: str
    src: int
    dst: int
    link: str
    bytes: int
    measure: str  # a field of PairRow
    value: float
    typical: float

    @property
    def factor(self) -> float:
        return max(self.value / self.typical, self.typical / self.value)


@dataclass(frozen=True)
class CollectiveRow:
    backend: str
    op: str
    ranks: int
    bytes: int  # the larger of the input and the output, as in nccl-tests
    unsupported: str = ""  # the backend's own words, in place of figures
    fresh: bool = False
    warmup_s: float | None = None
    median_s: float | None = None
    p99_s: float | None = None
    rounds: int = 0
    algbw_gb_per_s: float | None = None
    busbw_gb_per_s: float | None = None

    @property
    def key(self) -> tuple[str, str, int, int]:
        return self.backend, self.op, self.ranks, self.bytes


def bus_factor(op: str, ranks: int) -> float:
    """From algbw to busbw, as in nccl-tests' doc/PERFORMANCE.md."""
    return {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1.0}.get(op, (ranks - 1) / ranks)


def middle(rows: Sequence[PairRow], measure: str) -> float:
    return float(statistics.median(getattr(row, measure) for row in rows))


def percentile(values: Sequence[float], share: float) -> float:
    """By nearest rank, so it is always a value that was seen."""
    return sorted(values)[max(0, math.ceil(share * len(values)) - 1)]


def latency_fields(samples: Sequence[float]) -> dict[str, Any]:
    """The fields of a PairRow that sum up its one-way times."""
    step = math.ceil(len(samples) / _SAMPLES_KEPT)
    return {
        "median_s": statistics.median(samples),
        "p99_s": percentile(samples, 0.99),
        "min_s": min(samples),
        "iqr_s": percentile(samples, 0.75) - percentile(samples, 0.25),
        "rounds": len(samples),
        "samples_s": tuple(float(f"{sample:.4g}") for sample in samples[::step]),
    }
