"""Follows an operation of the head to its end: shows it, and passes on interrupts and answers."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from nbdist.cluster import interrupts
from nbdist.cluster.dialogue import Dialogue
from nbdist.cluster.link import HeadLink
from nbdist.display.views import View
from nbdist.errors import Error
from nbdist.reports import Progress

LOOK_SECONDS = 0.1  # between looks at a running operation
_SHUTDOWN_SECONDS = 1.0


def begin(link: HeadLink, function: str, kwargs: dict[str, Any], seconds: float) -> Progress:
    request = {"function": function, "kwargs": kwargs, "seconds": seconds}
    progress: Progress = link.call("nbdist.head.requests:begin", **request)
    return progress


def look(link: HeadLink, operation: int, seen: int, seconds: float = LOOK_SECONDS) -> Progress:
    request = {"operation": operation, "seen": seen, "seconds": seconds}
    progress: Progress = link.call("nbdist.head.requests:watch", **request)
    return progress


def interrupt(link: HeadLink, operation: int | None = None) -> bool:
    return bool(link.call("nbdist.head.requests:interrupt", operation=operation))


def follow(
    link: HeadLink, progress: Progress, view: View, asked: interrupts.Interrupts, kept: bool
) -> Progress:
    """Gives the operation's last progress, or raises its error."""
    dialogue = Dialogue(link, progress.operation, view, asked)
    passed_on = 0
    while True:
        view.update(progress, link.process.folder)
        if progress.done:
            break
        if passed_on < asked.count:
            if kept and not passed_on and _kernel_is_shutting_down():
                raise KeyboardInterrupt
            passed_on += 1
            interrupt(link, progress.operation)
        elif not passed_on:
            dialogue.serve(progress.states)
        progress = look(link, progress.operation, progress.version)
    if progress.error is not None:
        raise progress.error
    if asked.count:
        raise KeyboardInterrupt  # too late for the ranks, but it must still stop Run All
    return progress


def _kernel_is_shutting_down() -> bool:
    """Jupyter interrupts a kernel just before restarting it, and a kept cell must outlive that."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    deadline = time.monotonic() + _SHUTDOWN_SECONDS
    while shell and getattr(shell, "kernel", None) and time.monotonic() < deadline:
        if shell.exit_now:
            return True
        time.sleep(0.02)
    return False


class Job:
    """A cell that runs in the background."""

    def __init__(self, link: HeadLink, operation: int, see_through: Callable[[], Any]) -> None:
        self._link = link
        self._operation = operation
        self._result: Any = None
        self._error: BaseException | None = None
        self._raised = False
        self._ended = threading.Event()

        def work() -> None:
            try:
                self._result = see_through()
            except BaseException as error:
                self._error = error
            self._ended.set()

        threading.Thread(target=work, name="nbdist-background", daemon=True).start()

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    @property
    def failed(self) -> bool:
        """Whether it has ended in an error that `wait` has not raised yet."""
        return self._error is not None and not self._raised

    def wait(self, timeout: float | None = None) -> Any:
        """Give the cell's Result, or raise its error. Interrupting the wait spares the cell."""
        if not self._ended.wait(timeout):
            raise Error(f"The background cell is still running after {timeout:g} s.")
        if self._error is not None:
            self._raised = True
            raise self._error
        return self._result

    def interrupt(self) -> None:
        if not self.done:
            interrupt(self._link, self._operation)

    def __repr__(self) -> str:
        return f"<nbdist.Job, {'done' if self.done else 'running'}>"
