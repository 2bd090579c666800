"""The charts of timings: curves against message size, the warm-up, and heatmaps of pairs."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from nbdist.text import units
from nbdist.text.svg import ALARM, COLUMN, DARK_INK, LETTER, MARGIN, WIDTH, Canvas, blend
from nbdist.timings.links import Pair

CURVES_HEIGHT = 196
_MOST_TICKS = 7
_ROW = 20  # of the warm-up

FRAME_KEY = "a frame holds one node's pairs"
_ANCHORS = ("#f6d65c", "#96d282", "#3eb0be", "#2c74b8", "#4a3ea8")
_LEAST_SPAN = 4.0  # or a few percent of noise would fill the whole range of colours
_SIDE, _LARGEST_CELL, _SMALLEST_MARK, _LABELLED_CELL = 368, 72, 3, 45

Spell = Callable[[float, bool], str]


@dataclass(frozen=True)
class Curve:
    colour: str
    points: Sequence[tuple[int, float]]  # size and value
    band: Sequence[tuple[float, float]] = ()  # the least and the most at each point
    dashed: bool = False


def _log_scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    def position(value: float) -> float:
        share = math.log(value / low) / math.log(high / low) if high != low else 0.5
        return start + share * (end - start)

    return position


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers from below the values to above them."""
    low, high = min(values), max(values)
    steps = (1, 2, 5) if high / low < 8 else (1,)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    rounds = [step * 10.0**power for power in powers for step in steps]
    first = max(i for i, value in enumerate(rounds) if value < low)
    last = min(i for i, value in enumerate(rounds) if value > high)
    stride = math.ceil((last - first) / (_MOST_TICKS - 1))
    if stride == 1:
        return rounds[first : last + 1]
    bottom = 10.0 ** math.floor(math.log10(low))
    return [bottom * 10.0 ** (stride * i) for i in range(math.ceil((last - first) / stride) + 1)]


def draw_curves(
    canvas: Canvas, x: float, y: float, title: str, curves: Sequence[Curve], spell: Spell
) -> None:
    sizes = sorted({size for curve in curves for size, _ in curve.points})
    values = [value for curve in curves for _, value in curve.points]
    values += [value for curve in curves for ends in curve.band for value in ends]
    marks = _ticks(values)
    indent = max(9, 1 + max(len(spell(mark, False)) for mark in marks)) * LETTER
    left, right, top, bottom = x + indent, x + COLUMN, y + 24, y + CURVES_HEIGHT - 20
    across = _log_scale(sizes[0], sizes[-1], left + 14, right - 22)
    up = _log_scale(marks[0], marks[-1], bottom, top)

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

    def __str__(self) -> str:
        copies = "" if self.copy_s is None else f" (copies {units.duration(self.copy_s)})"
        return f"{units.duration(self.first_s)}, then {units.duration(self.steady_s)}{copies}"


def draw_warm_up(canvas: Canvas, y: float, size: int, entries: Sequence[WarmUp]) -> float:
    """The first call beside the steady state. Gives the bottom."""
    marks = _ticks([value for each in entries for value in (each.first_s, each.steady_s)])
    left = MARGIN + 28 + max(len(each.label) for each in entries) * LETTER
    right = WIDTH - MARGIN - 20 - max(len(str(each)) for each in entries) * LETTER
    across = _log_scale(marks[0], marks[-1], left, right)
    top, bottom = y + 20, y + 20 + _ROW * len(entries)

    title = f"Warm-up at {units.size(size)}: the first call on a fresh group ○, and later calls ●"
    canvas.text(MARGIN, y + 11, title, "ink bold")
    for place, mark in enumerate(marks):
        canvas.line([(across(mark), top), (across(mark), bottom)], "rule")
        if place % 2 == 0 or (right - left) / len(marks) > 7 * LETTER:
            canvas.text(across(mark), bottom + 13, units.duration(mark, False), "quiet", "middle")
    for place, each in enumerate(entries):
        middle = top + (place + 0.5) * _ROW
        first, steady = across(each.first_s), across(each.steady_s)
        canvas.text(MARGIN, middle + 4, each.label)
        canvas.line([(steady, middle), (first, middle)], each.colour, stroke_width=2)
        canvas.dot(first, middle, 4.5, "ground", stroke=each.colour, stroke_width=2)
        canvas.dot(steady, middle, 4.5, each.colour)
        canvas.text(right + 20, middle + 4, str(each))
    return bottom + 16


def _colour(share: float) -> str:
    place = share * (len(_ANCHORS) - 1)
    index = min(int(place), len(_ANCHORS) - 2)
    return blend(_ANCHORS[index], _ANCHORS[index + 1], place - index)


# Each step's colour, and the ink that shows on it.
RAMP = [(_colour(step / 31), DARK_INK if step < 21 else "#fff") for step in range(32)]


@dataclass(frozen=True)
class Layer:
    title: str
    values: Mapping[Pair, float]
    spell: Callable[[float], str]
    alarms: Collection[Pair] = ()
    falling: bool = False  # for a rate, so that dark is slow in every map
    beside: Collection[float] = ()  # other maps' values, whose colours must mean the same

    @property
    def ends(self) -> tuple[float, float]:
        """The values of the lightest colour and the darkest."""
        values = [*self.values.values(), *self.beside]
        low, high = min(values), max(values)
        widening = math.sqrt(max(1.0, _LEAST_SPAN * low / high))
        low, high = low / widening, high * widening
        return (high, low) if self.falling else (low, high)


def draw_heatmap(
    canvas: Canvas,
    x: float,
    y: float,
    layer: Layer,
    nodes: Mapping[int, object],
    starred: Collection[Pair] = (),
    name: str = "",
) -> float:
    """`nodes` has the node of each rank to show. Gives the bottom.

    With a `name`, shapes are marked so that a script can show another layer in them.
    """
    places = {rank: place for place, rank in enumerate(sorted(nodes))}
    cell = min(_LARGEST_CELL, _SIDE / len(places))
    left, top, side = x + 36, y + 48, cell * len(places)
    canvas.text(x, y + 11, layer.title, "ink bold", data_title=name)
    canvas.box(left, top, side, side, "card")

    low, high = layer.ends
    gap = 1.0 if cell > 12 else 0.0
    mark = max(cell - gap, _SMALLEST_MARK)
    dense: dict[str, list[str]] = defaultdict(list)  # small marks, as one path for each colour
    # Alarms come last, so that no neighbour covers their outline.
    for pair, value in sorted(layer.values.items(), key=lambda each: each[0] in layer.alarms):
        corner = left + places[pair[1]] * cell + gap / 2, top + places[pair[0]] * cell + gap / 2
        colour, ink = RAMP[round(math.log(value / low) / math.log(high / low) * (len(RAMP) - 1))]
        if not (name or gap):
            dense[colour].append(f"M{corner[0]:.1f} {corner[1] + mark / 2:.1f}h{mark:.1f}")
            continue
        tag = f"{name} {pair[0]} {pair[1]}"
        alarm = {"stroke": ALARM, "stroke_width": 2.5} if pair in layer.alarms else {}
        canvas.box(*corner, mark, mark, colour, data_cell=tag, **alarm)
        if cell >= _LABELLED_CELL:
            for line, word in enumerate(layer.spell(value).split()):
                at = corner[0] + mark / 2, corner[1] + mark / 2 - 1 + 12 * line
                canvas.text(*at, word, ink, "middle", data_word=f"{tag} {line}")
        if pair in starred and cell >= 11:
            canvas.text(corner[0] + mark - 2, corner[1] + 10, "*", ink, "end", data_word=f"{tag} *")
    for colour, path in dense.items():
        canvas.add("path", d="".join(path), stroke=colour, stroke_width=mark)
    _axes(canvas, left, top, cell, nodes)

    bar = top + side + 8
    length = max(side, 200)
    for step, (colour, _) in enumerate(RAMP):
        width = length / len(RAMP)
        canvas.box(left + step * width, bar, width + 0.5, 8, colour)
    canvas.text(left, bar + 21, layer.spell(low), "quiet", data_low=name)
    canvas.text(left + length, bar + 21, layer.spell(high), "quiet", "end", data_high=name)
    return bar + 24


def _axes(
    canvas: Canvas, left: float, top: float, cell: float, nodes: Mapping[int, object]
) -> None:
    ranks = sorted(nodes)
    side = cell * len(ranks)
    canvas.text(left + side / 2, top - 19, "to rank", "quiet", "middle")
    turned = f"translate({left - 27:g} {top + side / 2:g}) rotate(-90)"
    canvas.text(0, 0, "from rank", "quiet", "middle", transform=turned)
    room = (len(str(ranks[-1])) + 1) * LETTER
    stride = 2 ** max(0, math.ceil(math.log2(room / cell)))
    for place in range(0, len(ranks), stride):
        middle = (place + 0.5) * cell
        canvas.text(left + middle, top - 5, str(ranks[place]), "ink", "middle")
        canvas.text(left - 4, top + middle + 4, str(ranks[place]), "ink", "end")
    if len(set(nodes.values())) == 1:
        return
    start = 0.0
    for _, members in itertools.groupby(ranks, nodes.get):  # a frame around each node's own pairs
        size = len(list(members)) * cell
        canvas.box(left + start, top + start, size, size, "frame", fill="none")
        start += size
