"""Runs one RunRequest on the rank's main thread."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from nbdist.protocol.events import Began
from nbdist.protocol.run import Outcome, RunRequest
from nbdist.rank.shell import import_path, interpreter, output, tracebacks

_GRAD_SWITCHES = ("torch/autograd/grad_mode.py", "torch/optim/optimizer.py")

_LONGEST_POSTPONEMENT_S = 10.0

_in_users_code = False
_interrupt_waits = False
_postponing: Callable[[], bool] | None = None
_reminder: threading.Timer | None = None


def run(request: RunRequest) -> Outcome:
    global _interrupt_waits
    _interrupt_waits = False
    output.send(Began())
    import_path.extend(request.import_path)
    value = failure = None
    torch = sys.modules["torch"]
    had_grad = torch.is_grad_enabled()
    with contextlib.ExitStack() as hooks:
        yielded = {hook.function: hooks.enter_context(hook.run()) for hook in request.hooks}
        try:
            with _interruptible():
                if request.call:
                    value, error = request.call.run(), None
                else:
                    error = interpreter.current().run_numbered_cell(request.code, request.number)
        except BaseException as raised:
            error = raised
        if error is not None and not _is_clean_exit(error):
            failure = tracebacks.describe(error, tracebacks.cell_name(request.number))
            if _cut_a_change_of_grad_mode(error):
                torch.set_grad_enabled(had_grad)
            _release_frames(error)
        del error
    return Outcome(value, failure, yielded)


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
    signal.signal(signal.SIGINT, _on_interrupt)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    warnings.filterwarnings("ignore", "To exit: use 'exit'")  # sys.exit ends only the cell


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
        print(
            "An optimizer step was cut short: the weights may be partly updated.", file=sys.stderr
        )
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _on_interrupt(*_: Any) -> None:
    global _interrupt_waits, _reminder
    if _in_users_code and _postponing and _postponing():
        if _reminder is None:
            _reminder = threading.Timer(_LONGEST_POSTPONEMENT_S, _remind)
            _reminder.start()
    elif _in_users_code or interpreter.current().serving_engine:
        raise KeyboardInterrupt
    else:
        _interrupt_waits = True


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    global _in_users_code
    try:
        _in_users_code = True
        if _interrupt_waits:
            raise KeyboardInterrupt
        yield
    finally:
        _in_users_code = False
        _stop_postponing()
        # A handler that a library left behind would make the next cell ignore interrupts.
        if signal.getsignal(signal.SIGINT) is not _on_interrupt:
            signal.signal(signal.SIGINT, _on_interrupt)
