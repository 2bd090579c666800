"""`Cluster`: live ranks, seen from the kernel or a script."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbdist.cluster import following, interrupts, timing, transfer
from nbdist.cluster.following import Job
from nbdist.cluster.interrupts import Interrupts
from nbdist.cluster.link import HeadLink
from nbdist.cluster.origin import import_path, origin
from nbdist.cluster.rehearsal import rehearse
from nbdist.cluster.repair import Repair
from nbdist.cluster.result import Result
from nbdist.display.views import View, open_view
from nbdist.errors import ClusterError, OptionError, RankError
from nbdist.messages import Work
from nbdist.options import presets
from nbdist.options.cell import CELL_OPTIONS, CellOptions, check_ranks
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions
from nbdist.options.parser import read_keywords
from nbdist.reports import ClusterStatus, Progress

if TYPE_CHECKING:
    import ipyparallel

_RUN = "nbdist.head.cell:run"
_ASK_SECONDS = 3.0


class Cluster(Repair, timing.Timing):
    """Live ranks that keep their variables from one `run` to the next. See `nbdist.start`."""

    def __init__(self, link: HeadLink, options: ClusterOptions) -> None:
        self.options = options
        self.stopped = False
        self.shared = False  # whether the next `with` block must leave it running
        self.failed_ranks: tuple[int, ...] = ()  # those that raised in the last cell
        self._head = link
        self._jobs: list[Job] = []
        self._client: ipyparallel.Client | None = None
        self._owner = os.getpid()
        atexit.register(self._at_exit)

    @property
    def id(self) -> str:
        return self._head.process.id

    def run(self, code: str, **options: Any) -> Any:
        """Run code on the ranks and show their output. Takes the options of `%%distributed`.

        Gives a Result, or with `background=True` a Job. Raises RankError if any rank fails.
        """
        if not isinstance(code, str):
            raise OptionError(f"run takes code as text, not {type(code).__name__}.")
        cell = CellOptions(**read_keywords(options, CELL_OPTIONS))
        return self.begin_cell(code, cell) if cell.background else self.run_cell(code, cell)

    def run_cell(self, code: str, options: CellOptions, view: View | None = None) -> Result:
        work = Work(code=code, import_path=import_path())
        with (
            contextlib.nullcontext(view) if view else open_view() as shown,
            timing.showing_trace(self, shown, options.trace),
            self._noting_failures(),
        ):
            return _result(self.perform(timing.runner(options), shown, work=work, options=options))

    def begin_cell(self, code: str, options: CellOptions) -> Job:
        options.check_against(self.world_size)
        work = Work(code=code, import_path=import_path())
        with interrupts.postponed():
            kwargs = {"work": work, "options": options}
            progress = following.begin(self._head, timing.runner(options), kwargs, 0)
            return self.follow_in_background(progress, options.trace)

    def follow_in_background(self, progress: Progress, traced: bool = False) -> Job:
        """Show an operation in the calling cell, while the kernel goes on to others."""
        view = open_view(background=True)
        view.cluster = self

        def see_through() -> Result:
            with view, timing.showing_trace(self, view, traced), self._noting_failures():
                return _result(following.follow(self._head, progress, view, Interrupts(), False))

        self._jobs = [job for job in self._jobs if not job.done or job.failed]
        self._jobs.append(Job(self._head, progress.operation, see_through))
        return self._jobs[-1]

    def wait(self) -> None:
        """Wait for the background cells. Raises the error of one that failed."""
        while self._jobs:
            try:
                self._jobs[0].wait()
            finally:
                if self._jobs[0].done:
                    del self._jobs[0]

    def interrupt(self) -> bool:
        """Interrupt what the ranks run, and the background cells behind it. False if nothing."""
        running = [job for job in self._jobs if not job.done]
        for job in reversed(running):
            job.interrupt()
        return bool(running) or following.interrupt(self._head)

    def call(
        self,
        function: str,
        kwargs: Mapping[str, Any] | None = None,
        view: View | None = None,
        **options: Any,
    ) -> list[Any]:
        """Run `module:function` on the ranks as if it were a cell, and give its values by rank."""
        work = Work(function=function, kwargs=kwargs or {}, import_path=import_path())
        cell = CellOptions(**read_keywords(options, CELL_OPTIONS))
        done = self.perform(_RUN, view, work=work, options=cell)
        return [outcome.value for outcome in done.value.values()]

    def push(self, variables: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Copy values to variables on every rank: `push(lr=0.1)`."""
        transfer.push(self, {**(variables or {}), **more})

    def pull(self, name: str, /, *more: str, rank: int | None = None) -> Any:
        """A variable's values as a list by rank, or one rank's. Several names give a tuple."""
        pulled = transfer.pull(self, (name, *more), rank)
        return tuple(pulled) if more else pulled[0]

    def logs(self, rank: int) -> str:
        """All that a rank has printed."""
        check_ranks((transfer.read_rank(rank, "rank"),), self.world_size, "logs")
        files = (Path(self._head.process.folder, f"rank-{rank}.log{end}") for end in (".old", ""))
        return b"".join(file.read_bytes() for file in files if file.exists()).decode(
            errors="replace"
        )

    def status(self, detailed: bool = False) -> ClusterStatus:
        """A detailed one also asks Slurm afresh, and lists the ports that are open."""
        status: ClusterStatus = self.request("nbdist.head.status:status", detailed=detailed)
        return status

    @property
    def world_size(self) -> int:
        return len(self.status().ranks)

    @property
    def client(self) -> ipyparallel.Client:
        """The ipyparallel client of the ranks. An engine's id is its rank.

        The controller starts on first use, so a cluster that never needs it does not pay for it.
        """
        from nbdist import ipp_adapter

        connection = self.perform("nbdist.head.engines:connect").value
        self._client = ipp_adapter.client_for(connection, self._client)
        return self._client

    def restart(self, **options: Any) -> None:
        """Replace the ranks with empty ones. Options that are not given stay as they were."""
        self.restart_with(read_keywords(options, CLUSTER_OPTIONS))

    def restart_with(self, given: Mapping[str, Any]) -> None:
        changed = presets.resolve(given, self.options)
        if changed.dry_run:
            rehearse(changed)
            return
        if not self._head.process.alive and not self.stopped:
            with interrupts.postponed():
                self._head.close()
                self._head.process.end()
                self._head = HeadLink()
        for job in reversed(self._jobs):
            job.interrupt()
        self._jobs = []
        try:
            self.start_ranks(changed, CellOptions(), None)
        except KeyboardInterrupt:
            # With no ranks left, only a job that may have queued for hours is worth holding on to.
            with contextlib.suppress(ClusterError):
                if (status := self.status()).fault and status.launcher != "slurm":
                    self.stop()
            raise

    def resize(self) -> str:
        """Take in the nodes that wait. The ranks that there are keep their variables."""
        return str(self.perform("nbdist.head.resize:resize").value)

    def stop(self) -> None:
        """End the ranks and all that they started. Stopping twice is harmless.

        A kept cluster that another kernel has taken over is left to that kernel.
        """
        with interrupts.postponed():
            ours = not self.stopped and not self.is_driven_elsewhere()
            self.hang_up()
            if ours:
                self._head.process.end()

    def hang_up(self) -> None:
        self.stopped = True
        atexit.unregister(self._at_exit)
        self._head.close()
        if self._client is not None:
            self._client.close(linger=0)
            self._client = None

    def is_driven_elsewhere(self) -> bool:
        if self.options.keep is None:
            return False
        from nbdist.cluster import kept

        return kept.is_driven_elsewhere(self._head)

    def request(self, function: str, /, **kwargs: Any) -> Any:
        """Call a function of the head that answers at once, even during a cell."""
        return self._head.call(function, **kwargs)

    def ask(
        self,
        function: str,
        kwargs: Mapping[str, Any],
        ranks: Sequence[int] | None = None,
        seconds: float = _ASK_SECONDS,
    ) -> list[Any]:
        """Call a function on the ranks' side threads. A rank that holds its GIL cannot answer."""
        return self._head.ask_ranks(function, kwargs, ranks, seconds)

    def perform(self, function: str, view: View | None = None, /, **kwargs: Any) -> Progress:
        """Have the head carry out an operation. Shows its progress and passes interrupts on."""
        shown = contextlib.nullcontext(view) if view else open_view()
        with shown as view, interrupts.counted() as asked:
            view.cluster = self
            progress = following.begin(self._head, function, kwargs, following.LOOK_SECONDS)
            return following.follow(
                self._head, progress, view, asked, self.options.keep is not None
            )

    @contextlib.contextmanager
    def _noting_failures(self) -> Iterator[None]:
        try:
            yield
        except RankError as error:
            self.failed_ranks = error.ranks
            raise
        self.failed_ranks = ()

    def start_ranks(
        self, options: ClusterOptions, first_cell: CellOptions, view: View | None
    ) -> None:
        if options.keep is not None:
            from nbdist import records

            records.make_folder()  # fail now, not after the wait in a queue
        try:
            self.perform(
                "nbdist.head.startup:start",
                view,
                options=options,
                origin=origin(),
                import_path=list(import_path()),
                first_cell=first_cell,
            )
        except KeyboardInterrupt:
            with contextlib.suppress(ClusterError):  # the start may have finished all the same
                self._adopt(self.status().options)
            raise
        self._adopt(options)

    def _adopt(self, options: ClusterOptions) -> None:
        was_kept, self.options = self.options.keep is not None, options
        if options.keep is not None:
            from nbdist.cluster import kept

            kept.keep(self._head, options.keep)
        elif was_kept:
            self.request("nbdist.head.keeping:release")

    def _at_exit(self) -> None:
        if os.getpid() == self._owner and self.options.keep is None:
            self.stop()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        if self.shared:
            self.shared = False
        else:
            self.stop()

    def __repr__(self) -> str:
        return f"<nbdist.Cluster {self.id}{', stopped' if self.stopped else ''}>"


def _result(done: Progress) -> Result:
    ranks = done.value if isinstance(done.value, dict) else done.outputs
    return Result(tuple(ranks), done.outputs)
