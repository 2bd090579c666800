"""Sets of time, each a list of intervals that are in order and apart."""

import bisect
import math
from collections.abc import Iterable, Sequence

from nbdist.timings.tracing.activity import Interval


def union(intervals: Iterable[Interval]) -> list[Interval]:
    """Of any intervals."""
    found: list[Interval] = []
    for start, end in sorted(intervals):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        elif start < end:
            found.append((start, end))
    return found


def within(some: Iterable[Interval], others: Sequence[Interval]) -> list[Interval]:
    found = []
    for start, end in some:
        index = bisect.bisect_right(others, start, key=lambda other: other[1])
        while index < len(others) and others[index][0] < end:
            found.append((max(start, others[index][0]), min(end, others[index][1])))
            index += 1
    return found


def outside(some: Iterable[Interval], others: Sequence[Interval]) -> list[Interval]:
    edges = [-math.inf, *(edge for other in others for edge in other), math.inf]
    return within(some, list(zip(edges[::2], edges[1::2], strict=True)))


def length(intervals: Iterable[Interval]) -> float:
    return sum((end - start for start, end in intervals), 0.0)
