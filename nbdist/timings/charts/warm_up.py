"""The first call beside the steady state."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nbdist.text import units
from nbdist.timings.charts.canvas import LETTER, WIDTH, Canvas
from nbdist.timings.charts.curves import LogScale, ticks

_ROW = 20


@dataclass(frozen=True)
class Entry:
    label: str
    colour: str
    first_s: float
    steady_s: float
    copy_s: float | None = None


def draw(canvas: Canvas, x: float, y: float, title: str, entries: Sequence[Entry]) -> float:
    """Gives the bottom."""
    values = [value for each in entries for value in (each.first_s, each.steady_s)]
    marks = ticks(min(values), max(values), 7)
    said = [_said(each) for each in entries]
    left = x + 28 + max(len(each.label) for each in entries) * LETTER
    right = WIDTH - x - 20 - max(map(len, said)) * LETTER
    across = LogScale(marks[0], marks[-1], left, right)
    top, bottom = y + 20, y + 20 + _ROW * len(entries)

    canvas.text(
        x, y + 11, f"{title}: the first call on a fresh group ○, and later calls ●", "ink bold"
    )
    for place, mark in enumerate(marks):
        canvas.line([(across(mark), top), (across(mark), bottom)], "rule")
        if place % 2 == 0 or (right - left) / len(marks) > 7 * LETTER:
            canvas.text(across(mark), bottom + 13, units.duration(mark, False), "quiet", "middle")
    for place, (each, words) in enumerate(zip(entries, said, strict=True)):
        middle = top + (place + 0.5) * _ROW
        first, steady = across(each.first_s), across(each.steady_s)
        canvas.text(x, middle + 4, each.label)
        canvas.line([(steady, middle), (first, middle)], each.colour, stroke_width=2)
        canvas.dot(first, middle, 4.5, "ground", stroke=each.colour, stroke_width=2)
        canvas.dot(steady, middle, 4.5, each.colour)
        canvas.text(right + 20, middle + 4, words)
    return bottom + 16


def _said(entry: Entry) -> str:
    copies = "" if entry.copy_s is None else f" (copies {units.duration(entry.copy_s)})"
    return f"{units.duration(entry.first_s)}, then {units.duration(entry.steady_s)}{copies}"
