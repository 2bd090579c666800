"""What was logged, as a chart with a text form, and as rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from nbdist.metrics import picture
from nbdist.metrics.plots import chart_of
from nbdist.metrics.store import MetricStore
from nbdist.options.values import suggest
from nbdist.protocol.metrics import Chart, Extreme, Plot, spell_value
from nbdist.text.ranges import format_ranges, name_ranks
from nbdist.timings import files
from nbdist.timings.document import Document, Presentable, Table

_COLUMNS = {"rank": "int64", "step": "int64", "name": "str", "value": "float64"}
_BARS, _MOST_BARS = "▁▂▃▄▅▆▇█", 16


class ChartDisplay(Presentable):
    def __init__(self, chart: Chart) -> None:
        self._chart = chart

    def document(self) -> Document:
        chart = self._chart
        if not chart.plots:
            return Document("Nothing has been logged.", ["On the ranks: nbdist.log(loss=loss)"], [])
        heading = ["name", "ranks", "steps", "trend", "last mean", "least", "greatest"]
        rows = list(map(_row, chart.plots))
        table = Table("By name", heading, rows, labels=len(heading))
        title = f"Logged on {name_ranks(rank for plot in chart.plots for rank in plot.ranks)}"
        if len(rows) > chart.drawn:
            return Document(title, chart.findings, [table], chart.notes)
        return Document(title, chart.findings, [], chart.notes, drawn_tables=[table])

    def svg(self) -> str:
        return self._svg

    @cached_property
    def _svg(self) -> str:
        return picture.draw(self._chart, self.brief()) if self._chart.plots else ""

    def brief(self) -> str:
        """The last values, in one line."""
        plots = self._chart.plots[: self._chart.drawn]
        values = (f"{plot.name} {spell_value(plot.last_mean)}" for plot in plots)
        return f"step {plots[0].end:.0f}: {', '.join(values)}" if plots else ""


class Metrics(ChartDisplay):
    """What the ranks had logged when it was asked for. `metrics["loss"]` picks names."""

    def __init__(self, store: MetricStore, clear: Callable[[], object]) -> None:
        self._store, self._clear = store, clear

    @cached_property
    def _chart(self) -> Chart:  # type: ignore[override]
        return chart_of(self._store, self.names)

    @property
    def names(self) -> list[str]:
        return list(self._store.metrics)

    def __getitem__(self, names: str | list[str] | tuple[str, ...]) -> Metrics:
        chosen = names if isinstance(names, list | tuple) else [names]
        for name in chosen:
            if name not in self._store.metrics:
                fix = suggest(str(name), self.names) or "Its .names has those that are there."
                raise KeyError(f"Nothing was logged as {name!r}. {fix}")
        metrics = {name: self._store.metrics[name] for name in chosen}
        return Metrics(replace(self._store, metrics=metrics), _refuse_to_clear)

    def __contains__(self, name: object) -> bool:
        return name in self._store.metrics

    def __iter__(self) -> Iterator[tuple[int, int, str, float]]:
        """Each point's rank, step, name and value: by name, then by run, rank and step."""
        for name, metric in self._store.metrics.items():
            for run in metric.runs.values():
                for rank, own in sorted(run.by_rank.items()):
                    for step, value in zip(own.steps, own.values, strict=True):
                        yield rank, int(step), name, value

    def __len__(self) -> int:
        return sum(run.kept for each in self._store.metrics.values() for run in each.runs.values())

    def to_pandas(self) -> Any:
        """A row for each point that is kept, with the columns rank, step, name and value."""
        rows: list[Any] = list(self)
        frame = files.data_frame(rows).reindex(columns=range(len(_COLUMNS)))
        return frame.set_axis(list(_COLUMNS), axis="columns").astype(_COLUMNS)

    def clear(self) -> None:
        """Have the cluster forget all points. From the next cell on, steps count from 0."""
        self._clear()


def _refuse_to_clear() -> None:
    raise TypeError("Single names cannot be cleared.\ncluster.metrics.clear() forgets all.")


def _row(plot: Plot) -> list[str]:
    first, last = (f"{step:.0f}" for step in plot.steps)
    return [
        plot.name,
        format_ranges(plot.ranks),
        last if first == last else f"{first} to {last}",
        _trend(plot),
        plot.spell_last(),
        *(_extreme(each, plot) for each in (plot.low, plot.high)),
    ]


def _extreme(extreme: Extreme | None, plot: Plot) -> str:
    if not (extreme and plot.low and plot.high):
        return "-"
    where = f" (rank {extreme.rank}, step {extreme.step:.0f})"
    return spell_value(extreme.value) + where * (plot.low.value < plot.high.value)


def _trend(plot: Plot) -> str:
    """The mean in a few bars, with ! where it is not finite."""
    size = math.ceil(len(plot.mean) / _MOST_BARS)
    parts = (plot.mean[start : start + size] for start in range(0, len(plot.mean), size))
    means = [sum(value / len(part) for _, value in part) for part in parts]
    low, high = (each.value / 2 if each else 0 for each in (plot.low, plot.high))  # or it overflows
    shares = ((each / 2 - low) / (high - low or math.inf) for each in means)
    return "".join(
        _BARS[round(min(max(each, 0), 1) * (len(_BARS) - 1))] if math.isfinite(each) else "!"
        for each in shares
    )
