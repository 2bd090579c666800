"""Keeps a traced cell's calls in bounded memory. The totals count every call all the same."""

from __future__ import annotations

import itertools
import linecache
import threading
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import torch

from nbdist.rank.timings.clocks import Clock, Stamp
from nbdist.timings.tracing.recording import CallSite, MessageChannel, Posts, Recording, Span, Total

_MOST_ORIGINS = 1000
_MOST_OPEN = 10_000
_GPU_PATIENCE_S = 10.0


@dataclass(eq=False)
class _TracedCall:
    origin: CallSite
    size: int
    device: torch.device
    first: bool
    start: Stamp
    channel: MessageChannel | None = None
    number: int = 0
    backward: int = 0
    waits_from: Stamp = None
    end: Stamp = None


class TraceLog:
    """Calls begin and end on any thread. Each is known by the id that `begin` gives."""

    def __init__(self, rank: int, most_spans: int) -> None:
        self.sent: Counter[int] = Counter()
        self.shared: Counter[int] = Counter()
        self.earlier_posts: dict[MessageChannel, int] = {}
        self.unknown_senders = 0
        self.began = self.ended = time.perf_counter()
        self._rank = rank
        self._clock = Clock()
        self._lock = threading.RLock()
        self._ids = itertools.count()
        self._posts: dict[MessageChannel, Posts] = defaultdict(Posts)
        self._totals: dict[CallSite, Total] = {}
        self._open: dict[int, _TracedCall] = {}
        self._queued: deque[_TracedCall] = deque()  # ended, though perhaps not yet on the GPU
        self._half = most_spans // 2
        self._earliest: list[Span] = []
        self._latest: deque[Span] = deque(maxlen=self._half)
        self._timed = 0

    def begin(self, origin: CallSite, size: int, device: torch.device, backward: int = 0) -> int:
        with self._lock:
            if origin not in self._totals and len(self._totals) >= _MOST_ORIGINS:
                origin = CallSite(origin.op, "other lines", 0)
            if origin not in self._totals:
                self._totals[origin] = Total(linecache.getline(origin.file, origin.line).strip())
            total = self._totals[origin]
            total.calls += 1
            total.bytes += size
            if len(self._open) >= _MOST_OPEN:
                self._give_up_on(next(iter(self._open)))
            call_id, first, start = next(self._ids), total.calls == 1, self._clock.stamp(device)
            self._open[call_id] = _TracedCall(origin, size, device, first, start, backward=backward)
            return call_id

    def place(self, call_id: int, channel: MessageChannel, members: int = 2) -> None:
        """Make the call the next one on a channel."""
        with self._lock:
            posts = self._posts[channel]
            posts.begun, posts.members = posts.begun + 1, members
            if call := self._open.get(call_id):
                call.channel, call.number = channel, posts.begun

    def wait_begins(self, call_id: int) -> None:
        if (call := self._open.get(call_id)) and call.waits_from is None:
            call.waits_from, call.backward = self._clock.stamp(call.device), 0

    def arrived(self, call_id: int) -> None:
        """The call has ended, but its `wait` may be yet to come."""
        with self._lock:
            if (call := self._open.get(call_id)) and call.end is None:
                call.end = self._clock.stamp(call.device)

    def end(self, call_id: int) -> None:
        """Only the first end of a call counts."""
        with self._lock:
            if call := self._open.pop(call_id, None):
                call.end = self._clock.stamp(call.device) if call.end is None else call.end
                if call.channel:
                    posts = self._posts[call.channel]
                    posts.last_ended = max(posts.last_ended, call.number)
                self._queued.append(call)
                self._settle()
                if len(self._queued) > _MOST_OPEN:
                    self._queued.popleft()

    def recording(self) -> Recording:
        with self._lock:
            for call_id in list(self._open):
                self._give_up_on(call_id)
        deadline = time.monotonic() + _GPU_PATIENCE_S
        while self._queued and time.monotonic() < deadline:
            with self._lock:
                self._settle()
            time.sleep(0.001)
        with self._lock:
            spans = [*self._earliest, *self._latest]
            left_out = self._timed - len(spans)
            return Recording(
                rank=self._rank,
                began=self.began,
                ended=max([self.ended, *(span.end for span in spans)]),
                totals=self._totals,
                spans=spans,
                left_out=left_out,
                gap=(self._earliest[-1].end, self._latest[0].start) if left_out else None,
                unfinished=sum(total.calls for total in self._totals.values()) - self._timed,
                sent=+self.sent,
                shared=+self.shared,
                posts=dict(self._posts),
                earlier_posts=self.earlier_posts,
                unknown_senders=self.unknown_senders,
            )

    def _give_up_on(self, call_id: int) -> None:
        if self._open[call_id].end is None:
            del self._open[call_id]
        else:
            self.end(call_id)

    def _settle(self) -> None:
        while self._queued:
            call = self._queued[0]
            stamps = (
                call.start,
                call.start if call.waits_from is None else call.waits_from,
                call.end,
            )
            if not all(map(self._clock.has_passed, stamps)):
                return
            self._queued.popleft()
            start, waits_from, end = (self._clock.read(stamp, call.device) for stamp in stamps)
            end = max(start, end)
            total = self._totals[call.origin]
            if call.first:
                total.first_s = end - start
            else:
                total.later_calls += 1
                total.later_s += end - start
                total.longest_s = max(total.longest_s, end - start)
            span = Span(
                call.origin,
                call.size,
                start,
                waits_from,
                end,
                call.channel,
                call.number,
                call.first,
                call.backward,
            )
            (self._earliest if self._timed < self._half else self._latest).append(span)
            self._timed += 1
