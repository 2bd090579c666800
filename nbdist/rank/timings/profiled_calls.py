"""How sends, receives and collectives appear to the profiler.

If an event begins in one profile and ends in the next, torch 2.13 and older write its end into
freed memory. gloo's events last as long as their calls, which a cell may leave open.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch.profiler import record_function

from nbdist.rank.c10d import counters, hooks, operators, torch_private
from nbdist.rank.c10d.hooks import OperatorCall, Proceed, TransferCall, WaitCall
from nbdist.timings.tracing.activity import WAIT, Interval

_MOST_FAILED_WAITS = 100
_PATIENCE_S = 30.0

_in_flight: set[object] = set()


def await_earlier() -> None:
    """Before a profile: let the collectives end that the last one saw begin."""
    deadline = time.monotonic() + _PATIENCE_S
    while _in_flight and time.monotonic() < deadline:
        time.sleep(0.005)
    _in_flight.clear()


class ProfiledCalls:
    def __init__(self, is_recording: Callable[[], bool]) -> None:
        self.failed_waits: deque[Interval] = deque(maxlen=_MOST_FAILED_WAITS)
        self._is_recording = is_recording

    def subscribe(self) -> ExitStack:
        followed = operators.COLLECTIVES if torch.__version__ < "2.14" else []
        return hooks.subscribe(followed, self._collective, self._transfer, self._wait)

    def _collective(self, call: OperatorCall, proceed: Proceed) -> Any:
        result = proceed()
        if call.tensors and call.tensors[0].is_cpu and (work := operators.work_of(result)):
            with suppress(RuntimeError):  # some have no future
                future, token = work.get_future(), object()
                _in_flight.add(token)
                future.add_done_callback(lambda _: _in_flight.discard(token))
        return result

    def _transfer(self, call: TransferCall, proceed: Proceed) -> Any:
        """gloo's own event is left out, and the wait takes its name."""
        if not (self._is_recording() and call.tensors[0].is_cpu):
            return proceed()
        try:
            torch_private.show_to_profiler(False)
            return proceed()
        finally:
            torch_private.show_to_profiler(True)

    def _wait(self, call: WaitCall, proceed: Proceed) -> Any:
        """Without a range of its own, a wait would be the time of the operator around it."""
        tracked, began = counters.tracked.get(id(call.work)), time.perf_counter()
        name = f"gloo:{tracked.post.route[1]}" if tracked and tracked.post else WAIT
        try:
            if not self._is_recording():
                return proceed()
            with record_function(name):
                return proceed()
        except BaseException:
            self.failed_waits.append((began, time.perf_counter()))
            raise
