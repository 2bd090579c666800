"""Runs one RunRequest on the rank's main thread."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from nbdist.protocol.events import Began
from nbdist.protocol.rpc import Call, name_of
from nbdist.protocol.run import Outcome, RunRequest
from nbdist.rank import call_stack, limits, signals, sources
from nbdist.rank.shell import import_path, interpreter, output, tracebacks

_GRAD_SWITCHES = ("torch/autograd/grad_mode.py", "torch/optim/optimizer.py")

_LONGEST_POSTPONEMENT_S = 10.0
_GRACE_S = 0.5  # for SIGINT to arrive
_HEEDING_S = 5.0  # for a cell to act on what its own handler has noted

in_cell = False

_in_users_code = False  # a cell, or a call of ours that the user can interrupt
_interrupted = False  # since this run began
_hurried = False  # the user has interrupted twice
_insisting_since: float | None = None
_postponing: Callable[[], bool] | None = None
_reminder: threading.Timer | None = None


def run(request: RunRequest) -> Outcome:
    global _interrupted, _hurried, _insisting_since
    _interrupted, _hurried, _insisting_since = False, False, None
    output.send(Began())
    import_path.extend(request.import_path)
    failure = None
    torch = sys.modules["torch"]
    had_grad = torch.is_grad_enabled()
    with contextlib.ExitStack() as hooks:
        yielded = {hook.function: hooks.enter_context(hook.run()) for hook in request.hooks}
        with _plain_torch() if request.call else limits.imposed():
            value, error = _run_interruptibly(request)
        _stop_postponing()
        signals.reset()
        output.mend()
        if error is not None and not _is_clean_exit(error):
            failure = tracebacks.describe(error, sources.cell_name(request.number))
            if _cut_a_change_of_grad_mode(error):
                torch.set_grad_enabled(had_grad)
            _release_frames(error)
        del error
    return Outcome(value, failure, yielded)


def run_call(call: Call[Any]) -> Any:
    """Any call to the main thread."""
    output.mend()
    with contextlib.nullcontext() if call.function == name_of(run) else _plain_torch():
        return call.run()


@contextlib.contextmanager
def _plain_torch() -> Iterator[None]:
    """A cell may have set a default device, or entered inference mode for good."""
    torch = sys.modules["torch"]
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if torch.overrides.has_torch_function((torch.empty(0, device="cpu"),)):
            stack.enter_context(torch.device("cpu"))
        yield


def _run_interruptibly(request: RunRequest) -> tuple[Any, BaseException | None]:
    """With no context manager, in whose exit an interrupt would skip the clean-up."""
    global _in_users_code, in_cell
    try:
        try:
            _in_users_code, in_cell = True, not request.call
            if _interrupted:
                raise KeyboardInterrupt
            if request.call:
                return request.call.run(), None
            return None, interpreter.current().run_numbered_cell(request.code, request.number)
        finally:
            _in_users_code = in_cell = False
    except BaseException as raised:
        return None, raised


def _is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _cut_a_change_of_grad_mode(error: BaseException) -> bool:
    """An interrupt inside torch's own clean-up would leave gradients off for every later cell."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, KeyboardInterrupt) and any(f.endswith(_GRAD_SWITCHES) for f in files)


def _release_frames(error: BaseException | None) -> None:
    """Tracebacks hold local variables, often in cycles, and with them GPU memory."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__ = None
        error = error.__cause__ or error.__context__


def handle_interrupts() -> None:
    signals.install(_on_interrupt, _is_in_cell)
    warnings.filterwarnings("ignore", "To exit: use 'exit'")  # sys.exit ends only the cell


def insist() -> bool:
    """On the side thread, again and again after an interrupt, in case the cell has not had it.

    One whose own handler has had it may be saving its work. It is left alone, unless it is found
    where it was. True once the cell is overdue.
    """
    global _insisting_since
    if not _in_users_code:
        return False
    _insisting_since = _insisting_since or time.monotonic()
    waited = time.monotonic() - _insisting_since
    if signals.handled_at and not _interrupted:
        has_moved_on = call_stack.lines_of(call_stack.main_frame()) != signals.handled_at
        is_overdue = _hurried or (waited > _HEEDING_S and not has_moved_on)
    else:
        is_overdue = waited > _GRACE_S
    if is_overdue and not _interrupted:
        signals.force_interrupt()
    return is_overdue


def hurry() -> None:
    """On the side thread: the interrupt waits neither for an update nor for the cell's handler."""
    global _hurried
    _hurried = True
    if signals.handled_at:
        insist()


def postpone_interrupts(condition: Callable[[], bool]) -> None:
    """While the condition holds, until `resume_interrupts`, and for ten seconds at most."""
    global _postponing
    if _in_users_code and threading.current_thread() is threading.main_thread():
        _postponing = condition


def resume_interrupts() -> None:
    if threading.current_thread() is threading.main_thread() and _stop_postponing():
        raise KeyboardInterrupt


def _stop_postponing() -> bool:
    """True if an interrupt has come meanwhile."""
    global _postponing, _reminder
    _postponing = None
    reminder, _reminder = _reminder, None
    if reminder:
        reminder.cancel()
    return reminder is not None


def _remind() -> None:
    if _stop_postponing():
        output.warn("An optimizer step was cut short: the weights may be partly updated.")
        signals.force_interrupt()


def _on_interrupt(*_: Any) -> None:
    global _interrupted, _reminder
    _interrupted = True
    if _in_users_code and not _hurried and _postponing and _postponing():
        if _reminder is None:
            _reminder = threading.Timer(_LONGEST_POSTPONEMENT_S, _remind)
            with limits.lifted():
                _reminder.start()
    elif _in_users_code or interpreter.current().serving_engine:
        raise KeyboardInterrupt


def _is_in_cell(frame: FrameType | None) -> bool:
    """Whether an error raised here fails a cell, and breaks nothing that runs it."""
    codes = (each.f_code for each, _ in traceback.walk_stack(frame))
    inside = (sources.is_cell(c.co_filename) or c.co_name == "run_until_complete" for c in codes)
    return (in_cell or interpreter.current().serving_engine) and any(inside)
