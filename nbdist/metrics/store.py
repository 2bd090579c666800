"""All that the ranks have logged, within bounds. The head has it, and the kernel gets copies."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field

from nbdist.metrics.series import Streak
from nbdist.protocol.metrics import MOST_NAMES

MOST_POINTS = 500_000
MOST_RUNS = 100  # of one name
_MOST_STRETCHES = 2048  # of a thinned series


@dataclass
class Metric:
    """One name's runs. A rank whose step goes back passes on to the next run."""

    runs: dict[int, Streak] = field(default_factory=lambda: {0: Streak()})  # by number
    joined: int = 0  # the latest run when the cell began, which all ranks went on with
    reached: float = -math.inf  # and its last step then
    places: dict[int, tuple[int, float]] = field(default_factory=dict)  # by rank: its run and step
    dropped: int = 0  # points, of the oldest runs

    @property
    def latest(self) -> Streak:
        return self.runs[next(reversed(self.runs))]

    def begin_cell(self) -> None:
        self.joined, self.reached, self.places = max(self.runs), self.latest.last, {}

    def add(self, rank: int, steps: array[float], values: array[float]) -> int:
        """Ascending steps. Gives how many more points are kept."""
        number, last = self.places.get(rank) or (self.joined, self._last_before_cell(rank))
        number += steps[0] < last
        self.places[rank] = number, steps[-1]
        if number < next(iter(self.runs)):
            self.dropped += len(steps)
            return 0
        if number not in self.runs:
            self.runs[number] = Streak()
        self.runs[number].add(rank, steps, values)
        return len(steps) - (self.drop_oldest() if len(self.runs) > MOST_RUNS else 0)

    def _last_before_cell(self, rank: int) -> float:
        own = self.runs[self.joined].by_rank.get(rank) if self.joined in self.runs else None
        return own.steps[-1] if own else self.reached

    def drop_oldest(self) -> int:
        oldest = self.runs.pop(next(iter(self.runs)))
        self.dropped += oldest.logged
        return oldest.kept


@dataclass
class MetricStore:
    metrics: dict[str, Metric] = field(default_factory=dict)
    clears: int = 0
    kept: int = 0
    limit: int = MOST_POINTS  # more only if ranks times names leave no choice
    changes: int = 0
    refused: int = 0  # points, of names beyond the limit
    lost: dict[int, int] = field(default_factory=dict)  # by rank, points that a GPU held up

    def begin_cell(self) -> dict[str, int]:
        """Gives the step from which each name goes on."""
        for metric in self.metrics.values():
            metric.begin_cell()
        return {name: int(metric.reached) + 1 for name, metric in self.metrics.items()}

    def add(self, rank: int, name: str, steps: array[float], values: array[float]) -> None:
        self.changes += 1
        if name not in self.metrics:
            if len(self.metrics) >= MOST_NAMES:  # each rank may have names of its own
                self.refused += len(steps)
                return
            self.metrics[name] = Metric()
        for part in _ascending(steps):
            self.kept += self.metrics[name].add(rank, steps[part], values[part])
        if self.kept > self.limit:
            self._make_room()

    def clear(self) -> None:
        self.metrics, self.lost, self.kept, self.refused = {}, {}, 0, 0
        self.limit = MOST_POINTS
        self.clears += 1
        self.changes += 1

    def _make_room(self) -> None:
        """Thins the longest series first, so that one which is seldom logged stays exact."""
        runs = [run for metric in self.metrics.values() for run in metric.runs.values()]
        most = _MOST_STRETCHES
        while most and self.kept > MOST_POINTS // 2:
            for run in runs:
                if run.kept > len(run.by_rank) * (3 * most + 5):
                    run.thin(most)
            self.kept, most = sum(run.kept for run in runs), most // 2
        while self.kept > MOST_POINTS // 2:
            metric = max(self.metrics.values(), key=lambda each: len(each.runs))
            if len(metric.runs) == 1:
                break  # a few points for each rank and name
            self.kept -= metric.drop_oldest()
        self.limit = max(MOST_POINTS, 2 * self.kept)


def _ascending(steps: array[float]) -> Iterator[slice]:
    """Cuts wherever a step goes back."""
    start, listed = 0, steps.tolist()
    if listed != sorted(listed):
        for place in range(1, len(listed)):
            if listed[place] < listed[place - 1]:
                yield slice(start, place)
                start = place
    yield slice(start, None)
