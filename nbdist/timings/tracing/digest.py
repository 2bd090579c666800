"""On a rank: makes the profiler's events into a bounded Activity."""

import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from nbdist.options.json_file import showable
from nbdist.text.table import group_by
from nbdist.timings.tracing import intervals, stragglers
from nbdist.timings.tracing.activity import (
    COMMUNICATION,
    CPU,
    GPU,
    OPERATOR,
    RANGE,
    SLICE,
    WAIT,
    Activity,
    Interval,
    Label,
    OperatorTotal,
)
from nbdist.timings.tracing.recording import Recording

_MOST_TOTALS = 200  # for each device, and as many for ranges
_LONGEST_NAME = 200
_COMMUNICATES = re.compile(
    r"_?c10d(_functional\w*)?::|_dtensor::shard_dim_alltoall|(gloo|nccl2?):|record_param_comms$"
    rf"|(void )?[nr]ccl\w*Kernel|{re.escape(WAIT)}$"
)
_OF_THE_DRIVER = re.compile("(cuda|cu|hip)[A-Z]")
_OF_THE_PROFILER = ("profiler::_record_function", "[memory]", "[OutOfMemory]")


@dataclass(slots=True)
class _ProfiledEvent:
    label: Label
    start: int  # in ns, from the cell's start
    end: int
    device: str
    thread: int  # or stream
    is_async: bool
    id: int  # an operator's own; for a kernel, that of the operator that launched it
    lane: int = 0
    is_outermost: bool = True  # of those with its name. A subclass or a mode dispatches anew.


@dataclass(frozen=True)
class ProfilerRun:
    """How the profiler ran. Times are on the rank's clock."""

    epoch_ns: int  # the profiler's clock, less the rank's
    main_thread: int
    on_gpu: bool = False
    cut_at: float | None = None
    limit: str = ""
    failed_waits: Sequence[Interval] = ()


def digest(
    kineto: Iterable[Any], run: ProfilerRun, recording: Recording, most_slices: int
) -> Activity:
    began, cut_at, limit = recording.began, run.cut_at, run.limit
    if recording.gap and (cut_at is None or recording.gap[0] < cut_at):
        cut_at = recording.gap[0]
        limit = f"it keeps a rank's first {len(recording.spans) // 2:,} calls to its peers"
    events = list(_read(kineto, run.epoch_ns + round(began * 1e9), _ns(recording.ended - began)))
    last = max((each.end for each in events if each.device == GPU), default=0) / 1e9
    seconds = max(recording.ended - began, last) if cut_at is None else max(0.0, cut_at - began)
    covered = _ns(seconds)
    events = [each for each in events if each.start < covered]
    for each in events:
        each.end = min(each.end, covered)
    events.sort(key=lambda each: (each.start, -each.end))

    own = [piece for lane in _lanes(events) for piece in _own_time(lane)]
    kernels = [each for each in events if each.device == GPU]
    failed = [(start - began, end - began) for start, end in run.failed_waits]
    spans = stragglers.buckets_deferred(recording).spans
    in_calls = intervals.union([*failed, *((s.waits_from - began, s.end - began) for s in spans)])
    in_calls = intervals.within(in_calls, [(0.0, seconds)])
    computing = _computing([(k, k.start, k.end) for k in kernels] or own, run.main_thread)
    if lacks_gpu_time := run.on_gpu and not kernels:
        # An operator such as item() may be waiting for the GPU, which is in a call.
        computing = intervals.outside(computing, in_calls)
    blocked = intervals.outside(in_calls, computing)

    totals = {CPU: _cpu_totals(events, own), GPU: _gpu_totals(events, kernels)}
    kept = {device: _largest(each) for device, each in totals.items() if each}
    activity = Activity(
        seconds,
        limit,
        compute_s=intervals.length(computing),
        blocked_s=intervals.length(blocked),
        blocked=sorted(heapq.nlargest(most_slices, blocked, key=lambda each: each[1] - each[0])),
        failed_waits=failed,
        totals=kept,
        has_all_totals=all(len(each) == len(totals[device]) for device, each in kept.items()),
        lacks_gpu_time=lacks_gpu_time,
    )
    return _with_slices(activity, events, run.main_thread, most_slices)


def _ns(seconds: float) -> int:
    return round(seconds * 1e9)


def _read(kineto: Iterable[Any], zero: int, cell_end: int) -> Iterator[_ProfiledEvent]:
    """`kineto` has torch's KinetoEvents. Its own parser takes many times as long."""

    @cache
    def label_of(name: str, is_range: bool) -> Label:
        is_range |= name.endswith("(dynamo_timed)")  # compiling is no compute
        kind = COMMUNICATION if _COMMUNICATES.match(name) else RANGE if is_range else OPERATOR
        return Label(showable(name[:_LONGEST_NAME]), kind)

    device_of = cache(lambda device_type: CPU if device_type.name == CPU else GPU)
    for event in kineto:
        try:
            name = event.name()
        except UnicodeDecodeError:
            continue
        start, end = event.start_ns() - zero, event.end_ns() - zero
        device, is_range = device_of(event.device_type()), event.is_user_annotation()
        if not 0 <= start <= end or name.startswith(_OF_THE_PROFILER) or event.is_hidden_event():
            continue
        if device == CPU and start < cell_end:
            end = min(end, cell_end)  # one that is left open lasts until the profiler stops
            link = 0 if _OF_THE_DRIVER.match(name) else event.correlation_id()  # CUPTI's own ids
        elif device == GPU and not is_range:  # ranges are drawn again over their kernels
            link = event.linked_correlation_id()
        else:
            continue
        thread, is_async = event.device_resource_id(), device == CPU and event.is_async()
        yield _ProfiledEvent(label_of(name, is_range), start, end, device, thread, is_async, link)


def _lanes(events: Sequence[_ProfiledEvent]) -> Iterator[list[_ProfiledEvent]]:
    """Parts each thread's events, which are in order, so that those of one lane nest."""
    for of_thread in group_by(events, lambda each: (each.device, each.thread)).values():
        stacks: list[list[_ProfiledEvent]] = [[]]
        for event in of_thread:
            lane = int(event.is_async)
            while lane < len(stacks) and not _fits(event, stacks[lane]):
                lane += 1
            if lane == len(stacks):
                stacks.append([])
            stacks[lane].append(event)
            event.lane = lane
        if of_thread[0].device == CPU:
            yield from group_by(of_thread, lambda each: each.lane).values()


def _fits(event: _ProfiledEvent, stack: list[_ProfiledEvent]) -> bool:
    while stack and stack[-1].end <= event.start:
        stack.pop()
    if not stack:
        return True
    return event.end <= stack[-1].end and not (event.is_async or stack[-1].is_async)


_Piece = tuple[_ProfiledEvent, int, int]


def _own_time(lane: Sequence[_ProfiledEvent]) -> Iterator[_Piece]:
    """The pieces of time in which each event was the innermost."""
    stack: list[_ProfiledEvent] = []
    open_labels: Counter[Label] = Counter()
    now = 0
    for event in (*lane, None):
        while stack and (event is None or stack[-1].end <= event.start):
            ended = stack.pop()
            open_labels[ended.label] -= 1
            yield ended, now, ended.end
            now = ended.end
        if event:
            if stack:
                yield stack[-1], now, event.start
            event.is_outermost, now = not open_labels[event.label], event.start
            open_labels[event.label] += 1
            stack.append(event)


def _computing(pieces: Sequence[_Piece], main_thread: int) -> list[Interval]:
    # gloo's threads copy and sum with torch's operators.
    of_gloo = {e.thread for e, _, _ in pieces if e.is_async and e.label.kind == COMMUNICATION}
    of_gloo.discard(main_thread)
    return intervals.union(
        (start / 1e9, end / 1e9)
        for event, start, end in pieces
        if event.label.kind == OPERATOR and event.thread not in of_gloo
    )


_Totals = dict[Label, OperatorTotal]


def _cpu_totals(events: Sequence[_ProfiledEvent], own: Sequence[_Piece]) -> _Totals:
    # The collective's own row has the time of the wait for it.
    counted = [e for e in events if e.device == CPU and e.is_outermost and e.label.name != WAIT]
    calls = Counter(each.label for each in counted)
    times: dict[Label, int] = defaultdict(int)
    for event, start, end in own:
        times[event.label] += end - start
    seconds = {label: total / 1e9 for label, total in times.items()}
    # Calls in flight together, as DDP's buckets are, count once.
    whole = (each for each in counted if each.is_async or each.label.kind == RANGE)
    for label, same in group_by(whole, lambda each: each.label).items():
        seconds[label] = _seconds_in(same)
    return {label: OperatorTotal(count, seconds[label]) for label, count in calls.items()}


def _seconds_in(events: Iterable[_ProfiledEvent]) -> float:
    return intervals.length(intervals.union((each.start, each.end) for each in events)) / 1e9


def _gpu_totals(events: Sequence[_ProfiledEvent], kernels: Sequence[_ProfiledEvent]) -> _Totals:
    """By the operator that launched them. NCCL's and a CUDA graph's go by their own names."""
    launchers = {e.id: e.label for e in events if e.device == CPU and e.label.kind == OPERATOR}
    launchers.pop(0, None)

    def label_of(kernel: _ProfiledEvent) -> Label:
        is_nccls = kernel.label.kind == COMMUNICATION
        return kernel.label if is_nccls else launchers.get(kernel.id, kernel.label)

    return {
        label: OperatorTotal(len(own), _seconds_in(own))
        for label, own in group_by(kernels, label_of).items()
    }


def _largest(totals: _Totals) -> _Totals:
    ranked = sorted(totals, key=lambda label: -totals[label].seconds)
    classes = group_by(ranked, lambda label: label.kind == RANGE).values()
    return {label: totals[label] for each in classes for label in each[:_MOST_TOTALS]}


def _with_slices(
    activity: Activity, events: Sequence[_ProfiledEvent], main_thread: int, most: int
) -> Activity:
    """An event is no longer than the one around it, so the longest keep their nesting."""
    longest = sorted(range(len(events)), key=lambda index: events[index].start - events[index].end)
    labels: dict[Label, int] = {}
    tracks: dict[tuple[str, int, int], int] = {}
    slices = b"".join(
        SLICE.pack(
            event.start,
            event.end,
            labels.setdefault(event.label, len(labels)),
            tracks.setdefault((event.device, event.thread, event.lane), len(tracks)),
        )
        for event in map(events.__getitem__, sorted(longest[:most]))
    )
    names = [
        f"GPU stream {thread}"
        if device == GPU
        else f"operators, {'main thread' if thread == main_thread else f'thread {thread}'}"
        for device, thread, _ in tracks
    ]
    left_out = max(0, len(events) - most)
    return replace(activity, labels=list(labels), tracks=names, slices=slices, left_out=left_out)
