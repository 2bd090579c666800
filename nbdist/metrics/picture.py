"""Draws a small chart for each name: each rank faint, the mean strong, and a mark for each NaN."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from nbdist.protocol.metrics import Chart, Plot, Point, spell_value
from nbdist.text.ranges import name_ranks
from nbdist.text.svg import ALARM, COLOURS, COLUMNS, GREY, LETTER, MARGIN, WIDTH, Canvas
from nbdist.text.svg import COLUMN as COLUMN_WIDTH

_HEIGHT, _GAP = 176, 10
_COLOUR, _FAINT = COLOURS[0], 0.45
_HUGE = 1e300  # the axes' arithmetic must not overflow
_MOST_DOTS = 24


def draw(chart: Chart, description: str) -> str:
    canvas, plots = Canvas(), chart.plots[: chart.drawn]
    width = COLUMN_WIDTH if len(plots) > 1 else WIDTH - 2 * MARGIN
    for place, plot in enumerate(plots):
        row, column = divmod(place, 2)
        _draw_plot(canvas, COLUMNS[column], MARGIN + row * (_HEIGHT + _GAP), width, plot)
    ranks = {rank for plot in plots for rank in plot.ranks}
    who = name_ranks(ranks) if len(name_ranks(ranks)) < 24 else f"{len(ranks)} ranks"
    faint, has_band = f"{_COLOUR}{round(255 * _FAINT):02x}", any(plot.band for plot in plots)
    keys = {
        (_COLOUR, f"mean of {who}" if len(ranks) > 1 else who): True,
        (faint, "least to greatest" if has_band else "each rank"): len(ranks) > 1,
        (GREY, "earlier runs"): any(plot.earlier for plot in plots),
        (ALARM, "NaN or infinity"): any(_faults(plot) for plot in plots),
    }
    y = MARGIN + math.ceil(len(plots) / 2) * (_HEIGHT + _GAP) - 6
    canvas.text(WIDTH - MARGIN, y + 12, "by step", "quiet", "end")
    return canvas.svg(canvas.legend(y, [key for key in keys if keys[key]]) - 4, description)


def _draw_plot(canvas: Canvas, x: float, y: float, width: float, plot: Plot) -> None:
    before = [point for run in plot.earlier for point in run]
    low, high = (
        (_tamed(plot.low.value), _tamed(plot.high.value)) if plot.low and plot.high else (0, 1)
    )
    # An earlier run that blew up must not flatten this one.
    near = [value for _, value in before if 2 * low - high <= value <= 2 * high - low]
    marks = _value_marks(min([low, *near]), max([high, *near]))
    labels = _labels(marks)
    steps = [*plot.steps, *(step for step, _ in before)]
    left, right = x + max(6, 1 + max(map(len, labels))) * LETTER, x + width
    top, bottom = y + 26, y + _HEIGHT - 20
    across = _scale(min(steps), max(steps), left + 5, right - 5)
    up = _scale(marks[0], marks[-1], bottom, top)

    def placed(points: Iterable[Point]) -> list[Point]:
        return [(across(step), up(_tamed(value))) for step, value in points]

    _draw_title(canvas, x, y, width, plot)
    for mark, label in zip(marks, labels, strict=True):
        canvas.line([(left, up(mark)), (right, up(mark))], "rule")
        canvas.text(left - 5, up(mark) + 4, label, "quiet", "end")
    for step in _step_marks(min(steps), max(steps), right - left):
        label = f"{step:,}"
        middle = min(across(step), right - len(label) * LETTER / 2)
        canvas.line([(across(step), bottom), (across(step), bottom + 4)], "edge")
        canvas.text(middle, bottom + 16, label, "quiet", "middle")
    for run in plot.earlier:
        within = [(s, v if marks[0] <= v <= marks[-1] else math.nan) for s, v in run]
        canvas.trace(map(placed, _unbroken(within)), GREY, stroke_width=1.3, opacity=0.8)
    if plot.band:
        lows, highs = (placed((each[0], each[i]) for each in plot.band) for i in (1, 2))
        canvas.trace([[*lows, *reversed(highs), lows[0]]], _COLOUR, fill=_COLOUR, opacity=_FAINT)
    with canvas.group(_FAINT):
        for rank, line in plot.lines.items():
            with canvas.group(title=name_ranks([rank])):
                canvas.trace(map(placed, _unbroken(line)), _COLOUR)
    for part in map(placed, _unbroken(plot.mean)):
        canvas.line(part, _COLOUR, stroke_width=2.2, stroke_linejoin="round")
        if len(part) == 1 or len(plot.mean) <= _MOST_DOTS:
            for point in part:
                canvas.dot(*point, 2.4, _COLOUR)
    if faults := sorted({round(across(step)) for step in _faults(plot)}):
        canvas.line([(faults[0], top - 4), (faults[0], bottom)], ALARM, stroke_dasharray="3 3")
        canvas.trace([[(each, top - 5)] for each in faults], ALARM, stroke_width=7)


def _draw_title(canvas: Canvas, x: float, y: float, width: float, plot: Plot) -> None:
    last, name = plot.last_mean, plot.name
    figure = plot.spell_last() if len(plot.spell_last()) < 30 else spell_value(last)
    room = int(width / LETTER) - len(figure) - 2
    if len(name) > room:  # names of layers differ at either end
        name = f"{name[: room // 2]}…{name[-(room // 2) + 1 :]}"
    canvas.text(x, y + 11, name, "ink bold")
    canvas.text(x + width, y + 11, figure, "ink" if math.isfinite(last) else ALARM, "end")


def _faults(plot: Plot) -> list[float]:
    return [step for step, value in plot.mean if not math.isfinite(value)]


def _unbroken(points: Sequence[Point]) -> Iterator[list[Point]]:
    """No line passes over a value that is not finite."""
    parts = itertools.groupby(points, lambda point: math.isfinite(point[1]))
    return (list(part) for is_finite, part in parts if is_finite)


def _tamed(value: float) -> float:
    return min(max(value, -_HUGE), _HUGE)


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: (
        start + (end - start) * ((value - low) / (high - low) if high > low else 0.5)
    )


def _stride(span: float, most: float) -> float:
    """The least round number that covers the span in `most` strides."""
    power = 10.0 ** math.floor(math.log10(span / most))
    return next(power * each for each in (1, 2, 5, 10, 20) if power * each * most >= span)


def _value_marks(low: float, high: float) -> list[float]:
    if high - low <= max(abs(high) * 1e-9, 1 / _HUGE):  # a constant lies in the middle
        room = abs(high) / 2 if abs(high) > 1 / _HUGE else 1.0
        low, high = low - room, high + room
    stride = _stride(high - low, 5)
    first, last = math.floor(low / stride + 1e-6), math.ceil(high / stride - 1e-6)
    return [each * stride for each in range(first, last + 1)]


def _labels(marks: list[float]) -> list[str]:
    """With the digits that it takes to tell them apart."""
    digits = math.log10(max(map(abs, marks)) / (marks[1] - marks[0]))
    return [f"{mark:.{max(6, math.ceil(digits) + 1)}g}" for mark in marks]


def _step_marks(first: float, last: float, width: float) -> range:
    room = width / ((len(f"{max(-first, last):,.0f}") + 6) * LETTER)
    stride = max(1, round(_stride(max(1, last - first), max(2, room))))
    return range(math.ceil(first / stride) * stride, int(last) + 1, stride)
