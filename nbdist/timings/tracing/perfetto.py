"""Recordings as events of Chrome's trace format, which Perfetto opens."""

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbdist.timings.tracing.activity import SLICE
from nbdist.timings.tracing.recording import Recording, Span


def events(recordings: Sequence[Recording], hosts: Mapping[int, str]) -> list[dict[str, Any]]:
    # Threads and processes share their ids, and only the cell's track may have its process's.
    tids = itertools.count(max(hosts) + 2)
    return [event for own in recordings for event in _events_of(own, hosts[own.rank], tids)]


def _events_of(recording: Recording, host: str, tids: Iterator[int]) -> Iterator[dict[str, Any]]:
    rank = recording.rank
    pid = rank + 1  # Perfetto takes 0 for the idle process

    def label(what: str, name: str, **ids: int) -> dict[str, Any]:
        args = {"name": f"{name}, id"}  # Perfetto appends the number
        return {"name": f"{what}_name", "ph": "M", "pid": pid, **ids, "args": args}

    def stretch(name: str, start: float, end: float, tid: int, **args: Any) -> dict[str, Any]:
        times = {"ts": round(start * 1e6, 3), "dur": round((end - start) * 1e6, 3)}
        return {"name": name, "ph": "X", "pid": pid, "tid": tid, **times, "args": args}

    yield label("process", f"rank {rank} on {host}")
    yield {"name": "process_sort_index", "ph": "M", "pid": pid, "args": {"sort_index": rank}}
    yield label("thread", "cell", tid=pid)
    yield stretch("cell", recording.began, recording.ended, pid, rank=rank)
    if recording.gap and recording.gap[0] < recording.gap[1]:
        yield stretch("calls not kept", *recording.gap, pid, calls=recording.left_out)
    for track, tid in zip(_tracks(recording.spans), tids, strict=False):
        yield label("thread", "calls", tid=tid)
        for span in track:
            op, file, line = span.origin
            args = {"rank": rank, "bytes": span.bytes, "file": file, "line": line}
            peer = {} if span.peer is None else {"peer": span.peer}
            yield stretch(op, span.start, span.end, tid, **args, **peer)
    if not (activity := recording.activity):
        return
    own_tids = [next(tids) for _ in activity.tracks]
    for name, tid in zip(activity.tracks, own_tids, strict=True):
        yield label("thread", name, tid=tid)
    began = round(recording.began * 1e9)
    for start, end, place, lane in SLICE.iter_unpack(activity.slices):
        # In whole ns, or rounding could make an operator outlast the one around it.
        start, end = round(start * activity.pace), round(end * activity.pace)
        name, kind = activity.labels[place]
        times = {"ts": (began + start) / 1e3, "dur": (end - start) / 1e3}
        where = {"pid": pid, "tid": own_tids[lane], "args": {"rank": rank}}
        yield {"name": name, "cat": kind, "ph": "X", **times, **where}


def _tracks(spans: Sequence[Span]) -> list[list[Span]]:
    """Slices on one track must nest, so calls that overlap get tracks of their own."""
    tracks: list[list[Span]] = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for span in sorted(spans, key=lambda span: span.start):
        while busy and busy[0][0] < span.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if not free:
            free.append(len(tracks))
            tracks.append([])
        place = heapq.heappop(free)
        heapq.heappush(busy, (span.end, place))
        tracks[place].append(span)
    return tracks
