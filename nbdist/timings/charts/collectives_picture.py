"""The picture of a `collectives` result: time and busbw against size, and the warm-up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.text import units
from nbdist.timings.charts import curves, warm_up
from nbdist.timings.charts.canvas import COLOURS, COLUMNS, MARGIN, Canvas
from nbdist.timings.charts.curves import Curve
from nbdist.timings.links import NO_LINK_IN_SHORT
from nbdist.timings.options import OPERATIONS
from nbdist.timings.rows import CollectiveRow

if TYPE_CHECKING:
    from nbdist.timings.collectives import CollectivesResult


def draw(result: CollectivesResult) -> str:
    series: dict[tuple[str, str], list[CollectiveRow]] = {}
    for row in result.rows:
        if not row.unsupported:
            series.setdefault((row.backend, row.op), []).append(row)
    if not series:
        return ""
    canvas = Canvas()
    colours = {op: COLOURS[OPERATIONS.index(op)] for _, op in series}
    first, last = result.backends[0], result.backends[-1]
    over = f"over {first}" + f" (dashed: {last})" * (first != last)
    for x, title, measure, spell in (
        (COLUMNS[0], "Time", "median_s", units.duration),
        (COLUMNS[1], "busbw", "busbw_gb_per_s", units.rate),
    ):
        drawn = [
            Curve(colours[op], [(r.bytes, getattr(r, measure)) for r in rows], (), backend != first)
            for (backend, op), rows in series.items()
        ]
        curves.draw(canvas, x, MARGIN, f"{title} {over}", drawn, spell)
    y = canvas.legend(MARGIN + curves.HEIGHT + 4, [(colour, op) for op, colour in colours.items()])
    entries = [
        warm_up.Entry(f"{backend}, {op}", colours[op], rows[0].warmup_s or 0, rows[0].median_s or 0)
        for (backend, op), rows in series.items()
    ]
    y = warm_up.draw(canvas, MARGIN, y + 16, f"Warm-up at {units.size(result.sizes[0])}", entries)
    if any(site.shares_gpus for site in result.sites):
        y += 14
        canvas.text(MARGIN, y, NO_LINK_IN_SHORT, "quiet")
        y += 6
    return canvas.svg(y, "Time and bus bandwidth of collectives")
