"""Reads the time on the CPU and the GPU, and compares two nodes' clocks."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import torch

from nbdist.rank.timings.benchmark_group import BenchmarkGroup, run_step
from nbdist.timings.step_spec import StepSpec
from nbdist.timings.tracing.recording import ClockReading

Stamp = Any  # a time, or a CUDA event that will have one

_EXCHANGES = 24


def compare(spec: StepSpec) -> ClockReading:
    """Cristian's method, from the quickest round trip. The first member's answer counts."""

    def exchange(bench: BenchmarkGroup) -> ClockReading:
        bench.connect("cpu")
        message = torch.zeros(1, dtype=torch.float64, device="cpu")
        send = partial(bench.group.send, [message], 1 - bench.rank, 0)
        receive = partial(bench.group.recv, [message], 1 - bench.rank, 0)
        readings = []
        for _ in range(_EXCHANGES):
            asked = time.perf_counter()
            if bench.rank == 0:
                send().wait()
                receive().wait()
            else:
                receive().wait()
                message.fill_(time.perf_counter())
                send().wait()
            half = (time.perf_counter() - asked) / 2
            readings.append(ClockReading(asked + half, asked + half - message.item(), half))
        return min(readings, key=lambda reading: reading.error)

    return run_step(spec, exchange)


class Clock:
    """A CUDA call returns before it is done, so events on its stream tell when it ran."""

    def __init__(self) -> None:
        self._anchors: dict[torch.device, tuple[Any, float]] = {}

    def stamp(self, device: torch.device) -> Stamp:
        if device.type != "cuda":
            return time.perf_counter()
        if device not in self._anchors:
            # On a stream of its own, so as not to wait for the user's work.
            anchor = torch.cuda.Stream(device).record_event(torch.cuda.Event(enable_timing=True))
            anchor.synchronize()
            self._anchors[device] = anchor, time.perf_counter()
        return torch.cuda.current_stream(device).record_event(torch.cuda.Event(enable_timing=True))

    def has_passed(self, stamp: Stamp) -> bool:
        return isinstance(stamp, float) or bool(stamp.query())

    def read(self, stamp: Stamp, device: torch.device) -> float:
        if isinstance(stamp, float):
            return stamp
        anchor, at = self._anchors[device]
        elapsed: float = anchor.elapsed_time(stamp) / 1000
        if elapsed > 1:  # CUDA gives a float32, which is coarse over a long time
            self._anchors[device] = stamp, at + elapsed
        return at + elapsed
