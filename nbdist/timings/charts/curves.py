"""Charts on logarithmic axes: a measure against message size, and the warm-up."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nbdist.text import units
from nbdist.text.svg import COLUMN, LETTER, MARGIN, WIDTH, Canvas

HEIGHT = 196
_ROW = 20  # of the warm-up

Spell = Callable[[float, bool], str]


@dataclass(frozen=True)
class Curve:
    colour: str
    points: Sequence[tuple[int, float]]  # size and value
    band: Sequence[tuple[float, float]] = ()  # the least and the most at each point
    dashed: bool = False


class _LogScale:
    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        self._low, self._span = math.log(low), math.log(high / low)
        self._start, self._end = start, end

    def __call__(self, value: float) -> float:
        share = (math.log(value) - self._low) / self._span if self._span else 0.5
        return self._start + share * (self._end - self._start)


def _ticks(low: float, high: float, most: int) -> list[float]:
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
    canvas: Canvas, x: float, y: float, title: str, curves: Sequence[Curve], spell: Spell
) -> None:
    sizes = sorted({size for curve in curves for size, _ in curve.points})
    values = [value for curve in curves for _, value in curve.points]
    values += [value for curve in curves for ends in curve.band for value in ends]
    marks = _ticks(min(values), max(values), 7)
    indent = max(9, 1 + max(len(spell(mark, False)) for mark in marks)) * LETTER
    left, right, top, bottom = x + indent, x + COLUMN, y + 24, y + HEIGHT - 20
    across = _LogScale(sizes[0], sizes[-1], left + 14, right - 22)
    up = _LogScale(marks[0], marks[-1], bottom, top)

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


@dataclass(frozen=True)
class WarmUp:
    label: str
    colour: str
    first_s: float
    steady_s: float
    copy_s: float | None = None


def draw_warm_up(canvas: Canvas, y: float, size: int, entries: Sequence[WarmUp]) -> float:
    """The first call beside the steady state. Gives the bottom."""
    values = [value for each in entries for value in (each.first_s, each.steady_s)]
    marks = _ticks(min(values), max(values), 7)
    said = [_said(each) for each in entries]
    left = MARGIN + 28 + max(len(each.label) for each in entries) * LETTER
    right = WIDTH - MARGIN - 20 - max(map(len, said)) * LETTER
    across = _LogScale(marks[0], marks[-1], left, right)
    top, bottom = y + 20, y + 20 + _ROW * len(entries)

    title = f"Warm-up at {units.size(size)}: the first call on a fresh group ○, and later calls ●"
    canvas.text(MARGIN, y + 11, title, "ink bold")
    for place, mark in enumerate(marks):
        canvas.line([(across(mark), top), (across(mark), bottom)], "rule")
        if place % 2 == 0 or (right - left) / len(marks) > 7 * LETTER:
            canvas.text(across(mark), bottom + 13, units.duration(mark, False), "quiet", "middle")
    for place, (each, words) in enumerate(zip(entries, said, strict=True)):
        middle = top + (place + 0.5) * _ROW
        first, steady = across(each.first_s), across(each.steady_s)
        canvas.text(MARGIN, middle + 4, each.label)
        canvas.line([(steady, middle), (first, middle)], each.colour, stroke_width=2)
        canvas.dot(first, middle, 4.5, "ground", stroke=each.colour, stroke_width=2)
        canvas.dot(steady, middle, 4.5, each.colour)
        canvas.text(right + 20, middle + 4, words)
    return bottom + 16


def _said(entry: WarmUp) -> str:
    copies = "" if entry.copy_s is None else f" (copies {units.duration(entry.copy_s)})"
    return f"{units.duration(entry.first_s)}, then {units.duration(entry.steady_s)}{copies}"
