"""Repeats something as often as its time allows, and equally often on every member."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable

from nbdist.rank.timings.benchmark_group import BenchmarkGroup

_MOST_ROUNDS = 20_000
_LONGEST_BATCH_S = 0.25  # an interrupt takes effect between batches


def repeat(
    meeting: BenchmarkGroup, once: Callable[[], object], seconds: float, least: int
) -> list[float]:
    """The time of each round but the first of a batch, in which the members fall into step."""
    samples: list[float] = []
    spent = 0.0
    batch = least
    while batch:
        new = _timed(once, batch + 1)[1:]
        samples += new
        spent += sum(new)
        left = min(seconds - spent, _LONGEST_BATCH_S)
        fitting = int(left * len(samples) / spent) - 1
        wanted = min(fitting, 8 * len(samples), _MOST_ROUNDS - len(samples))
        batch = int(min(meeting.share(max(wanted, 0))))
    return samples


def _timed(once: Callable[[], object], rounds: int) -> list[float]:
    clock, samples = time.perf_counter, []
    collecting = gc.isenabled()
    gc.disable()  # as timeit does: a pass over the user's objects is not the link's time
    try:
        for _ in range(rounds):
            began = clock()
            once()
            samples.append(clock() - began)
    finally:
        if collecting:
            gc.enable()
    return samples
