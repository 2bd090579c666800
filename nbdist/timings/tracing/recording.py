"""What one rank records of a traced cell. Times are seconds on that rank's clock."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nbdist.timings.tracing.activity import Activity

EARLIER_CALL = "wait"  # in place of the operation, for one that an earlier cell began


class CallSite(NamedTuple):
    """An operation, and the user's line that began it."""

    op: str
    file: str
    line: int

    @property
    def place(self) -> str:
        name = os.path.basename(self.file).strip("<>") or "a library"
        return f"{name}, line {self.line}" if self.line else name


class MessageChannel(NamedTuple):
    """Its ranks begin their calls in one order: a group's collectives, or the sends of one tag."""

    group: str  # with the type of the device
    src: int | None = None
    dst: int | None = None
    tag: int | None = None

    @property
    def route(self) -> MessageChannel:
        """For all tags."""
        return self._replace(tag=None)


@dataclass
class Posts:
    """A rank's calls on one channel in this cell, which are numbered from 1."""

    begun: int = 0
    last_ended: int = 0
    members: int = 2  # the ranks that take part in each


class Span(NamedTuple):
    origin: CallSite
    bytes: int
    start: float
    waits_from: float  # when wait() was called, for an asynchronous call; otherwise its start
    end: float
    channel: MessageChannel | None  # None if it is not known who takes part
    number: int  # on its channel
    first: bool = False  # from its origin
    backward: int = 0  # the backward pass that went on beside it, as with a bucket of DDP's

    @property
    def peer(self) -> int | None:
        """Of a send or a receive."""
        if self.channel is None:
            return None
        return self.channel.dst if self.origin.op == "send" else self.channel.src


@dataclass
class Total:
    """Of all the calls from one origin, kept or not."""

    source: str
    calls: int = 0
    bytes: int = 0
    first_s: float | None = None
    later_calls: int = 0
    later_s: float = 0.0
    longest_s: float = 0.0  # of the later ones


@dataclass(frozen=True)
class Recording:
    rank: int
    began: float
    ended: float
    totals: Mapping[CallSite, Total] = field(default_factory=dict)
    spans: Sequence[Span] = ()  # the first and the last of a long cell
    left_out: int = 0
    gap: tuple[float, float] | None = None  # when those were made
    unfinished: int = 0  # calls whose end was not seen
    sent: Mapping[int, int] = field(default_factory=dict)  # bytes by peer, in sends
    shared: Mapping[int, int] = field(default_factory=dict)  # and in collectives
    posts: Mapping[MessageChannel, Posts] = field(default_factory=dict)
    # By route, where known.
    earlier_posts: Mapping[MessageChannel, int] = field(default_factory=dict)
    unknown_senders: int = 0  # receives from any source, where it was not seen which
    activity: Activity | None = None  # under --profile


@dataclass(frozen=True)
class ClockReading:
    """How far one node's clock is ahead of the first node's."""

    at: float  # on the node's own clock
    ahead: float
    error: float  # at most


def aligned(recording: Recording, readings: Sequence[ClockReading], zero: float = 0.0) -> Recording:
    """On the first node's clock, less `zero`. Two readings give the drift as well."""
    first, last = (readings[0], readings[-1]) if readings else (ClockReading(0, 0, 0),) * 2
    drift = (last.ahead - first.ahead) / (last.at - first.at) if last.at > first.at else 0.0

    def moved(time: float) -> float:
        return time - first.ahead - drift * (time - first.at) - zero

    spans = [
        span._replace(
            start=moved(span.start), waits_from=moved(span.waits_from), end=moved(span.end)
        )
        for span in recording.spans
    ]
    gap = recording.gap and (moved(recording.gap[0]), moved(recording.gap[1]))
    began, ended = moved(recording.began), moved(recording.ended)
    if activity := recording.activity:
        activity = replace(activity, pace=activity.pace * (1 - drift))
    return replace(recording, began=began, ended=ended, spans=spans, gap=gap, activity=activity)
