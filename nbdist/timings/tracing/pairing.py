"""Which calls of a traced cell, on different ranks, belong together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from nbdist.timings.tracing.recording import MessageChannel, Posts, Recording, Span

Partners = list[tuple[int, Span]]  # each with its rank


def partners(recordings: Sequence[Recording]) -> list[Partners]:
    """The members of each collective, and each send with its receive."""
    shifts = _shifts({recording.rank: recording for recording in recordings})
    found: dict[tuple[MessageChannel, int], Partners] = defaultdict(list)
    for recording in recordings:
        by_channel: dict[MessageChannel, list[Span]] = defaultdict(list)
        for span in recording.spans:
            if span.channel:
                by_channel[span.channel].append(span)
        for channel, spans in by_channel.items():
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
