"""A trace in Chrome's JSON format, which Perfetto opens."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbdist.timings.files import FORMAT
from nbdist.timings.tracing.recording import Recording, Span


def events(recordings: Sequence[Recording], hosts: Mapping[int, str]) -> dict[str, Any]:
    # Threads and processes share their ids, and only the cell's track may have its process's.
    tids = itertools.count(max(hosts) + 2)
    return {
        "format": FORMAT,
        "kind": "trace",
        "displayTimeUnit": "ms",
        "traceEvents": [
            event for each in recordings for event in _of_rank(each, hosts[each.rank], tids)
        ],
    }


def _of_rank(recording: Recording, host: str, tids: Iterator[int]) -> Iterator[dict[str, Any]]:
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
