"""What `collectives` found, in words, a table and a picture."""

from collections.abc import Iterator

from nbdist.text import units
from nbdist.text.ranges import name_ranks
from nbdist.text.svg import COLOURS, COLUMNS, MARGIN, Canvas
from nbdist.text.table import group_by
from nbdist.timings import charts
from nbdist.timings.charts import Curve, WarmUp
from nbdist.timings.document import Document, Table
from nbdist.timings.links import NO_LINK_IN_SHORT, sharing_caveat
from nbdist.timings.options import OPERATIONS
from nbdist.timings.sweeps.measurements import CollectiveMeasurements, CollectiveRow

_HEADING = ("backend", "operation", "size", "first call", "median", "p99", "algbw", "busbw")
_NOTE = (
    "† The first call on a fresh group. A call's time is that of its slowest rank. algbw is size "
    "over time, and busbw scales it to what each link carries, as in nccl-tests. The data is "
    "float32, and results were checked before and after the timing."
)


def document(result: CollectiveMeasurements) -> Document:
    notes = [_NOTE]
    if result.rounded:
        notes.append(f"Sizes are rounded to whole floats for each of {len(result.members)} ranks.")
    return Document(
        f"Collectives: {name_ranks(result.members)} on {result.where}, in "
        f"{units.duration(result.seconds)}",
        list(_findings(result)),
        [Table("By operation and size", _HEADING, [_line(row) for row in result.rows], labels=2)],
        notes,
    )


def _findings(result: CollectiveMeasurements) -> Iterator[str]:
    yield from sharing_caveat(result.locations, result.backends)
    for backend, rows in group_by(result.rows, lambda row: row.backend).items():
        if timed := [row for row in rows if not row.unsupported]:
            small = timed[0]
            best = max((r for r in timed if r.op == small.op), key=lambda r: r.busbw_gb_per_s or 0)
            yield (
                f"Over {backend}, {small.op} of {units.size(small.bytes)} takes "
                f"{units.duration(small.median_s or 0)} once warm, and "
                f"{units.duration(small.warmup_s or 0)} the first time. Its busbw reaches "
                f"{units.rate(best.busbw_gb_per_s or 0)} at {units.size(best.bytes)}."
            )
        for op, reason in {row.op: row.unsupported for row in rows if row.unsupported}.items():
            yield f"{backend} lacks {op} here: {reason.rstrip('.')}."
    if result.crowded:
        yield (
            f"{name_ranks(result.crowded).capitalize()} share cores, so the figures are the "
            "cores' and not the links'."
        )


def _line(row: CollectiveRow) -> list[str]:
    labels = [row.backend, row.op, units.size(row.bytes)]
    if row.unsupported:
        return [*labels, "not supported", "-", "-", "-", "-"]
    return [
        *labels,
        units.duration(row.warmup_s or 0) + ("†" if row.fresh else " "),
        *(units.duration(each or 0) for each in (row.median_s, row.p99_s)),
        *(units.rate(each or 0) for each in (row.algbw_gb_per_s, row.busbw_gb_per_s)),
    ]


def draw(result: CollectiveMeasurements) -> str:
    """Time and busbw against size, and the warm-up."""
    timed = [row for row in result.rows if not row.unsupported]
    series = group_by(timed, lambda row: (row.backend, row.op))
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
        charts.draw_curves(canvas, x, MARGIN, f"{title} {over}", drawn, spell)
    y = canvas.legend(
        MARGIN + charts.CURVES_HEIGHT + 4, [(colour, op) for op, colour in colours.items()]
    )
    smallest = [rows[0] for rows in series.values()]
    entries = [
        WarmUp(f"{r.backend}, {r.op}", colours[r.op], r.warmup_s or 0, r.median_s or 0)
        for r in smallest
    ]
    y = charts.draw_warm_up(canvas, y + 16, result.sizes[0], entries)
    if any(location.shares_gpus for location in result.locations):
        y = canvas.note(y, NO_LINK_IN_SHORT) + 6
    return canvas.svg(y, "Time and bus bandwidth of collectives")
