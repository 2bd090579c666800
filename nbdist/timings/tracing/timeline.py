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

_LEFT, _RIGHT = MARGIN + 9 * LETTER, WIDTH - MARGIN - 8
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


def _lanes(
    canvas: Canvas, recordings: Sequence[Recording], waits: Sequence[Wait], late: int | None
) -> float:
    canvas.text(MARGIN, MARGIN + 11, "Calls by rank", "ink bold")
    top = MARGIN + 22
    seconds = max(recording.ended for recording in recordings)
    scale = (_RIGHT - _LEFT) / seconds
    lane = max(2, min(_TALLEST_LANE, _ALL_LANES // len(recordings)))
    bottom = top + lane * len(recordings)
    thickness = lane - max(1, lane // 6)
    ops = {origin.op for recording in recordings for origin in recording.totals}
    colours = dict(zip(sorted(ops), itertools.cycle(COLOURS)))
    visible = (w for w in waits if w.culprit == late and (w.end - w.start) * scale > 0.1)
    waited = group_by(visible, lambda wait: wait.rank)

    def bars(stretches: Iterable[tuple[float, float]], y: float, width: float, colour: str) -> None:
        runs = _runs((_LEFT + start * scale, _LEFT + end * scale) for start, end in stretches)
        if path := "".join(f"M{start:g} {y:g}H{end:g}" for start, end in runs):
            canvas.add("path", d=path, stroke=colour, stroke_width=width)

    stride = 2 ** max(0, math.ceil(math.log2(13 / lane)))
    late_place = next((i for i, r in enumerate(recordings) if r.rank == late), -math.inf)
    for place, recording in enumerate(recordings):
        y = top + place * lane
        length = (recording.ended - recording.began) * scale
        canvas.box(_LEFT + recording.began * scale, y, length, thickness, "card")
        if place == late_place or (place % stride == 0 and abs(place - late_place) * lane > 12):
            paint = ALARM if place == late_place else "ink"
            canvas.text(_LEFT - 6, y + thickness / 2 + 4, f"rank {recording.rank}", paint, "end")
        if recording.gap:
            bars([recording.gap], y + thickness / 2, thickness / 3, GREY)
        by_op = group_by(recording.spans, lambda span: span.origin.op)
        # Long calls go underneath, or a receive that stays open would hide all the others.
        for op in sorted(by_op, key=lambda op: sum(span.start - span.end for span in by_op[op])):
            bars([(s.start, s.end) for s in by_op[op]], y + thickness / 2, thickness, colours[op])
        held_up = [(wait.start, wait.end) for wait in waited.get(recording.rank, ())]
        stripe = thickness / 4 if thickness > 10 else thickness
        bars(held_up, y + thickness - stripe / 2, stripe, ALARM)

    for mark in _marks(seconds):
        x = _LEFT + mark * scale
        canvas.line([(x, bottom), (x, bottom + 4)], "edge")
        if x < _RIGHT - 12:
            time = units.duration(mark, False) if mark else "0"
            canvas.text(x, bottom + 16, time, "quiet", "middle")
    keys = [(colour, op) for op, colour in colours.items()]
    keys += [(ALARM, f"waiting for rank {late}")] * (late is not None)
    keys += [(GREY, "calls not kept")] * any(each.gap for each in recordings)
    return canvas.legend(bottom + 24, keys)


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
