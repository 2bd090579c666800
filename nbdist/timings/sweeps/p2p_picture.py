"""The picture of a `p2p` result: two heatmaps, two curves, and the warm-up."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from nbdist.text import units
from nbdist.text.svg import ALARM, COLOURS, COLUMNS, MARGIN, Canvas
from nbdist.timings import charts
from nbdist.timings.charts import Curve, WarmUp
from nbdist.timings.links import NO_LINK_IN_SHORT
from nbdist.timings.sweeps.measurements import P2PMeasurements, PairRow, middle

View = tuple[str, int, str]  # of a heatmap: backend, size and measure
_Kind = tuple[str, str, list[PairRow]]  # of link: its name, its colour and its rows

_MEASURES = {
    "median_s": "Latency",
    "p99_s": "p99 latency",
    "iqr_s": "Spread of latency",
    "warmup_s": "First call",
    "copy_s": "Copies through the CPU",
    "gb_per_s": "Bandwidth",
    "both_ways_gb_per_s": "Bandwidth both ways",
}
_SAMPLES_IN_A_PAGE = 12_000


def draw(result: P2PMeasurements) -> str:
    canvas = Canvas()
    nodes = {rank: result.machine[rank].node for rank in result.ranks}
    shared = {(row.src, row.dst) for row in result.rows if row.shared_core}
    y = max(
        charts.draw_heatmap(canvas, x, MARGIN, _layer(result, view), nodes, shared, str(place))
        for place, (x, view) in enumerate(zip(COLUMNS, _first_views(result), strict=True))
    )
    keys = {
        NO_LINK_IN_SHORT: any(result.machine[rank].shares_gpus for rank in nodes),
        "* the two share a core": shared and len(nodes) <= 32,
        charts.FRAME_KEY: len(set(nodes.values())) > 1,
        "red: a slow link": result.slow_links,
        "blank: not timed": len(result.pairs) < len(nodes) * (len(nodes) - 1),
    }
    if key := "; ".join(text for text, needed in keys.items() if needed):
        y = canvas.note(y, key)

    coloured = zip(result.by_kind().items(), itertools.cycle(COLOURS))
    kinds = [(f"{backend}, {link}", colour, rows) for ((backend, link), rows), colour in coloured]
    if len(result.sizes) > 1:
        y = _against_size(canvas, y + 16, result, kinds)
    entries = [_warm_up(*kind) for kind in kinds]
    y = charts.draw_warm_up(canvas, y + 16, result.sizes[0], entries)
    return canvas.svg(y, "Latency and bandwidth between ranks")


def exploration(result: P2PMeasurements) -> dict[str, Any]:
    """What explorer.js needs to show any size, measure and backend."""
    layers = {}
    for view in itertools.product(result.backends, result.sizes, _MEASURES):
        if (layer := _layer(result, view)).values:
            ends = layer.ends
            layers[" ".join(map(str, view))] = [layer.title, *ends, *map(layer.spell, ends)]
    measures = [name for name in _MEASURES if any(key.endswith(f" {name}") for key in layers)]
    kept = _SAMPLES_IN_A_PAGE // len(result.rows)
    labels = sorted({row.label for row in result.rows})
    return {
        "views": _first_views(result),
        "backends": result.backends,
        "sizes": [[size, units.size(size)] for size in result.sizes],
        "measures": [[name, _MEASURES[name]] for name in measures],
        "layers": layers,
        "ramp": charts.RAMP,
        "alarm": ALARM,
        "slow": [f"{each.backend} {each.src} {each.dst}" for each in result.slow_links],
        "hosts": [location.host for location in result.machine],
        "labels": labels,
        "rows": {
            " ".join(map(str, row.key)): [
                labels.index(row.label),
                row.rounds,
                [_short(sample * 1e6) for sample in _thinned(row.samples_s, kept)],
                *(_short(getattr(row, name) or 0) for name in measures),
            ]
            for row in result.rows
        },
    }


def _thinned(samples: Sequence[float], most: int) -> Sequence[float]:
    """From the whole run. One or two would show nothing of the spread."""
    return samples[:: math.ceil(len(samples) / most)] if samples and most > 2 else ()


def _short(value: float) -> float:
    return float(f"{value:.3g}")


def _first_views(result: P2PMeasurements) -> list[View]:
    first, last = result.backends[0], result.backends[-1]
    bandwidth = (result.sizes[-1], "gb_per_s")
    latency = (result.sizes[0], "median_s")
    return [(first, *(latency if first == last else bandwidth)), (last, *bandwidth)]


def _layer(result: P2PMeasurements, view: View) -> charts.Layer:
    backend, size, measure = view
    rows = [row for row in result.rows if row.bytes == size and getattr(row, measure)]
    return charts.Layer(
        f"{_MEASURES[measure]} at {units.size(size)} over {backend}",
        {(row.src, row.dst): getattr(row, measure) for row in rows if row.backend == backend},
        units.rate if measure.endswith("gb_per_s") else units.duration,
        {(each.src, each.dst) for each in result.slow_links if each.backend == backend},
        falling=measure.endswith("gb_per_s"),
        beside=[getattr(row, measure) for row in rows if row.backend != backend],
    )


def _against_size(
    canvas: Canvas, y: float, result: P2PMeasurements, kinds: Sequence[_Kind]
) -> float:
    def curve(colour: str, rows: Sequence[PairRow], measure: str, dashed: bool = False) -> Curve:
        by_size = [[row for row in rows if row.bytes == size] for size in result.sizes]
        by_size = [same for same in by_size if same and all(getattr(r, measure) for r in same)]
        values = [[getattr(row, measure) for row in same] for same in by_size]
        points = [(same[0].bytes, middle(same, measure)) for same in by_size]
        return Curve(colour, points, [] if dashed else [(min(v), max(v)) for v in values], dashed)

    latency = "Latency" + " (dashed: its copies)" * any(row.copy_s for row in result.rows)
    for x, title, solid, dashed, spell in (
        (COLUMNS[0], latency, "median_s", "copy_s", units.duration),
        (COLUMNS[1], "Bandwidth (dashed: both ways)", "gb_per_s", "both_ways_gb_per_s", units.rate),
    ):
        drawn = [curve(colour, rows, solid) for _, colour, rows in kinds]
        drawn += [curve(colour, rows, dashed, True) for _, colour, rows in kinds]
        charts.draw_curves(canvas, x, y, title, [c for c in drawn if c.points], spell)
    y = canvas.legend(y + charts.CURVES_HEIGHT + 4, [(colour, name) for name, colour, _ in kinds])
    return canvas.note(y, "A line is the median pair, and its band holds all pairs.")


def _warm_up(name: str, colour: str, rows: Sequence[PairRow]) -> WarmUp:
    fresh = [row for row in rows if row.fresh]
    copy_s = None if fresh[0].copy_s is None else middle(fresh, "copy_s")
    return WarmUp(name, colour, middle(fresh, "warmup_s"), middle(fresh, "median_s"), copy_s)
