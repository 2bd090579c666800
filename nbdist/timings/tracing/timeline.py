"""The picture of a trace: each rank's calls in time, and who sent how much to whom."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from nbdist.text import units
from nbdist.text.svg import ALARM, COLOURS, COLUMNS, GREY, LETTER, MARGIN, WIDTH, Canvas
from nbdist.text.table import group_by
from nbdist.timings import charts
from nbdist.timings.links import Pair
from nbdist.timings.tracing.recording import Recording
from nbdist.timings.tracing.stragglers import Wait

LEFT, _RIGHT = MARGIN + 9 * LETTER, WIDTH - MARGIN - 8
_TALLEST_LANE, _ALL_LANES = 24, 420


def draw(
    recordings: Sequence[Recording],
    hosts: Mapping[int, str],
    traffic: Mapping[str, Mapping[Pair, int]],
    waits: Sequence[Wait],
    late: int | None,
) -> str:
    """`traffic` has the bytes of each heatmap by its title, and `late` is the straggler."""
    canvas = Canvas()
    y = _lanes(canvas, recordings, waits, late)
    top = y + 16
    for x, (title, sizes) in zip(COLUMNS, traffic.items(), strict=False):
        nodes = {rank: hosts.get(rank, "") for pair in sizes for rank in pair}
        layer = charts.Layer(title, sizes, units.size)
        y = max(y, charts.draw_heatmap(canvas, x, top, layer, nodes))
    if traffic and len(set(hosts.values())) > 1:
        y = canvas.note(y, charts.FRAME_KEY)
    return canvas.svg(y, "Each rank's sends, receives and collectives in time")


class Lanes:
    """A labelled lane for each rank, above an axis of time."""

    def __init__(
        self, canvas: Canvas, title: str, ranks: Sequence[int], late: int | None, seconds: float
    ) -> None:
        self._canvas, self._count, self._seconds = canvas, len(ranks), seconds
        self._lane = lane = max(2, min(_TALLEST_LANE, _ALL_LANES // len(ranks)))
        self.scale = (_RIGHT - LEFT) / seconds
        self.thickness = lane - max(1, lane // 6)
        canvas.text(MARGIN, MARGIN + 11, title, "ink bold")
        stride = 2 ** max(0, math.ceil(math.log2(13 / lane)))
        late_place = next((i for i, rank in enumerate(ranks) if rank == late), -math.inf)
        for place, rank in enumerate(ranks):
            if place == late_place or (place % stride == 0 and abs(place - late_place) * lane > 12):
                y = self.top_of(place) + self.thickness / 2 + 4
                canvas.text(LEFT - 6, y, f"rank {rank}", ALARM if rank == late else "ink", "end")

    def top_of(self, place: int) -> float:
        return MARGIN + 22 + place * self._lane

    def draw_axis(self) -> float:
        """Gives the bottom."""
        y = self.top_of(self._count)
        for mark in _marks(self._seconds):
            x = LEFT + mark * self.scale
            self._canvas.line([(x, y), (x, y + 4)], "edge")
            if x < _RIGHT - 12:
                time = units.duration(mark, False) if mark else "0"
                self._canvas.text(x, y + 16, time, "quiet", "middle")
        return y + 24


def _lanes(
    canvas: Canvas, recordings: Sequence[Recording], waits: Sequence[Wait], late: int | None
) -> float:
    seconds = max(recording.ended for recording in recordings)
    lanes = Lanes(canvas, "Calls by rank", [each.rank for each in recordings], late, seconds)
    scale, thickness = lanes.scale, lanes.thickness
    ops = {origin.op for recording in recordings for origin in recording.totals}
    colours = dict(zip(sorted(ops), itertools.cycle(COLOURS)))
    visible = (w for w in waits if w.culprit == late and (w.end - w.start) * scale > 0.1)
    waited = group_by(visible, lambda wait: wait.rank)

    def bars(stretches: Iterable[tuple[float, float]], y: float, width: float, colour: str) -> None:
        runs = _runs((LEFT + start * scale, LEFT + end * scale) for start, end in stretches)
        if path := "".join(f"M{start:g} {y:g}H{end:g}" for start, end in runs):
            canvas.add("path", d=path, stroke=colour, stroke_width=width)

    for place, recording in enumerate(recordings):
        y = lanes.top_of(place)
        length = (recording.ended - recording.began) * scale
        canvas.box(LEFT + recording.began * scale, y, length, thickness, "card")
        if recording.gap:
            bars([recording.gap], y + thickness / 2, thickness / 3, GREY)
        by_op = group_by(recording.spans, lambda span: span.origin.op)
        # Long calls go underneath, or a receive that stays open would hide all the others.
        for op in sorted(by_op, key=lambda op: sum(span.start - span.end for span in by_op[op])):
            bars([(s.start, s.end) for s in by_op[op]], y + thickness / 2, thickness, colours[op])
        held_up = [(wait.start, wait.end) for wait in waited.get(recording.rank, ())]
        stripe = thickness / 4 if thickness > 10 else thickness
        bars(held_up, y + thickness - stripe / 2, stripe, ALARM)

    keys = [(colour, op) for op, colour in colours.items()]
    keys += [(ALARM, f"waiting for rank {late}")] * (late is not None)
    keys += [(GREY, "calls not kept")] * any(each.gap for each in recordings)
    return canvas.legend(lanes.draw_axis(), keys)


def _runs(stretches: Iterable[tuple[float, float]]) -> list[list[float]]:
    """Stretches that touch on the screen are joined, so the picture's size is bounded."""
    runs: list[list[float]] = []
    for start, end in sorted(stretches):
        start = round(start, 1)
        end = round(max(end, start + 0.8), 1)
        if runs and start <= runs[-1][1] + 0.5:
            runs[-1][1] = max(end, runs[-1][1])
        else:
            runs.append([start, end])
    return runs


def _marks(seconds: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(seconds / 8))
    step = next(power * each for each in (1, 2, 5, 10) if seconds / (power * each) <= 8)
    return [step * place for place in range(int(seconds / step) + 1)]
