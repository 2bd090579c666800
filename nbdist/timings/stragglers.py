"""Who kept whom waiting in a traced cell."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbdist.timings import pairing
from nbdist.timings.recording import Origin, Recording

_LEAST_WAIT_S = 0.02
_LEAST_SHARE = 0.02  # of the traced time
_LEAD = 2.0  # over the rank that is next most to blame

Interval = tuple[float, float]


class Wait(NamedTuple):
    rank: int
    culprit: int
    start: float
    end: float
    origin: Origin
    first: bool  # whether it was the first call from there


@dataclass(frozen=True)
class Straggler:
    rank: int
    waits_s: Mapping[int, float]  # how long each other rank waited for it
    origin: Origin  # where most of that was

    @property
    def waited_s(self) -> float:
        """Summed over the other ranks."""
        return sum(self.waits_s.values())


def waits(recordings: Sequence[Recording]) -> list[Wait]:
    """Each stretch in which a rank was in a call that its last partner had yet to begin."""
    began = {recording.rank: recording.began for recording in recordings}
    # A backward pass goes on beside its buckets until it has begun the last of them.
    computes_until: dict[tuple[int, int], float] = {}
    for recording in recordings:
        for span in recording.spans:
            if span.backward:
                key = recording.rank, span.backward
                computes_until[key] = max(span.start, computes_until.get(key, span.start))
    found = []
    for present in pairing.partners(recordings):
        culprit, last = max(present, key=lambda each: each[1].start)
        for rank, span in present:
            held_from = computes_until.get((rank, span.backward), span.waits_from)
            # Ranks get a cell at slightly different times, which is nobody's fault.
            start, end = max(held_from, began[culprit]), min(span.end, last.start)
            if start < end:
                found.append(Wait(rank, culprit, start, end, span.origin, span.first))
    return found


def culprits(found: Sequence[Wait], traced_s: float, clock_error_s: float) -> list[Straggler]:
    """The one rank that others waited for far more than for any other, or the few that tie.

    First calls are left out if they blur the picture, as when ranks import at different speeds.
    """
    least = max(_LEAST_WAIT_S, _LEAST_SHARE * traced_s)
    clear = [wait for wait in found if wait.end - wait.start > clock_error_s]
    overall = _leaders(_blame(clear), least)
    if len(overall) > 1:
        steady = _leaders(_blame([wait for wait in clear if not wait.first]), least)
        return steady if len(steady) == 1 else overall
    return overall


def _leaders(blamed: Sequence[Straggler], least: float) -> list[Straggler]:
    if not blamed or max(blamed[0].waits_s.values()) < least:
        return []
    return [each for each in blamed if each.waited_s * _LEAD > blamed[0].waited_s]


def _blame(found: Sequence[Wait]) -> list[Straggler]:
    """The worst come first. A rank is not blamed for time in which it was itself kept waiting."""
    own: dict[int, list[Interval]] = defaultdict(list)
    caused: dict[int, dict[int, list[Interval]]] = defaultdict(lambda: defaultdict(list))
    places: dict[int, dict[Origin, float]] = defaultdict(lambda: defaultdict(float))
    for wait in found:
        own[wait.rank].append((wait.start, wait.end))
        caused[wait.culprit][wait.rank].append((wait.start, wait.end))
        places[wait.culprit][wait.origin] += wait.end - wait.start
    blamed = []
    for culprit, by_rank in caused.items():
        excuses = _joined(own[culprit])
        waited = {rank: _outside(_joined(each), excuses) for rank, each in sorted(by_rank.items())}
        place = max(places[culprit], key=places[culprit].__getitem__)
        blamed.append(Straggler(culprit, waited, place))
    return sorted(blamed, key=lambda each: -each.waited_s)


def _joined(intervals: Iterable[Interval]) -> list[Interval]:
    """Calls overlap, as DDP's buckets do, and a rank waits for them all at once."""
    joined: list[Interval] = []
    for start, end in sorted(intervals):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def _outside(intervals: Sequence[Interval], others: Sequence[Interval]) -> float:
    def overlaps(start: float, end: float) -> Iterator[float]:
        index = bisect.bisect_right(others, start, key=lambda other: other[1])
        while index < len(others) and others[index][0] < end:
            yield min(end, others[index][1]) - max(start, others[index][0])
            index += 1

    return sum(end - start - sum(overlaps(start, end)) for start, end in intervals)
