"""One name's points while its steps go forward, and how they are thinned."""

from __future__ import annotations

import math
import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nbdist.protocol.metrics import Extreme, Point, spell_value

MOST_COLUMNS = 360  # about a chart's pixels
_LAG_S = 3.0  # a rank that is silent for longer is not waited for


def stretches(steps: Sequence[float], width: int) -> Iterator[tuple[int, int, int]]:
    """For each stretch of `width` ascending steps: its number, and its slice's start and end."""
    start = 0
    while start < len(steps):
        number = int(steps[start] // width)
        end = bisect_left(steps, (number + 1) * width, start)
        yield number, start, end
        start = end


def width_for(span: float, most: int) -> int:
    """The least power of two that cuts a span of steps into about `most` stretches or fewer."""
    return 1 << int(span // max(1, most)).bit_length()


def _finite(values: Sequence[float]) -> Sequence[float]:
    return values if math.isfinite(sum(values)) else [v for v in values if math.isfinite(v)]


@dataclass
class Series:
    """One rank's points."""

    steps: array[float] = field(default_factory=lambda: array("d"))
    values: array[float] = field(default_factory=lambda: array("d"))
    grew_at: float = 0.0

    def at(self, step: float) -> float | None:
        """The last value at that step."""
        place = bisect_right(self.steps, step) - 1
        return self.values[place] if place >= 0 and self.steps[place] == step else None

    def outline(self, width: int) -> list[int]:
        """The places of the ends, and of each stretch's extremes and first value not finite."""
        places = {0, len(self.steps) - 1}
        for _, start, end in stretches(self.steps, width):
            own = self.values[start:end].tolist()
            if finite := _finite(own):
                places.update((start + own.index(min(finite)), start + own.index(max(finite))))
            if len(finite) < len(own):
                places.add(next(i for i, v in enumerate(own, start) if not math.isfinite(v)))
        return sorted(places)

    def thin(self, width: int) -> None:
        places = self.outline(width)
        self.steps = array("d", map(self.steps.__getitem__, places))
        self.values = array("d", map(self.values.__getitem__, places))


@dataclass(slots=True)
class Column:
    """All ranks' points in a stretch of steps. It is filled before any thinning."""

    count: int = 0
    steps: float = 0.0  # their sum
    total: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def absorb(self, other: Column) -> None:
        self.count += other.count
        self.steps += other.steps
        self.total += other.total
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    @property
    def mean(self) -> Point:
        # Within the extremes, where rounding would make a constant waver.
        mean = self.total / self.count
        mean = min(max(mean, self.low), self.high) if math.isfinite(mean) else mean
        return self.steps / self.count, mean


@dataclass
class Streak:
    """It ends when a step goes back, as when a loop is run again."""

    by_rank: dict[int, Series] = field(default_factory=dict)
    columns: dict[int, Column] = field(default_factory=dict)
    column_width: int = 1
    first: float = math.inf  # steps
    last: float = -math.inf
    low: Extreme | None = None
    high: Extreme | None = None
    # For NaN, inf and -inf: how many there are, and by rank the step of the first.
    fault_counts: dict[str, int] = field(default_factory=dict)
    faults: dict[str, dict[int, float]] = field(default_factory=dict)
    logged: int = 0
    kept: int = 0
    thinned_to: int = 0  # the width of the stretches, once it has been thinned

    def add(self, rank: int, steps: array[float], values: array[float]) -> None:
        """The steps ascend, from the rank's last."""
        series = self.by_rank.setdefault(rank, Series())
        series.steps += steps
        series.values += values
        series.grew_at = time.monotonic()
        self.logged += len(steps)
        self.kept += len(steps)
        self.first, self.last = min(self.first, steps[0]), max(self.last, steps[-1])
        if finite := _finite(values):
            low, high = min(finite), max(finite)
            if not self.low or low < self.low.value:
                self.low = Extreme(low, steps[values.index(low)], rank)
            if not self.high or high > self.high.value:
                self.high = Extreme(high, steps[values.index(high)], rank)
        if len(finite) < len(values):
            for step, value in zip(steps, values, strict=True):
                if not math.isfinite(value):
                    kind = spell_value(value)
                    self.fault_counts[kind] = self.fault_counts.get(kind, 0) + 1
                    self.faults.setdefault(kind, {}).setdefault(rank, step)
        self._fill_columns(steps, values)

    def _fill_columns(self, steps: array[float], values: array[float]) -> None:
        if (width := width_for(self.last - self.first, MOST_COLUMNS)) > self.column_width:
            self.columns, self.column_width = self.columns_of(width), width
        for number, start, end in stretches(steps, width):
            own = values[start:end]
            new = Column(len(own), sum(steps[start:end]), sum(own))
            if finite := _finite(own):
                new.low, new.high = min(finite), max(finite)
            self.columns.setdefault(number, Column()).absorb(new)

    def columns_of(self, width: int) -> dict[int, Column]:
        """The columns in their order, joined to a width that is no less than theirs."""
        joined: dict[int, Column] = {}
        for number, column in sorted(self.columns.items()):
            joined.setdefault(number * self.column_width // width, Column()).absorb(column)
        return joined

    def common_step(self) -> float:
        """The last step that has come from all ranks that are still logging."""
        since = time.monotonic() - _LAG_S
        lasts = (own.steps[-1] for own in self.by_rank.values() if own.grew_at > since)
        return min(lasts, default=self.last)

    def thin(self, most: int) -> None:
        """Keep the outlines of about `most` stretches for each rank."""
        self.thinned_to = max(self.thinned_to, width_for(self.last - self.first, most))
        for series in self.by_rank.values():
            series.thin(self.thinned_to)
        self.kept = sum(len(each.steps) for each in self.by_rank.values())
