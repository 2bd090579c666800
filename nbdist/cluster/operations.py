"""Follows an operation of the head to its end: shows it, and passes on interrupts and answers."""

from __future__ import annotations

import sys
import time
from typing import Any

from nbdist.cluster import interrupts
from nbdist.cluster.connection import HeadConnection
from nbdist.cluster.prompts import PromptRelay
from nbdist.display.views import View
from nbdist.protocol.status import Progress

LOOK_SECONDS = 0.1  # between looks at a running operation
_SHUTDOWN_SECONDS = 1.0


def begin(link: HeadConnection, function: str, kwargs: dict[str, Any], seconds: float) -> Progress:
    request = {"function": function, "kwargs": kwargs, "seconds": seconds}
    progress: Progress = link.call("nbdist.head.requests:begin", **request)
    return progress


def look(
    link: HeadConnection, operation: int, seen: int, seconds: float = LOOK_SECONDS
) -> Progress:
    request = {"operation": operation, "seen": seen, "seconds": seconds}
    progress: Progress = link.call("nbdist.head.requests:watch", **request)
    return progress


def interrupt(link: HeadConnection, operation: int | None = None) -> bool:
    return bool(link.call("nbdist.head.requests:interrupt", operation=operation))


def follow(
    link: HeadConnection, progress: Progress, view: View, asked: interrupts.Interrupts, kept: bool
) -> Progress:
    """Gives the operation's last progress, or raises its error."""
    dialogue = PromptRelay(link, progress.operation, view, asked)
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
