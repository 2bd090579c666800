"""Errors that have not ended the cell, and may be why the other ranks wait.

One is still being handled, as by a `finally` that waits for the peers. Another has ended a thread
or a pool's job.
"""

import sys
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cache, wraps
from typing import Any

from nbdist.errors import Failure
from nbdist.protocol.hang_state import PendingError
from nbdist.rank import call_stack
from nbdist.rank.hangs import stacks
from nbdist.rank.hangs.thread_analysis import ThreadInfo
from nbdist.rank.native import cuda_threads
from nbdist.rank.shell import tracebacks

_NO_ERRORS = (StopIteration, StopAsyncIteration, GeneratorExit, SystemExit, KeyboardInterrupt)
_LOOKUPS = (LookupError, AttributeError, ImportError)
_DESCRIBING_S = 0.4

_in_thread: tuple[str, Failure] | None = None  # the cell's first, with the thread's name


def begin_cell() -> None:
    global _in_thread
    _in_thread = None
    _install()


def brief(threads: Sequence[ThreadInfo]) -> PendingError | None:
    """For every probe, so it runs none of the user's code and keeps no frame."""
    if error := _being_handled(threads):
        root, cell = tracebacks.cause_of(error) or error, stacks.running_cell()
        return PendingError(type(root).__name__, tracebacks.raised_at(root, cell))
    if noted := _in_thread:
        return PendingError(noted[1].name, noted[1].where, thread=noted[0])
    return None


def in_full(threads: Sequence[ThreadInfo]) -> Failure | None:
    """On the side thread, which must go on answering: a message may print a stuck GPU's tensor."""
    if error := _being_handled(threads):
        cell = stacks.running_cell()
        described = cuda_threads.start(lambda: tracebacks.describe(error, cell, unfinished=True))
        if wait([described], _DESCRIBING_S).done:
            return _headed("Still being handled when the cell was stopped", described.result())
    return _in_thread[1] if _in_thread else None


def _being_handled(threads: Sequence[ThreadInfo]) -> BaseException | None:
    # Any other thread may handle errors all day, as one does that polls a queue.
    threads = [each for each in threads if each.is_main or stacks.c10d_call(each.frames)]
    handled: dict[int, Any] = sys._current_exceptions()
    handled.pop(threading.get_ident(), None)
    found = (handled.get(each.ident) for each in threads)
    errors = [each[1] if isinstance(each, tuple) else each for each in found]  # before Python 3.12
    errors += [e for each in threads for task in each.tasks for e in task.errors_being_handled()]
    return next((each for each in errors if each is not None and _matters(each)), None)


def _matters(error: BaseException) -> bool:
    """Not if it only steers: a loop's end, or a library's miss in its own cache."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, _NO_ERRORS) or not frames or call_stack.is_ours(frames[0]):
        return isinstance(error, SystemExit) and error.code not in (None, 0)
    is_miss = isinstance(error, _LOOKUPS) and len(frames) < 3
    return not is_miss or any(map(call_stack.is_users, frames))


@cache
def _install() -> None:
    report, fail = threading.excepthook, Future.set_exception

    def excepthook(arguments: threading.ExceptHookArgs) -> None:
        _note(arguments.exc_value)
        report(arguments)

    @wraps(fail)
    def set_exception(future: Future[Any], exception: BaseException | None) -> None:
        _note(exception)  # nothing prints this one, unless somebody asks for the result
        fail(future, exception)

    threading.excepthook = excepthook
    Future.set_exception = set_exception  # type: ignore[method-assign,assignment]


def _note(error: object) -> None:
    global _in_thread
    name = threading.current_thread().name
    if _in_thread or name == cuda_threads.HELPER or not isinstance(error, Exception):
        return
    cell = stacks.running_cell()
    if tracebacks.raised_at(error, cell):  # in the user's code
        _in_thread = name, _headed(f"In thread {name}", tracebacks.describe(error, cell))


def _headed(heading: str, failure: Failure) -> Failure:
    return replace(failure, traceback=f"{heading}:\n{failure.traceback}")
