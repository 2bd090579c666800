"""Stops a training loop between two steps, on the step that the head names.

After `optimizer.step()` a loop goes on to its scheduler, its counters and `zero_grad()`. So
KeyboardInterrupt is raised only when it is about to begin its next turn.
"""

from __future__ import annotations

import math
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.optim import Optimizer

from nbdist.protocol.recovery import StepCount
from nbdist.rank import call_stack, signals
from nbdist.rank.recovery import loops, trail

_PAUSE_S = 0.002
_BETWEEN_EPOCHS_S = 2.0  # in an outer loop, for which another step is expected
_LONGEST_HOLD_S = 10.0  # a cell may catch the interrupt and train on


class _Order(NamedTuple):
    """From the head. It can come before the cell has begun."""

    operation: int = -1
    limit: float = math.inf  # no step beyond it may begin
    last: float = math.inf  # the loop stops once this step is over
    spare: int = 0  # more steps after it, in which a cell's own handler may end the loop


_lock = threading.Lock()
_order = _Order()
_in_cell = False
_traced: list[Any] = []  # the trace function that ours has replaced


@contextmanager
def stoppable() -> Iterator[None]:
    """Around a cell."""
    global _in_cell
    _in_cell = True
    try:
        yield
    finally:
        _in_cell = False
        if _traced:
            sys.settrace(_traced.pop())


def hold(operation: int, limit: int = 0) -> StepCount:
    """On the side thread: let no step begin beyond the limit and beyond those that have."""
    global _order
    with _lock:
        _order = _Order(operation, limit=max(limit, trail.of(operation).most_steps))
    return count(operation)


def stop_after(operation: int, step: int, spare: int) -> None:
    """On the side thread. The rank must not have begun that step."""
    global _order
    _order = _Order(operation, last=step, spare=spare)


def count(operation: int) -> StepCount:
    """On the side thread."""
    cell, top = trail.of(operation), call_stack.main_frame()
    frames = trail.frames(top) if top and _in_cell else []
    site = loops.site_of(frames)
    if cell.most_steps:
        loop = cell.training_loop()
        in_loop = bool(loop and loop.holds(site))
        if time.monotonic() - cell.last_step_at < _BETWEEN_EPOCHS_S:
            in_loop |= any(each.holds(site) for each in loops.around(cell.step_site))
        # A GradScaler skips every step once the loss is NaN.
        in_loop &= cell.passes - cell.passes_at_step < 8 + 3 * cell.passes_at_step / cell.most_steps
    else:
        in_loop = any(loops.will_step(e, frames[e.depth], Optimizer) for e in loops.around(site))
        in_loop |= any(e.holds(site) for e in loops.around(cell.step_site))  # in its closure
    pace = (cell.last_step_at - cell.began) / cell.most_steps if cell.most_steps else 0
    updating = bool(frames) and any(each.unfinished for each in cell.turn)
    stopped, handler = cell.is_between_steps, signals.has_own_interrupt()
    handled = bool(signals.handled_at)
    return StepCount(cell.most_steps, pace, in_loop, updating, stopped, handler, handled)


def begin_step(optimizer: Optimizer) -> None:
    """Count a step. If the head holds it back, wait for its word or for the interrupt."""
    global _order
    cell, deadline = trail.latest, time.monotonic() + _LONGEST_HOLD_S
    record = cell.record_of(optimizer)
    number = record.earlier + record.steps + 1
    cleans_up = isinstance(sys.exc_info()[1], KeyboardInterrupt)
    while True:
        with _lock:
            if time.monotonic() > deadline:
                _order = _Order()
            if cleans_up or number <= _order_for_caller().limit:
                return cell.begin_step(record, optimizer)
        time.sleep(_PAUSE_S)


def _order_for_caller() -> _Order:
    """No interrupt would end another thread's wait, or reach its loop."""
    order, on_main = _order, threading.current_thread() is threading.main_thread()
    return order if on_main and _in_cell and order.operation == trail.latest.operation else _Order()


def end_step() -> None:
    cell, order = trail.latest, _order_for_caller()
    if cell.most_steps < order.last or cell.stopped:
        return
    frames = trail.frames()
    if not (loop := cell.training_loop()):
        return

    def stop() -> None:
        cell.stopped = cell.is_between_steps = True
        if cell.most_steps >= order.last + order.spare:
            raise KeyboardInterrupt
        if signals.has_own_interrupt() and not signals.handled_at:
            signal.raise_signal(signal.SIGINT)
            for frame in trail.frames():  # or the tracing would put back a nonlocal's old value
                frame.f_locals  # noqa: B018
        cell.stopped = cell.is_between_steps = False  # unless the handler has raised

    if not _traced:
        _traced.append(sys.gettrace())
    loops.call_at_head(loop, frames, stop)
