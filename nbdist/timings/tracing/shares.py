"""The picture of a profile: a bar for each rank, parted by what it spent its time on."""

import math
from collections.abc import Mapping, Sequence

from nbdist.text.svg import COLOURS, GREY, Canvas
from nbdist.timings.tracing.timeline import LEFT, Lanes

PARTS = ("compute", "communication", "waiting", "other")

_PAINTS = (COLOURS[0], COLOURS[2], COLOURS[1], GREY)
_MOST_BARS = 128
_LEAST_S = 1e-6


def draw(parts: Mapping[int, Sequence[float]], late: int | None) -> str:
    """`parts` has each rank's seconds in the order of PARTS, and `late` is the straggler."""
    ranks, size = list(parts), math.ceil(len(parts) / _MOST_BARS)
    shown = [
        min(
            ranks[first : first + size], key=lambda r: (r != late, parts[r][PARTS.index("waiting")])
        )
        for first in range(0, len(ranks), size)
    ]
    canvas = Canvas()
    lanes = Lanes(canvas, "Time by rank", shown, late, max(_LEAST_S, *map(sum, parts.values())))
    for place, rank in enumerate(shown):
        x = LEFT
        for seconds, paint in zip(parts[rank], _PAINTS, strict=True):
            if (width := seconds * lanes.scale) > 0.05:
                canvas.box(x, lanes.top_of(place), width, lanes.thickness, paint)
            x += width
    y = canvas.legend(lanes.draw_axis(), list(zip(_PAINTS, PARTS, strict=True)))
    if size > 1:
        y = canvas.note(y, f"Of every {size} ranks, the bar shows the one that waited least.")
    return canvas.svg(y, "Each rank's compute, communication and waiting")
