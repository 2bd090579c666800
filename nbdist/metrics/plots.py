"""Reduces the store to a chart whose size depends neither on the steps nor on the ranks."""

import math
from collections.abc import Iterable, Iterator

from nbdist.metrics.series import MOST_COLUMNS, Streak, width_for
from nbdist.metrics.store import Metric, MetricStore
from nbdist.protocol.metrics import PARTIAL, Chart, Plot, Point
from nbdist.text.ranges import name_ranks
from nbdist.text.units import count

MOST_DRAWN = 12
_MOST_LINES = 64  # more ranks are a band
_MOST_EARLIER = 4  # runs that are drawn
_MOST_FINDINGS = 8
_VERTICES = 16_000  # of all ranks' lines in a picture


def chart_of(store: MetricStore, names: Iterable[str], live: bool = False) -> Chart:
    """While it is `live`, a mean ends before the steps of which only some ranks' points are in."""
    metrics = {name: store.metrics[name] for name in names if name in store.metrics}
    order = list(metrics)
    if len(order) > MOST_DRAWN:  # a NaN must not be among those that are left out
        order.sort(key=lambda name: not metrics[name].latest.faults)
    drawn = min(len(order), MOST_DRAWN)
    plots = [
        _plot(name, metrics[name], _VERTICES // drawn if place < drawn else 0, live)
        for place, name in enumerate(order)
    ]
    faults = sorted(each for name in order for each in _faults(name, metrics[name]))
    findings = [text for *_, text in faults[:_MOST_FINDINGS]]
    if more := len(faults) - len(findings):
        findings.append(f"And {more:,} more like these, none of them earlier.")
    return Chart(plots, findings, list(_notes(store, metrics)), drawn)


def _plot(name: str, metric: Metric, vertices: int, live: bool) -> Plot:
    """With no vertices, it is only for a row of the table."""
    *earlier, run = metric.runs.values()
    ranks, span = sorted(run.by_rank), run.last - run.first
    end = run.common_step() if live else run.last
    last = {r: value for r, own in run.by_rank.items() if (value := own.at(end)) is not None}
    facts = name, (run.first, run.last), end, last, ranks, run.low, run.high
    if not vertices:
        return Plot(*facts, _mean(run, 16))
    lines, band = {}, []
    if len(ranks) <= _MOST_LINES:
        width = width_for(span, min(MOST_COLUMNS, vertices // len(ranks) // 2))
        for rank, own in run.by_rank.items():
            lines[rank] = [(own.steps[i], own.values[i]) for i in own.outline(width)]
    else:
        columns = (column for _, column in sorted(run.columns.items()))
        band = [(each.mean[0], each.low, each.high) for each in columns if each.low <= each.high]
    before = [_mean(each, MOST_COLUMNS // 3) for each in earlier[-_MOST_EARLIER:]]
    first, *rest = _mean(run, MOST_COLUMNS)
    mean = [first, *((s, value) for s, value in rest if s <= end or not math.isfinite(value))]
    return Plot(*facts, mean, lines, band, before)


def _mean(run: Streak, most: int) -> list[Point]:
    return [each.mean for each in run.columns_of(width_for(run.last - run.first, most)).values()]


def _faults(name: str, metric: Metric) -> Iterator[tuple[bool, float, str]]:
    """Of the last run that has any, each with what it is sorted by."""
    run = next((each for each in reversed(metric.runs.values()) if each.faults), metric.latest)
    is_past = run is not metric.latest
    for kind, firsts in run.faults.items():
        step, total = min(firsts.values()), run.fault_counts[kind]
        first = [rank for rank, own in firsts.items() if own == step]
        verb = "was" if is_past else "is"
        text = f"{name} {verb} {kind} on {name_ranks(first)} at step {step:.0f}"
        text += " of an earlier run" * is_past
        if total > len(first):
            text += f", and {count(total - len(first), 'more time')}"
            text += f" (in all on {name_ranks(firsts)})" * (len(firsts) > len(first))
        yield is_past, step, f"{text}."


def _notes(store: MetricStore, metrics: dict[str, Metric]) -> Iterator[str]:
    if any(name.endswith(PARTIAL) for name in metrics):
        yield (
            f"A name with{PARTIAL} has each rank's own part of a DTensor that is not reduced yet, "
            "not its value. For that, log its .full_tensor() on all ranks."
        )
    if len(metrics) > MOST_DRAWN:
        yield f'{MOST_DRAWN} of {len(metrics)} names are drawn. cluster.metrics["name"] draws any.'
    if rerun := [name for name, metric in metrics.items() if max(metric.runs)]:
        yield (
            f"The step of {_some(rerun)} went back, which began a new run. Earlier runs are grey "
            "in the chart, and the figures are of the latest. cluster.metrics.clear() forgets all."
        )
    runs = {name: list(metric.runs.values()) for name, metric in metrics.items()}
    if thinned := {name: r for name in runs for r in runs[name] if r.kept < r.logged}:
        every = [run for name in thinned for run in runs[name]]
        yield (
            f"The points of {_some(list(thinned))} are thinned, from "
            f"{sum(run.logged for run in every):,} to {sum(run.kept for run in every):,}. Of every "
            f"{count(max(run.thinned_to for run in every), 'step')}, each rank keeps its least, "
            "its greatest and the first that is not finite. The mean is that of all points."
        )
    if dropped := sum(metric.dropped for metric in metrics.values()):
        yield f"The oldest runs were dropped to make room, with {count(dropped, 'point')}."
    if store.refused:
        yield f"Dropped: {count(store.refused, 'point')}, as the ranks have logged too many names."
    if store.lost:
        lost = count(sum(store.lost.values()), "point")
        yield f"Lost: {lost} of {name_ranks(store.lost)}, with too many waiting for the GPU."


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
