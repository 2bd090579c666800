"""What `p2p` and `collectives` measure. The fields' names are keys of saved files.

Times are in seconds, and rates in 10⁹ bytes a second.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from nbdist.text import units
from nbdist.text.table import group_by
from nbdist.timings.links import RankLocation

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


@dataclass(frozen=True, repr=False, kw_only=True)
class Measurements:
    kind: ClassVar[str]

    rows: tuple[Any, ...]
    created: str
    seconds: float
    machine: tuple[RankLocation, ...]
    software: Mapping[str, str]

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(row.backend for row in self.rows))

    @property
    def sizes(self) -> list[int]:
        return sorted({row.bytes for row in self.rows})

    @property
    def where(self) -> str:
        hosts = list({location.node: location.host for location in self.machine}.values())
        return hosts[0] if len(hosts) == 1 else units.count(len(hosts), "node")


@dataclass(frozen=True, repr=False, kw_only=True)
class P2PMeasurements(Measurements):
    kind: ClassVar[str] = "p2p"

    rows: tuple[PairRow, ...]
    sampled: bool = False
    slow_links: tuple[SlowLink, ...] = ()
    unsettled: int = 0  # links that seemed slow, and that there was no time to try again

    @property
    def ranks(self) -> list[int]:
        """The ranks that took part."""
        return sorted({rank for row in self.rows for rank in (row.src, row.dst)})

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return sorted({(row.src, row.dst) for row in self.rows})

    def by_kind(self) -> dict[tuple[str, str], list[PairRow]]:
        """The rows by backend and kind of link. Pairs that share a core are a kind of their own."""
        backends = self.backends
        rows = sorted(self.rows, key=lambda r: (backends.index(r.backend), r.shared_core, r.link))
        return group_by(rows, lambda row: (row.backend, row.label))


@dataclass(frozen=True, repr=False, kw_only=True)
class CollectiveMeasurements(Measurements):
    kind: ClassVar[str] = "collectives"

    rows: tuple[CollectiveRow, ...]
    members: tuple[int, ...]
    crowded: tuple[int, ...] = ()  # the ranks that take turns on a core
    rounded: bool = False  # whether the sizes are not quite those asked for

    @property
    def locations(self) -> list[RankLocation]:
        """Those of the ranks that took part."""
        return [location for location in self.machine if location.rank in self.members]
