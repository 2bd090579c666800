"""A measure against message size, with both axes logarithmic."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nbdist.text import units
from nbdist.timings.charts.canvas import COLUMN, LETTER, Canvas

HEIGHT = 196

Spell = Callable[[float, bool], str]


@dataclass(frozen=True)
class Curve:
    colour: str
    points: Sequence[tuple[int, float]]  # size and value
    band: Sequence[tuple[float, float]] = ()  # the least and the most at each point
    dashed: bool = False


class LogScale:
    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        self._low, self._span = math.log(low), math.log(high / low)
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (math.log(value) - self._low) / self._span if self._span else 0.5
        return self._start + share * (self._end - self._start)


def ticks(low: float, high: float, most: int) -> list[float]:
    """Round values from below `low` to above `high`."""
    steps = (1, 2, 5) if high / low < 8 and most > 4 else (1,)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    rounds = [step * 10.0**power for power in powers for step in steps]
    first = max(i for i, value in enumerate(rounds) if value < low)
    last = min(i for i, value in enumerate(rounds) if value > high)
    stride = math.ceil((last - first) / (most - 1))
    if stride == 1:
        return rounds[first : last + 1]
    bottom = 10.0 ** math.floor(math.log10(low))
    return [bottom * 10.0 ** (stride * i) for i in range(math.ceil((last - first) / stride) + 1)]


def draw(
    canvas: Canvas,
    x: float,
    y: float,
    title: str,
    curves: Sequence[Curve],
    spell: Spell,
) -> None:
    sizes = sorted({size for curve in curves for size, _ in curve.points})
    values = [value for curve in curves for _, value in curve.points]
    values += [value for curve in curves for ends in curve.band for value in ends]
    marks = ticks(min(values), max(values), 7)
    indent = max(9, 1 + max(len(spell(mark, False)) for mark in marks)) * LETTER
    left, right, top, bottom = x + indent, x + COLUMN, y + 24, y + HEIGHT - 20
    across = LogScale(sizes[0], sizes[-1], left + 14, right - 22)
    up = LogScale(marks[0], marks[-1], bottom, top)

    canvas.text(x, y + 11, title, "ink bold")
    for mark in marks:
        canvas.line([(left, up(mark)), (right, up(mark))], "rule")
        canvas.text(left - 5, up(mark) + 4, spell(mark, False), "quiet", "end")
    free = math.inf  # labels are placed from the right, where there is room
    for size in reversed(sizes):
        label = units.size(size).replace(" ", "")
        half = len(label) * LETTER / 2
        canvas.line([(across(size), bottom), (across(size), bottom + 4)], "edge")
        if across(size) + half < free:
            canvas.text(across(size), bottom + 16, label, "quiet", "middle")
            free = across(size) - half - 4
    for curve in curves:
        if curve.band:
            columns = [across(size) for size, _ in curve.points]
            lows, highs = (
                [(c, up(b[i])) for c, b in zip(columns, curve.band, strict=True)] for i in (0, 1)
            )
            canvas.area([*lows, *reversed(highs)], curve.colour)
    for curve in curves:
        points = [(across(size), up(value)) for size, value in curve.points]
        dashes = "4 3" if curve.dashed else "none"
        canvas.line(points, curve.colour, stroke_width=1.8, stroke_dasharray=dashes)
        for point in points:
            paint = "ground" if curve.dashed else curve.colour
            canvas.dot(*point, 2.6, paint, stroke=curve.colour)
