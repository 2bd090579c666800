"""Profiles from made-up events, and checks of what is shown and saved."""

import enum
from collections import defaultdict
from dataclasses import dataclass, replace

from nbdist.timings.tracing import breakdown, digest
from nbdist.timings.tracing.activity import PeakMemory
from nbdist.timings.tracing.recording import CallSite, MessageChannel, Posts, Recording, Span
from nbdist.timings.tracing.trace import Trace

DeviceType = enum.Enum("DeviceType", "CPU CUDA")
EPOCH_NS = 1_800_000_000 * 10**9
MAIN_THREAD = 100
WORLD = MessageChannel("world")


@dataclass
class Kineto:
    """Has the methods of torch's KinetoEvent (torch/csrc/autograd/profiler_kineto.cpp)."""

    title: str
    start: float
    end: float
    resource: int = MAIN_THREAD  # a thread, or a stream
    on_gpu: bool = False
    annotation: bool = False
    overlaps: bool = False
    id: int = 0
    link: int = 0

    def __getattr__(self, method):
        answers = {
            "name": self.title,
            "start_ns": EPOCH_NS + round(self.start * 1e9),
            "end_ns": EPOCH_NS + round(self.end * 1e9),
            "device_type": DeviceType.CUDA if self.on_gpu else DeviceType.CPU,
            "device_resource_id": self.resource,
            "is_user_annotation": self.annotation,
            "is_async": self.overlaps,
            "is_hidden_event": False,
            "correlation_id": self.id,
            "linked_correlation_id": self.link,
        }
        return lambda: answers[method]


def recorded(rank, seconds, events, calls=(), size=2, most_slices=1000, **run):
    """`calls` has the start and end of each all_reduce."""
    origin = CallSite("all_reduce", "<cell 1>", 3)
    spans = [Span(origin, 4, a, a, b, WORLD, number) for number, (a, b) in enumerate(calls, 1)]
    posts = {WORLD: Posts(len(calls), len(calls), size)} if calls else {}
    recording = Recording(rank, 0.0, seconds, spans=spans, posts=posts)
    run = digest.ProfilerRun(EPOCH_NS, MAIN_THREAD, **run)
    activity = digest.digest(events, run, recording, most_slices)
    memory = PeakMemory(10**9 + rank * 10**6, 4 * 10**9 if run.on_gpu else None)
    return replace(recording, activity=replace(activity, memory=memory))


def merged(recordings):
    trace = Trace(recordings, {each.rank: "host" for each in recordings})
    return breakdown.with_profile(trace, {})


def with_a_straggler(size, late):
    def one(rank):
        busy = 0.8 if rank == late else 0.4 + rank % 5 / 100
        events = [
            Kineto("aten::mm", 0.1, busy),
            Kineto("gloo:all_reduce", busy, 1, 7, overlaps=True),
        ]
        return recorded(rank, 1.0, events, [(busy, 1.0)], size)

    return merged([one(rank) for rank in range(size)])


def words(result):
    """Its text, without the breaks of lines."""
    return " ".join(repr(result).split())


def assert_slices_nest(events):
    """The Trace Event format's rule for each track, which must also have a name."""
    named = {(each["pid"], each["tid"]) for each in events if each["name"] == "thread_name"}
    ends = defaultdict(list)
    for each in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        start, length = round(each["ts"] * 1000), round(each["dur"] * 1000)
        open_ends = ends[each["pid"], each["tid"]]
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        assert length >= 0 and all(start + length <= end for end in open_ends[-1:]), each
        open_ends.append(start + length)
    assert set(ends) == named
