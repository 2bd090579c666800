"""Stands between the user's signal handlers and the rank, so that none can end it or deafen it.

`signal.signal` and `signal.getsignal` show the user what they have asked for. Behind them, every
handler is called from here.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from nbdist.errors import Error
from nbdist.protocol.events import Signalled
from nbdist.rank import call_stack
from nbdist.rank.shell import output
from nbdist.rank.shell.tracebacks import format_exception
from nbdist.system.processes import WARNINGS

# Interrupts a cell that has kept SIGINT from itself. Without a handler it does nothing.
_SPARE = signal.SIGURG
_TIMERS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF, signal.SIGXCPU)
_FAILED_WRITES = (signal.SIGPIPE, signal.SIGXFSZ)  # the write itself reports these

_FAST_TIMER_S = 1.0
_TOGETHER_S = 0.2  # Slurm signals a job's processes one after the other
_AFTERMATH_S = 5.0

_set, _get, _mask = _signal.signal, _signal.getsignal, _signal.pthread_sigmask

delivered = 0  # how often the main thread has run a handler
handled_at: list[call_stack.Position] = []  # where the cell was when its own handler had SIGINT

_wanted: dict[int, Any] = {}
_reported: set[int] = set()  # since the last cell
_forcing = False
_outlasts = False  # the WARNINGS, for --autosave
_warned_at = -math.inf
_interrupt: Callable[..., None]
_is_in_cell: Callable[[FrameType | None], bool]


def install(interrupt: Callable[..., None], is_in_cell: Callable[[FrameType | None], bool]) -> None:
    global _interrupt, _is_in_cell, _outlasts
    _interrupt, _is_in_cell = interrupt, is_in_cell
    _outlasts = _get(signal.SIGTERM) == signal.SIG_IGN  # as the fork server has left it
    for number in signal.valid_signals():
        if callable(found := _get(number)) or (found == signal.SIG_DFL and number in _TIMERS):
            _ask_for(number, found)
    for number in WARNINGS if _outlasts else ():
        _ask_for(number, int(signal.SIG_DFL))
    _signal.signal, _signal.getsignal, _signal.pthread_sigmask = _ask_for, _asked_for, _ask_to_mask
    os.register_at_fork(after_in_child=_step_aside)
    reset()
    _mask(signal.SIG_SETMASK, [])


def reset() -> None:
    """After a cell. What it has done to interrupts, even in C, ends with it."""
    global _forcing, handled_at
    _forcing, handled_at = False, []
    _reported.clear()
    _ask_for(signal.SIGINT, _interrupt)
    _ask_for(_SPARE, _wanted.get(_SPARE, int(signal.SIG_DFL)))
    _mask(signal.SIG_UNBLOCK, [signal.SIGINT, _SPARE])  # or one would wait for a later cell


def has_own_interrupt() -> bool:
    """Whether the cell has set a handler for SIGINT, as a script does to save before it ends."""
    handler = _wanted.get(signal.SIGINT)
    return callable(handler) and handler not in (_interrupt, signal.default_int_handler)


def is_from_handler(error: BaseException) -> bool:
    """Whether a signal's handler raised it. Then it is the cell's, and not ours to catch."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is _deliver.__code__ for frame, _ in frames)


def force_interrupt() -> None:
    """From another thread, past whatever has become of SIGINT."""
    global _forcing
    _forcing = True
    signal.pthread_kill(threading.main_thread().ident or 0, _SPARE)
    _thread.interrupt_main(_SPARE)  # in case C code has taken that one too


def has_fast_timer() -> bool:
    """Whether the main thread is woken so often that it never looks still."""
    timers = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
    return any(0 < signal.getitimer(timer)[1] < _FAST_TIMER_S for timer in timers)


@contextmanager
def diverted() -> Iterator[None]:
    """Leave the user's signals to other threads: torch gives up a connect that one cuts short."""
    before = _mask(signal.SIG_BLOCK, _wanted.keys() - {signal.SIGINT, _SPARE})
    try:
        yield
    finally:
        _mask(signal.SIG_SETMASK, before)


def _ask_for(number: int, handler: Any, /) -> Any:
    previous, real = _asked_for(number), handler
    is_default = handler == signal.SIG_DFL
    is_needed = number in (signal.SIGINT, _SPARE) and (is_default or handler == signal.SIG_IGN)
    is_needed |= is_default and _outlasts and number in WARNINGS
    if callable(handler) or is_needed or (is_default and number in _TIMERS):
        real = _deliver
    elif is_default and number in _FAILED_WRITES:
        real = int(signal.SIG_IGN)
    _set(number, real)
    _wanted[number] = handler
    return previous


def _asked_for(number: int, /) -> Any:
    return _wanted.get(number, _get(number))


def _ask_to_mask(how: int, numbers: Iterable[int], /) -> Any:
    return _mask(how, [number for number in numbers if number != _SPARE])


def _step_aside() -> None:
    """A forked child is the user's alone."""
    _signal.signal, _signal.getsignal, _signal.pthread_sigmask = _set, _get, _mask
    while _wanted:
        number, handler = _wanted.popitem()
        if _get(number) is _deliver or number in _FAILED_WRITES:
            _set(number, handler)
    if _outlasts and _get(signal.SIGUSR1) == signal.SIG_DFL:  # the job goes on after that one
        _set(signal.SIGUSR1, int(signal.SIG_IGN))


def _deliver(number: int, frame: FrameType | None) -> None:
    global _forcing, delivered, handled_at, _warned_at
    delivered += 1
    handler = _wanted.get(number)
    if number in WARNINGS and _outlasts:
        _warned_at = time.monotonic()
        if not callable(handler):  # from a thread, since this one may be halfway through an event
            _thread.start_new_thread(output.send, (Signalled(int(number)),))
    if number == _SPARE and _forcing:
        _forcing = False
        return _interrupt()
    if number == signal.SIGINT:
        _forcing = False  # it was only held up, by a long call in C
        if handler is _interrupt or not callable(handler):
            return _interrupt()
        handled_at = call_stack.lines_of(frame)
    try:
        if callable(handler):
            handler(number, frame)
        elif number in _TIMERS:
            raise Error(
                f"{_name(number)} has come from a timer or a limit. It has no handler, and would "
                "have ended the rank.\nSet one with signal.signal, or cancel what sends it."
            )
        return None
    except BaseException as error:
        if number == signal.SIGCHLD and _was_warned():
            return None  # a DataLoader would raise inside the step. Its next batch still does.
        if number != signal.SIGINT or not isinstance(error, KeyboardInterrupt):
            if _is_in_cell(frame):
                raise
            return _report(number, error)
    return _interrupt()  # which knows when to raise it


def _was_warned() -> bool:
    if _outlasts and time.monotonic() - _warned_at > _AFTERMATH_S:
        time.sleep(_TOGETHER_S)
    return time.monotonic() - _warned_at < _AFTERMATH_S


def _report(number: int, error: BaseException) -> None:
    if number not in _reported:
        _reported.add(number)
        said = f"{_name(number)} came outside a cell, and this error was ignored:"
        output.warn(f"{said}\n{format_exception(error)}")


def _name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"Signal {number}"
