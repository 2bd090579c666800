"""--profile: runs torch's profiler around a cell, inside bounds, beside the tracer.

The profiler only pauses when the cell ends. It is read in `collect`, after any heal, where a GPU
that is stuck cannot hold up the cell's verdict.
"""

from __future__ import annotations

import ctypes
import gc
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.profiler import ProfilerActivity, supported_activities

from nbdist.identity import context
from nbdist.rank.c10d import hooks, silence, torch_private
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.native import cuda_threads, symbols
from nbdist.rank.timings import peaks, profiled_calls, tracer
from nbdist.system import cgroups
from nbdist.timings.tracing import digest
from nbdist.timings.tracing.activity import PeakMemory
from nbdist.timings.tracing.recording import Recording

MOST_EVENTS = 200_000

_FEWEST_EVENTS = 10_000
_BYTES_TO_READ_ONE = 2_500
_SHARE_OF_MEMORY = 0.5  # of what the node has free
_MOST_CPU_S = 2.0  # where events cannot be counted
_POLL_S = 0.02
_GPU_PATIENCE_S = 10.0
_USERS_OWN = "torch.profiler was in use, and a process can run only one profiler"

_latest: list[_ProfiledCell] = []


@contextmanager
def profiling() -> Iterator[None]:
    """The hook around a cell. `collect` gives its recording, even if the cell fails."""
    discard()
    profiled_calls.await_earlier()
    with torch_private.needed_for("--profile"):
        _install()
        cell = _ProfiledCell()
        subscription = cell.calls.subscribe()
    with subscription:
        cell.start()
        _latest.append(cell)
        try:
            yield
        finally:
            cell.end()


def collect(most_slices: int) -> Recording | None:
    recording = tracer.collect()
    was_collecting = gc.isenabled()
    gc.disable()  # it would go through the events again and again
    try:
        return _latest[0].add_to(recording, most_slices) if _latest and recording else None
    finally:
        discard()
        if was_collecting:
            gc.enable()
        with suppress(AttributeError):  # or glibc keeps their memory, and the next peak has it
            ctypes.CDLL(None).malloc_trim(0)


def discard() -> None:
    while _latest:
        _latest.pop().stop()


@cache
def _install() -> None:
    for start in torch_private.PROFILER_STARTS:
        hooks.wrap(*start, _give_way)
    os.register_at_fork(after_in_child=_leave_out_child)


def _give_way(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A second profiler would take the first one's events, or crash."""
    for cell in _latest:
        cell.cut(_USERS_OWN)
        cell.stop()
    return original(*args, **kwargs)


def _leave_out_child() -> None:
    """A data loader's worker would fill its copy of the profiler, which nobody reads."""
    if _latest:
        _latest.clear()
        torch_private.show_to_profiler(False)


class _ProfiledCell:
    def __init__(self) -> None:
        self._device = context().device
        self._on_gpu = self._device.type == "cuda"
        self._with_kernels = (
            self._on_gpu
            and ProfilerActivity.CUDA in supported_activities()
            and cuda_threads.can_be_profiled()
        )
        self._profiler = torch.autograd.profiler.profile(
            use_kineto=True,
            use_device="cuda" if self._with_kernels else None,
            experimental_config=torch_private.on_all_threads(),
        )
        self._is_taken = torch_private.is_profiling()
        self._running = False
        self._ended = threading.Event()
        self._lock = threading.RLock()
        self.calls = profiled_calls.ProfiledCalls(lambda: not self._run.limit)
        self._memory = PeakMemory()
        self._peaks = peaks.Peaks(self._device)
        epoch_ns = time.time_ns() - time.perf_counter_ns()
        self._run = digest.ProfilerRun(epoch_ns, threading.get_native_id(), self._on_gpu)

    def start(self) -> None:
        if self._is_taken:
            self.cut(_USERS_OWN)
            return
        is_full = _limit()
        with silence.briefly():
            self._profiler.__enter__()
        self._running = True
        cuda_threads.start(lambda: self._watch(is_full))

    def _watch(self, is_full: Callable[[], str]) -> None:
        while not self._ended.wait(_POLL_S) and not self._run.limit:
            if limit := is_full():
                self.cut(limit)
                self._pause()
                if self._with_kernels and not self._ended.is_set():
                    # It waits for the GPU, so it holds no lock. With all three, torch is silent.
                    every = [ProfilerActivity.CPU, ProfilerActivity.CUDA, ProfilerActivity.XPU]
                    self._profiler.toggle_collection_dynamic(False, every)

    def cut(self, limit: str) -> None:
        with self._lock:
            if not (self._run.limit or self._ended.is_set()):
                self._run = replace(self._run, cut_at=time.perf_counter(), limit=limit)

    def _pause(self) -> None:
        with self._lock, silence.briefly():
            if self._running:
                self._profiler.toggle_collection_dynamic(False, [ProfilerActivity.CPU])

    def end(self) -> None:
        self._ended.set()
        self._pause()
        self._memory = self._peaks.read()

    def stop(self) -> None:
        with self._lock:
            if self._running:
                self._pause()
                self._running = False
                # Or it would wait for all streams, and so for a receive that the cell left open.
                self._profiler.use_device = None
                with silence.briefly():
                    self._profiler.__exit__(None, None, None)

    def add_to(self, recording: Recording, most_slices: int) -> Recording:
        if self._with_kernels and not self._run.limit and not self._gpu_finishes():
            limit = f"the GPU had not finished {_GPU_PATIENCE_S:g} s after the cell"
            self._run = replace(self._run, limit=limit)
        self.stop()
        results = self._profiler.kineto_results
        run = replace(self._run, failed_waits=list(self.calls.failed_waits))
        activity = digest.digest(results.events() if results else (), run, recording, most_slices)
        return replace(recording, activity=replace(activity, memory=self._memory))

    def _gpu_finishes(self) -> bool:
        deadline = time.monotonic() + _GPU_PATIENCE_S
        with suppress(RuntimeError):  # a sticky error, which the cell has shown
            while not torch.cuda.current_stream(self._device).query():
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.001)
        return True


def _limit() -> Callable[[], str]:
    """Gives a function that says why the profiler must record no more, or nothing."""
    count: Callable[[], float]
    try:
        count, most = symbols.profiler_counter(), float(MOST_EVENTS)
        reason = f"it keeps about {MOST_EVENTS:,} operator calls on a rank"
        room = _SHARE_OF_MEMORY * cgroups.free_memory() / context().local_world_size
        if (fitting := max(_FEWEST_EVENTS, room / _BYTES_TO_READ_ONE)) < most:
            most, reason = fitting, "more operator calls would not fit in the free memory"
    except TorchIncompatible:
        count, most = time.process_time, _MOST_CPU_S
        reason = f"it cannot count operators in this torch, and keeps {most:g} s of CPU time"
    most += count()

    def is_full() -> str:
        if torch_private.is_profiler_full():
            return "torch's buffers for the GPU's events were full"
        return reason if count() > most else ""

    return is_full
