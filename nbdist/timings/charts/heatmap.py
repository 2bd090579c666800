"""A value for each source and destination."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from nbdist.text.svg import ALARM, DARK_INK, LETTER, Canvas, blend

FRAME_KEY = "a frame holds one node's pairs"

_ANCHORS = ("#f6d65c", "#96d282", "#3eb0be", "#2c74b8", "#4a3ea8")
_LEAST_SPAN = 4.0  # or a few percent of noise would fill the whole range of colours
_SIDE, _LARGEST_CELL, _SMALLEST_MARK, _LABELLED_CELL = 368, 72, 3, 45

Pair = tuple[int, int]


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


def draw(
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
    _axes(canvas, left, top, cell, [nodes[rank] for rank in places], list(places))

    bar = top + side + 8
    length = max(side, 200)
    for step, (colour, _) in enumerate(RAMP):
        width = length / len(RAMP)
        canvas.box(left + step * width, bar, width + 0.5, 8, colour)
    canvas.text(left, bar + 21, layer.spell(low), "quiet", data_low=name)
    canvas.text(left + length, bar + 21, layer.spell(high), "quiet", "end", data_high=name)
    return bar + 24


def _axes(
    canvas: Canvas,
    left: float,
    top: float,
    cell: float,
    nodes: Sequence[object],
    ranks: Sequence[int],
) -> None:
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
    if len(set(nodes)) == 1:
        return
    start = 0.0
    for _, members in itertools.groupby(nodes):  # a frame around each node's own pairs
        size = len(list(members)) * cell
        canvas.box(left + start, top + start, size, size, "frame", fill="none")
        start += size
