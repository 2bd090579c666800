"""Follows an operation of the head to its end: shows it, and passes on interrupts and answers."""

import contextlib
import sys
import time
from typing import Any

from nbdist.cluster import interrupts
from nbdist.cluster.connection import HeadConnection
from nbdist.cluster.origin import import_path
from nbdist.cluster.prompts import PromptRelay
from nbdist.display.current_view import open_view
from nbdist.display.views import View
from nbdist.head.api import on_head
from nbdist.options.cell import CellOptions
from nbdist.protocol.rpc import Call, R, bind_operation, bind_request
from nbdist.protocol.run import RunRequest
from nbdist.protocol.status import Progress

_LOOK_SECONDS = 0.1  # between looks at a running operation
_SHUTDOWN_SECONDS = 1.0


def perform(connection: HeadConnection, call: Call[R], view: View | None = None) -> R:
    """Have the head carry out an operation. Shows its progress and passes interrupts on."""
    value: R = see_through(connection, call, view).value
    return value


def call_ranks(
    connection: HeadConnection,
    call: Call[R],
    view: View | None = None,
    options: CellOptions | None = None,
) -> list[R]:
    """Make a call on the ranks as if it were a cell, and give its values by rank."""
    request = RunRequest(call=call, import_path=import_path())
    running = bind_operation(on_head.cell.run, request, options or CellOptions())
    return [outcome.value for outcome in perform(connection, running, view).values()]


def see_through(connection: HeadConnection, call: Call[Any], view: View | None) -> Progress:
    """As `perform`, but gives the last progress, which has the output too."""
    with (
        contextlib.nullcontext(view) if view else open_view() as shown,
        interrupts.counted() as asked,
    ):
        begin = bind_request(on_head.requests.begin, call, _LOOK_SECONDS)
        return follow(connection, connection.send(begin, held_back=asked), shown, asked)


def follow(
    connection: HeadConnection, progress: Progress, view: View, asked: interrupts.Interrupts
) -> Progress:
    """Gives the operation's last progress, or raises its error."""
    operation, passed_on = progress.operation, 0
    prompts = PromptRelay(connection, operation, view, asked)
    shown = 0  # the version that the user has before their eyes

    def interrupt() -> None:
        # The head empties a rank only for an interrupt that has come after its warning.
        connection.send(bind_request(on_head.requests.interrupt, operation, shown), held_back=asked)

    view.interrupt = interrupt
    while True:
        while passed_on < asked.count and not progress.done:
            if connection.kept and not passed_on and _kernel_is_shutting_down():
                raise KeyboardInterrupt
            passed_on += 1
            interrupt()
        shown = progress.version
        view.update(progress, connection.process.folder)
        if progress.done:
            break
        if not asked.count:
            prompts.serve(progress.states)
        seconds = 0 if passed_on < asked.count else _LOOK_SECONDS
        watch = bind_request(on_head.requests.watch, operation, progress.version, seconds)
        progress = connection.send(watch, held_back=asked)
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
