"""Gives the kernel what the ranks have logged, and fetches a cell's last points."""

import asyncio
import time

from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.metrics.plots import chart_of
from nbdist.metrics.store import MetricStore
from nbdist.protocol.metrics import Chart
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks

_PATIENCE_S, _HURRIED_S, _PAUSE_S = 5.0, 0.5, 0.02


async def latest(head: Head) -> MetricStore:
    return head.ranks.metrics


async def clear(head: Head) -> None:
    head.ranks.metrics.clear()


async def chart(head: Head, seen: int) -> tuple[int, Chart | None]:
    """For the panel: a version, and the chart of all names unless that version is `seen`."""
    store, live = head.ranks.metrics, head.is_busy()
    version = 2 * store.changes + live
    return version, None if version == seen else chart_of(store, store.metrics, live)


async def collect(head: Head, operation: Operation) -> None:
    """A rank leaves a cell before its GPU does, and so before the last values are known."""
    late = [r for r in head.ranks.all if r.latest and r.latest.operation is operation]
    began = time.monotonic()
    while late := [rank for rank in late if rank.owed_points and rank.in_reach]:
        left = began + (_HURRIED_S if operation.interrupts else _PATIENCE_S) - time.monotonic()
        if left <= 0:
            operation.note(
                f"The chart lacks the last points of {name_ranks(r.number for r in late)}: the "
                "GPU has yet to compute them. cluster.metrics will have them when it has.",
                warning=True,
            )
            return
        flushed = head.ranks.ask(late, on_rank.metrics.recorder.flush)
        await asyncio.wait(flushed.values(), timeout=min(left, _HURRIED_S))
        if any(rank.owed_points for rank in late):
            await asyncio.sleep(_PAUSE_S)
