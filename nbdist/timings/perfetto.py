"""A trace in Chrome's JSON format, which Perfetto opens."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbdist.timings.recording import Recording
from nbdist.timings.stored import FORMAT


def events(recordings: Sequence[Recording], hosts: Mapping[int, str]) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "kind": "trace",
        "displayTimeUnit": "ms",
        "traceEvents": [event for each in recordings for event in _of_rank(each, hosts[each.rank])],
    }


def _of_rank(recording: Recording, host: str) -> Iterator[dict[str, Any]]:
    rank = recording.rank
    pid = rank + 1  # Perfetto takes 0 for the idle process

    def stretch(name: str, start: float, end: float, lane: int, **args: Any) -> dict[str, Any]:
        times = {"ts": round(start * 1e6, 3), "dur": round((end - start) * 1e6, 3)}
        return {"name": name, "ph": "X", "pid": pid, "tid": lane + 1, **times, "args": args}

    yield {
        "name": "process_name",
        "ph": "M",
        "pid": pid,
        "args": {"name": f"rank {rank} on {host}"},
    }
    yield {"name": "process_sort_index", "ph": "M", "pid": pid, "args": {"sort_index": rank}}
    yield stretch("cell", recording.began, recording.ended, 0, rank=rank)
    if recording.gap and recording.gap[0] < recording.gap[1]:
        yield stretch("calls not kept", *recording.gap, 0, calls=recording.left_out)
    # Slices on one track must nest, so calls that overlap get tracks of their own.
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for span in sorted(recording.spans, key=lambda span: span.start):
        while busy and busy[0][0] < span.start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy) + 1
        heapq.heappush(busy, (span.end, lane))
        op, file, line = span.origin
        peer = {} if span.peer is None else {"peer": span.peer}
        yield stretch(
            op,
            span.start,
            span.end,
            lane,
            rank=rank,
            bytes=span.bytes,
            file=file,
            line=line,
            **peer,
        )
