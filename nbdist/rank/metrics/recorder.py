"""Holds the points of `nbdist.log` until a thread sends them on. It never calls into CUDA."""

from __future__ import annotations

import atexit
import contextlib
import os
import reprlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nbdist import identity
from nbdist.errors import Error
from nbdist.protocol.events import Logged
from nbdist.protocol.metrics import LONGEST_NAME, MOST_NAMES, Point, pack_points
from nbdist.rank.metrics.lines import LinePrinter

_PAUSE_S = 0.1
_BATCHES_PER_S = 1000  # that the head gets from all ranks together
_MOST_CALLS = 50_000  # between two batches, and behind a value that a GPU owes
_AT_EXIT_S = 5.0

# It takes the points by name, how many the GPU still owes, and how many were lost.
Sink = Callable[[Mapping[str, list[Point]], int, int], None]

current: Recorder | None = None

_beginning = threading.Lock()
_is_ranks_child = False
_clears = 0  # how often the head had cleared the chart when the last cell began
_first_steps: Mapping[str, int] = {}  # for names that other ranks have logged


class Recorder:
    def __init__(self, sink: Sink, pause: float) -> None:
        self._sink, self._pause = sink, pause
        self._queues: dict[str, deque[tuple[int, Any]]] = {}
        self._next: dict[str, int] = {}
        self._calls = self._lost = self._told_lost = self._owed = 0
        self._adding, self._flushing = threading.RLock(), threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="nbdist-log", daemon=True)
        self._thread.start()

    def add(self, points: Mapping[str, Any], step: int | None) -> None:
        """A value is a float, or a `tensors.GpuValue`."""
        while self._calls > _MOST_CALLS and self._thread.is_alive():
            time.sleep(0.002)  # the head lags, which slows the rank and fills no memory
        with self._adding:
            if not self._queues.keys() >= points.keys():
                self._admit([name for name in points if name not in self._queues])
            self._calls += len(points)
            for name, value in points.items():
                own = self._next.get(name, 0) if step is None else step
                self._next[name] = own + 1
                queue = self._queues[name]
                if len(queue) < 2 * _MOST_CALLS and (type(value) is float or value.fetch()):
                    queue.append((own, value))
                else:
                    self._lost += 1

    def _admit(self, names: list[Any]) -> None:
        for name in names:
            if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= LONGEST_NAME):
                raise ValueError(
                    f"nbdist.log got the name {reprlib.repr(name)}.\n"
                    f"Give one line of text, of at most {LONGEST_NAME} characters."
                )
        if len(self._queues) + len(names) > MOST_NAMES:
            raise ValueError(
                f"nbdist.log takes {MOST_NAMES} different names, and {names[-1]!r} is beyond that."
                "\nKeep the step out of the name. cluster.metrics.clear() makes room."
            )
        self._queues.update({name: deque() for name in names})

    def go_on_from(self, steps: Mapping[str, int], anew: bool) -> None:
        with self._flushing, self._adding:
            if anew:
                self._queues = {name: queue for name, queue in self._queues.items() if queue}
                self._next = {}
            for name, step in steps.items():
                self._next[name] = max(step, self._next.get(name, step))

    def flush(self) -> int:
        """Send all that has arrived. Gives how many points wait for a GPU."""
        with self._flushing:
            self._calls = owed = 0
            batch = {}
            for name, queue in list(self._queues.items()):
                points, left = _arrived(queue)
                owed += left
                if points:
                    batch[name] = points
            lost = self._lost - self._told_lost
            if batch or lost or owed != self._owed:
                self._owed, self._told_lost = owed, self._told_lost + lost
                with contextlib.suppress(OSError, ValueError):  # the user may have closed stdout
                    self._sink(batch, owed, lost)
            return owed

    def _serve(self) -> None:
        while True:
            time.sleep(self._pause)
            self.flush()


def _arrived(queue: deque[tuple[int, Any]]) -> tuple[list[Point], int]:
    """Takes points up to the first that a GPU has yet to write. Also gives how many that leaves."""
    points: list[Point] = []
    for left in range(len(queue), 0, -1):
        step, value = queue[0]
        if type(value) is not float and (value := value.take()) is None:
            return points, left
        points.append((step, value))
        queue.popleft()
    return points, 0


def begin() -> Recorder:
    """At a process's first `nbdist.log`."""
    global current
    with _beginning:
        if current is None:
            current = _for_rank() if identity.is_rank() and not _is_ranks_child else _for_script()
        return current


def _for_rank() -> Recorder:
    from nbdist.rank.shell import output

    def send(batch: Mapping[str, list[Point]], owed: int, lost: int) -> None:
        output.send(Logged({name: pack_points(each) for name, each in batch.items()}, owed, lost))

    recorder = Recorder(send, max(_PAUSE_S, identity.context().world_size / _BATCHES_PER_S))
    recorder.go_on_from(_first_steps, anew=False)
    return recorder


def _for_script() -> Recorder:
    who, ipython = identity.context(), sys.modules.get("IPython")
    if who.source == "alone" and ipython and getattr(ipython.get_ipython(), "kernel", None):
        raise Error(
            "nbdist.log charts what the ranks log, and this cell runs in the notebook's own kernel."
            "\nBegin the cell with %%distributed."
        )
    if _is_ranks_child:  # it would end without its exit handlers, and so without its last values
        raise Error(
            f"nbdist.log was called in a process that rank {who.rank} has forked, such as a "
            "DataLoader's worker.\nReturn the value with the batch, and log it on the rank."
        )
    printer = LinePrinter(who.rank, who.world_size)
    recorder, pid = Recorder(printer.take, _PAUSE_S), os.getpid()

    @atexit.register
    def print_last_values() -> None:
        deadline = time.monotonic() + _AT_EXIT_S
        if os.getpid() == pid:
            while recorder.flush() and time.monotonic() < deadline:
                time.sleep(0.01)
            printer.finish()

    return recorder


@contextlib.contextmanager
def recording(steps: Mapping[str, int], clears: int) -> Iterator[None]:
    """The hook around every cell. All ranks count on from the same steps, a new one too."""
    global _first_steps, _clears
    anew, _first_steps, _clears = clears != _clears, steps, clears
    if current:
        current.go_on_from(steps, anew)
    try:
        yield
    finally:
        flush()


def flush() -> int:
    """Also for the side thread, once the GPU has finished a cell. Gives what that still owes."""
    return current.flush() if current else 0


def _forget_in_child() -> None:
    global current, _beginning, _is_ranks_child
    current, _beginning, _is_ranks_child = None, threading.Lock(), identity.is_rank()


os.register_at_fork(after_in_child=_forget_in_child)
