"""The methods of `Cluster` that run cells, in the foreground and in the background."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from nbdist.cluster import interrupts, operations, timing
from nbdist.cluster.connection import HeadConnection
from nbdist.cluster.handle import Handle
from nbdist.cluster.interrupts import Interrupts
from nbdist.cluster.job import Job
from nbdist.cluster.origin import import_path
from nbdist.cluster.result import Result
from nbdist.display.views import View, open_view
from nbdist.errors import ClusterError, OptionError, RankError
from nbdist.options.cell import CELL_OPTIONS, CellOptions
from nbdist.options.cluster import ClusterOptions
from nbdist.options.parser import read_keywords
from nbdist.protocol.run import RunRequest
from nbdist.protocol.status import Progress

_RUN = "nbdist.head.cell:run"
_RUN_TRACED = "nbdist.head.timings.trace:run"


class Running(Handle):
    def __init__(self, link: HeadConnection, options: ClusterOptions) -> None:
        super().__init__(link, options)
        self.failed_ranks: tuple[int, ...] = ()  # those that raised in the last cell
        self._jobs: list[Job] = []

    def run(self, code: str, **options: Any) -> Any:
        """Run code on the ranks and show their output. Takes the options of `%%distributed`.

        Gives a Result, or with `background=True` a Job. Raises RankError if any rank fails.
        """
        if not isinstance(code, str):
            raise OptionError(f"run takes code as text, not {type(code).__name__}.")
        cell = CellOptions(**read_keywords(options, CELL_OPTIONS))
        return self.begin_cell(code, cell) if cell.background else self.run_cell(code, cell)

    def run_cell(self, code: str, options: CellOptions, view: View | None = None) -> Result:
        work = RunRequest(code=code, import_path=import_path())
        with (
            contextlib.nullcontext(view) if view else open_view() as shown,
            timing.showing_trace(self, shown, options.trace),
            self._noting_failures(),
        ):
            return _result(self.perform(_runner(options), shown, work=work, options=options))

    def begin_cell(self, code: str, options: CellOptions) -> Job:
        options.check_against(self.world_size)
        work = RunRequest(code=code, import_path=import_path())
        with interrupts.postponed():
            kwargs = {"work": work, "options": options}
            progress = operations.begin(self._head, _runner(options), kwargs, 0)
            return self.follow_in_background(progress, options.trace)

    def follow_in_background(self, progress: Progress, traced: bool = False) -> Job:
        """Show an operation in the calling cell, while the kernel goes on to others."""
        view = open_view(background=True)
        view.cluster = self

        def see_through() -> Result:
            with view, timing.showing_trace(self, view, traced), self._noting_failures():
                return _result(operations.follow(self._head, progress, view, Interrupts(), False))

        self._jobs = [job for job in self._jobs if not job.done or job.failed]
        self._jobs.append(Job(self._head, progress.operation, see_through))
        return self._jobs[-1]

    def wait(self) -> None:
        """Wait for the background cells. Raises the error of one that failed."""
        while job := next(iter(self._jobs), None):
            try:
                job.wait()
            finally:
                if job.done:  # a restart in another thread may have dropped it already
                    self._jobs = [each for each in self._jobs if each is not job]

    def interrupt(self) -> bool:
        """Interrupt what the ranks run, and the background cells behind it. False if nothing."""
        running = [job for job in self._jobs if not job.done]
        for job in reversed(running):
            job.interrupt()
        return bool(running) or operations.interrupt(self._head)

    def call(
        self,
        function: str,
        kwargs: Mapping[str, Any] | None = None,
        view: View | None = None,
        **options: Any,
    ) -> list[Any]:
        """Run `module:function` on the ranks as if it were a cell, and give its values by rank."""
        work = RunRequest(function=function, kwargs=kwargs or {}, import_path=import_path())
        cell = CellOptions(**read_keywords(options, CELL_OPTIONS))
        done = self.perform(_RUN, view, work=work, options=cell)
        return [outcome.value for outcome in done.value.values()]

    def _drop_jobs(self) -> None:
        jobs, self._jobs = self._jobs, []
        for job in reversed(jobs):
            with contextlib.suppress(ClusterError):  # its head is gone, which ends it too
                job.interrupt()

    @contextlib.contextmanager
    def _noting_failures(self) -> Iterator[None]:
        try:
            yield
        except RankError as error:
            self.failed_ranks = error.ranks
            raise
        self.failed_ranks = ()


def _runner(options: CellOptions) -> str:
    return _RUN_TRACED if options.trace else _RUN


def _result(done: Progress) -> Result:
    ranks = done.value if isinstance(done.value, dict) else done.outputs
    return Result(tuple(ranks), done.outputs)
