"""Runs a cluster's cells, in the foreground and in the background."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from nbdist.cluster import interrupts, operations
from nbdist.cluster.connection import HeadConnection
from nbdist.cluster.origin import import_path
from nbdist.display.current_view import open_view
from nbdist.display.views import View
from nbdist.errors import ClusterError, Error, RankError
from nbdist.head.api import on_head
from nbdist.options.cell import CellOptions
from nbdist.output.transcript import Output
from nbdist.protocol.rpc import Call, bind_operation
from nbdist.protocol.run import RunRequest
from nbdist.protocol.status import Progress
from nbdist.text.ranges import name_ranks


@dataclass(frozen=True, repr=False)
class Result:
    """What the ranks said in a cell. The lists follow `ranks`, and have what a view leaves out."""

    ranks: tuple[int, ...]
    outputs: Mapping[int, Output]

    @property
    def stdout(self) -> list[str]:
        return self._text("stdout")

    @property
    def stderr(self) -> list[str]:
        return self._text("stderr")

    def _text(self, stream: str) -> list[str]:
        return [self.outputs.get(rank, Output()).text(stream) for rank in self.ranks]

    def __repr__(self) -> str:
        return f"<nbdist.Result of {name_ranks(self.ranks)}>"

    def _ipython_display_(self) -> None:
        """Its output has been shown already."""


class Job:
    """A cell that runs in the background."""

    def __init__(self, interrupt: Callable[[], object], see_through: Callable[[], Any]) -> None:
        self._interrupt = interrupt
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
            self._interrupt()

    def __repr__(self) -> str:
        return f"<nbdist.Job, {'done' if self.done else 'running'}>"


class CellRunner:
    def __init__(self, connection: HeadConnection) -> None:
        self.connection = connection
        self.failed_ranks: tuple[int, ...] = ()  # those that raised in the last cell
        self._jobs: list[Job] = []

    def run(self, code: str, options: CellOptions, view: View | None) -> Result:
        with (
            contextlib.nullcontext(view) if view else open_view() as shown,
            self._concluding(shown, options.trace or options.profile),
        ):
            return _result(operations.see_through(self.connection, _call(code, options), shown))

    def begin(self, code: str, options: CellOptions) -> Job:
        with interrupts.postponed():
            progress = self.connection.request(on_head.requests.begin, _call(code, options), 0)
            return self.follow_in_background(progress, options.trace or options.profile)

    def follow_in_background(self, progress: Progress, traced: bool) -> Job:
        """Show an operation in the calling cell, while the kernel goes on to others."""
        view, connection = open_view(background=True), self.connection

        def see_through() -> Result:
            with view, self._concluding(view, traced):
                return _result(
                    operations.follow(connection, progress, view, interrupts.Interrupts())
                )

        interrupt = partial(connection.request, on_head.requests.interrupt, progress.operation)
        self._jobs = [job for job in self._jobs if not job.done or job.failed]
        self._jobs.append(Job(interrupt, see_through))
        return self._jobs[-1]

    def wait(self) -> None:
        while job := next(iter(self._jobs), None):
            try:
                job.wait()
            finally:
                if job.done:  # a restart in another thread may have dropped it already
                    self._jobs = [each for each in self._jobs if each is not job]

    def interrupt(self) -> bool:
        running = [job for job in self._jobs if not job.done]
        for job in reversed(running):
            job.interrupt()
        return bool(running) or self.connection.request(on_head.requests.interrupt)

    def drop_jobs(self) -> None:
        jobs, self._jobs = self._jobs, []
        for job in reversed(jobs):
            with contextlib.suppress(ClusterError):  # its head is gone, which ends it too
                job.interrupt()

    @contextlib.contextmanager
    def _concluding(self, view: View, traced: bool) -> Iterator[None]:
        """Note who failed, and have the view show the cell's trace, however the cell ends."""
        try:
            yield
            self.failed_ranks = ()
        except RankError as error:
            self.failed_ranks = error.ranks
            raise
        finally:
            with contextlib.suppress(ClusterError):  # the cell's error says that the head is gone
                if traced and (
                    trace := self.connection.request(on_head.timings.trace.latest, view.operation)
                ):
                    view.extra_outputs.append(trace.bundle())


def _call(code: str, options: CellOptions) -> Call[object]:
    request = RunRequest(code=code, import_path=import_path())
    return bind_operation(on_head.snapshots.atomic.run, request, options)


def _result(done: Progress) -> Result:
    ranks = done.value if isinstance(done.value, dict) else done.outputs
    return Result(tuple(ranks), done.outputs)
