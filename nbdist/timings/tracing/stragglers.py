"""Which calls of a traced cell belong together, and who kept whom waiting in them."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from nbdist.text import units
from nbdist.text.ranges import name_ranks
from nbdist.text.table import group_by
from nbdist.timings.tracing.recording import CallSite, MessageChannel, Posts, Recording, Span

_LEAST_WAIT_S = 0.02
_LEAST_SHARE = 0.02  # of the traced time
_LEAD = 2.0  # over the rank that is next most to blame
_MOST_STEPS = 100_000  # along chains of waits: a long pipeline's would take a minute to follow

Partners = list[tuple[int, Span]]  # each with its rank


class Wait(NamedTuple):
    rank: int
    culprit: int
    start: float
    end: float
    origin: CallSite
    first: bool  # whether it was the first call from there


class _Stretch(NamedTuple):
    start: float
    end: float


_Timed = TypeVar("_Timed", Wait, _Stretch)


@dataclass(frozen=True)
class Straggler:
    rank: int
    waits_s: Mapping[int, float]  # how long each other rank waited for it
    origin: CallSite  # where most of that was

    @property
    def waited_s(self) -> float:
        """Summed over the other ranks."""
        return sum(self.waits_s.values())


def waits(recordings: Sequence[Recording]) -> list[Wait]:
    """Each stretch in which a rank was held up by another that was busy with its own code."""
    recordings = [buckets_deferred(recording) for recording in recordings]
    direct: dict[int, list[Wait]] = {recording.rank: [] for recording in recordings}
    for wait in _for_partners(recordings):
        direct[wait.rank].append(wait)
    direct = {rank: _one_at_a_time(own) for rank, own in direct.items()}
    in_calls = {
        each.rank: _one_at_a_time(_Stretch(span.waits_from, span.end) for span in each.spans)
        for each in recordings
    }
    depth = max(1, min(len(direct), _MOST_STEPS // (1 + sum(map(len, direct.values())))))
    return [
        part._replace(start=start, end=end)
        for own in direct.values()
        for wait in own
        for part in _passed_on(wait, direct, depth)
        for start, end, call in _cut(part, in_calls[part.culprit])
        if call is None  # otherwise data was on its way, which is no rank's fault
    ]


def buckets_deferred(recording: Recording) -> Recording:
    """A backward pass goes on beside its buckets until it has begun the last of them."""
    buckets = sorted((span.start, span.backward) for span in recording.spans if span.backward)
    last = {backward: start for start, backward in buckets}
    spans = [
        span._replace(waits_from=last[span.backward]) if span.backward else span
        for span in recording.spans
    ]
    return replace(recording, spans=spans)


def _for_partners(recordings: Sequence[Recording]) -> Iterator[Wait]:
    """When a rank was in a call that its last partner had yet to begin."""
    began = {recording.rank: recording.began for recording in recordings}
    for present in partners(recordings):
        culprit, last = max(present, key=lambda each: each[1].start)
        for rank, span in present:
            # Ranks get a cell at slightly different times, which is nobody's fault.
            start, end = max(span.waits_from, began[culprit]), min(span.end, last.start)
            if start < end:
                yield Wait(rank, culprit, start, end, span.origin, span.first)


def _passed_on(wait: Wait, direct: Mapping[int, Sequence[Wait]], depth: int) -> Iterator[Wait]:
    """While the culprit was itself kept waiting, the blame goes to whoever kept it."""
    parts = [(wait, 1)]
    while parts:
        part, steps = parts.pop()
        for start, end, excuse in _cut(part, direct[part.culprit]):
            if excuse is None:
                yield part._replace(start=start, end=end)
            elif steps < depth and excuse.culprit != wait.rank:  # threads can make a circle
                passed = part._replace(culprit=excuse.culprit, start=start, end=end)
                parts.append((passed, steps + 1))


def _one_at_a_time(stretches: Iterable[_Timed]) -> list[_Timed]:
    """Calls overlap, as DDP's buckets do. The rank then waits once, for the longest."""
    found: list[_Timed] = []
    for each in sorted(stretches, key=lambda each: (each.start, -each.end)):
        start = max(each.start, found[-1].end) if found else each.start
        if start < each.end:
            found.append(each._replace(start=start))
    return found


def _cut(wait: Wait, others: Sequence[_Timed]) -> Iterator[tuple[float, float, _Timed | None]]:
    """The parts of a wait, each with the one of `others` that it lies in."""
    start = wait.start
    index = bisect.bisect_right(others, start, key=lambda other: other.end)
    while index < len(others) and (other := others[index]).start < wait.end:
        if start < other.start:
            yield start, other.start, None
        yield max(start, other.start), min(wait.end, other.end), other
        start, index = other.end, index + 1
    if start < wait.end:
        yield start, wait.end, None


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


def describe(culprits: Sequence[Straggler]) -> str:
    if not culprits:
        return "No rank was seen to keep the others waiting for long."
    if len(culprits) > 1:
        worst = (f"rank {each.rank} ({units.duration(each.waited_s)})" for each in culprits[:3])
        return f"There is no one straggler. Others waited most for {' and '.join(worst)}."
    [found] = culprits
    longest = units.duration(max(found.waits_s.values()))
    if len(found.waits_s) > 1:
        longest = f"up to {longest} each ({units.duration(found.waited_s)} in all)"
    return (
        f"Rank {found.rank} is the straggler: {name_ranks(found.waits_s)} waited {longest} for "
        f"it, mostly in {found.origin.op} at {found.origin.place}."
    )


def _leaders(blamed: Sequence[Straggler], least: float) -> list[Straggler]:
    if not blamed or max(blamed[0].waits_s.values()) < least:
        return []
    return [each for each in blamed if each.waited_s * _LEAD > blamed[0].waited_s]


def _blame(found: Sequence[Wait]) -> list[Straggler]:
    """The worst come first."""
    waited: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    places: dict[int, dict[CallSite, float]] = defaultdict(lambda: defaultdict(float))
    for wait in found:
        waited[wait.culprit][wait.rank] += wait.end - wait.start
        places[wait.culprit][wait.origin] += wait.end - wait.start
    blamed = (
        Straggler(culprit, dict(sorted(waited[culprit].items())), max(own, key=own.__getitem__))
        for culprit, own in places.items()
    )
    return sorted(blamed, key=lambda each: -each.waited_s)


def partners(recordings: Sequence[Recording]) -> list[Partners]:
    """The members of each collective, and each send with its receive."""
    shifts = _shifts({recording.rank: recording for recording in recordings})
    found: dict[tuple[MessageChannel, int], Partners] = defaultdict(list)
    for recording in recordings:
        for channel, spans in group_by(recording.spans, lambda span: span.channel).items():
            if channel is None:
                continue
            numbers = [span.number for span in spans]
            if recording.rank == channel.dst:
                # A receive from any source was numbered at its end, but is served in its turn.
                spans.sort(key=lambda span: span.start)
                numbers = sorted(number - shifts.get(channel, 0) for number in numbers)
            for number, span in zip(numbers, spans, strict=True):
                found[channel, number].append((recording.rank, span))
    return list(found.values())


def _shifts(ranks: Mapping[int, Recording]) -> dict[MessageChannel, int]:
    """How many more sends than receives each channel had from earlier cells.

    Collectives need none: a cell that leaves their counts uneven is ended with a verdict.
    """
    routes: dict[MessageChannel, list[MessageChannel]] = defaultdict(list)
    for recording in ranks.values():
        for channel in recording.posts:
            if channel.src == recording.rank != channel.dst and channel.dst in ranks:
                routes[channel.route].append(channel)
    shifts = {}
    for route, channels in routes.items():
        sender, receiver = (ranks[rank] for rank in (route.src, route.dst) if rank is not None)
        before = sender.earlier_posts.get(route), receiver.earlier_posts.get(route)
        surplus = 0 if before[0] is None or before[1] is None else before[0] - before[1]
        if channels == [route]:  # NCCL has no tags, and its send may end before the receive begins
            shifts[route] = surplus
            continue
        # Earlier cells' tags are not known, so the channels that leave least doubt go first.
        bounds = {channel: _bounds(channel, sender, receiver) for channel in channels}
        for channel in sorted(channels, key=lambda each: bounds[each][1] - bounds[each][0]):
            least, most = bounds[channel]
            shifts[channel] = max(least, min(surplus, most))
            surplus -= shifts[channel]
    return shifts


def _bounds(channel: MessageChannel, sender: Recording, receiver: Recording) -> tuple[int, int]:
    """Over gloo, neither a send nor a receive ends before its partner has begun."""
    sends, receives = sender.posts[channel], receiver.posts.get(channel, Posts())
    return (
        receives.last_ended - sends.begun,
        receives.begun + receiver.unknown_senders - sends.last_ended,
    )
