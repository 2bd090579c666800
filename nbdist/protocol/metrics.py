"""The limits of `nbdist.log`, its points on their way, and the head's chart of them."""

import base64
import itertools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nbdist.text.ranges import name_ranks

MOST_NAMES, LONGEST_NAME = 256, 120
LARGEST_STEP = 10**15 - 1  # a float holds it exactly
PARTIAL = " (partial)"  # ends the name of a DTensor's part that has not been reduced

Point = tuple[float, float]  # step and value


def pack_points(points: Iterable[Point]) -> str:
    return base64.b64encode(array("d", itertools.chain.from_iterable(points))).decode()


def unpack_points(packed: str) -> tuple["array[float]", "array[float]"]:
    """Steps, and values."""
    numbers = array("d", base64.b64decode(packed))
    return numbers[::2], numbers[1::2]


def spell_value(value: float) -> str:
    if value != value:
        return "NaN"
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e9 else f"{value:.5g}"


@dataclass(frozen=True, order=True)
class Extreme:
    value: float
    step: float
    rank: int


@dataclass(frozen=True)
class Plot:
    """One name, reduced to what a small chart has room for."""

    name: str
    steps: tuple[float, float]  # the first and the last of the latest run
    end: float  # the step at which the mean ends
    last: Mapping[int, float]  # by rank, at that step
    ranks: Sequence[int]
    low: Extreme | None  # of the finite values
    high: Extreme | None
    mean: Sequence[Point]  # not finite where any of its values is not
    lines: Mapping[int, Sequence[Point]] = field(default_factory=dict)  # by rank
    band: Sequence[tuple[float, float, float]] = ()  # step, least and most, for very many ranks
    earlier: Sequence[Sequence[Point]] = ()  # the means of earlier runs

    @property
    def last_mean(self) -> float:
        return sum(value / len(self.last) for value in self.last.values())

    def spell_last(self) -> str:
        """It names the ranks, if some have no value at that step."""
        of_some = f" ({name_ranks(self.last)})" * (len(self.last) < len(self.ranks))
        return spell_value(self.last_mean) + of_some


@dataclass(frozen=True)
class Chart:
    plots: Sequence[Plot]
    findings: Sequence[str]  # of values that are not finite
    notes: Sequence[str]
    drawn: int  # how many of the plots, from the first, get a picture
