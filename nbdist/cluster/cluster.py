"""`Cluster`: live ranks, seen from the kernel or a script."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from nbdist.cluster import interrupts, transfer
from nbdist.cluster.link import HeadLink
from nbdist.cluster.origin import import_path, origin
from nbdist.cluster.repair import Repair
from nbdist.cluster.result import Result
from nbdist.display.views import View, open_view
from nbdist.errors import ClusterError, OptionError
from nbdist.messages import Work
from nbdist.options.cell import CELL_OPTIONS, CellOptions
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions
from nbdist.options.parser import read_keywords
from nbdist.reports import ClusterStatus, Progress

if TYPE_CHECKING:
    import ipyparallel

_LOOK_SECONDS = 0.1  # between looks at a running operation


class Cluster(Repair):
    """Live ranks that keep their variables from one `run` to the next. See `nbdist.start`."""

    def __init__(
        self,
        options: ClusterOptions,
        first_cell: CellOptions | None = None,
        view: View | None = None,
    ) -> None:
        self.options = options
        self.stopped = False
        self.shared = False  # whether the next `with` block must leave it running
        self._client: ipyparallel.Client | None = None
        self._owner = os.getpid()
        atexit.register(self._stop_at_exit)
        try:
            with interrupts.postponed():
                self._head = HeadLink()
            self._start(options, first_cell or CellOptions(), view)
        except BaseException:
            self.stop()
            raise

    def run(self, code: str, **options: Any) -> Result:
        """Run code on the ranks and show their output. Takes the options of `%%distributed`.

        Raises RankError if it fails on any rank.
        """
        if not isinstance(code, str):
            raise OptionError(f"run takes code as text, not {type(code).__name__}.")
        return self.run_cell(code, CellOptions(**read_keywords(options, CELL_OPTIONS)))

    def run_cell(self, code: str, options: CellOptions, view: View | None = None) -> Result:
        work = Work(code=code, import_path=import_path())
        done = self.perform("nbdist.head.cell:run", view, work=work, options=options)
        return Result(tuple(done.value), done.outputs)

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
        done = self.perform("nbdist.head.cell:run", view, work=work, options=cell)
        return [outcome.value for outcome in done.value.values()]

    def push(self, variables: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Copy values to variables on every rank: `push(lr=0.1)`."""
        transfer.push(self, {**(variables or {}), **more})

    def pull(self, name: str, /, *more: str, rank: int | None = None) -> Any:
        """A variable's values as a list by rank, or one rank's. Several names give a tuple."""
        pulled = transfer.pull(self, (name, *more), rank)
        return tuple(pulled) if more else pulled[0]

    def status(self) -> ClusterStatus:
        status: ClusterStatus = self.request("nbdist.head.requests:status")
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
        changed = self.options.updated(given)
        if not self._head.alive and not self.stopped:
            with interrupts.postponed():
                self._head.close()
                self._head = HeadLink()
        self._start(changed, CellOptions(), None)

    def stop(self) -> None:
        """End the ranks and all that they started. Stopping twice is harmless."""
        with interrupts.postponed():
            self.stopped = True
            atexit.unregister(self._stop_at_exit)
            if self._client is not None:
                self._client.close(linger=0)
                self._client = None
            if hasattr(self, "_head"):
                self._head.close()

    def request(self, function: str, /, **kwargs: Any) -> Any:
        """Call a function of the head that answers at once, even during a cell."""
        return self._head.call(function, **kwargs)

    def perform(self, function: str, view: View | None = None, /, **kwargs: Any) -> Progress:
        """Have the head carry out an operation. Shows its progress and passes interrupts on."""
        with self._viewing(view) as view, interrupts.counted() as asked:
            view.cluster = self
            progress: Progress = self.request(
                "nbdist.head.requests:begin",
                function=function,
                kwargs=kwargs,
                seconds=_LOOK_SECONDS,
            )
            passed_on = 0
            while True:
                view.update(progress, self._head.folder)
                if progress.done:
                    break
                if passed_on < asked.count:
                    passed_on += 1
                    self.request("nbdist.head.requests:interrupt", operation=progress.operation)
                progress = self.request(
                    "nbdist.head.requests:watch",
                    operation=progress.operation,
                    seen=progress.version,
                    seconds=_LOOK_SECONDS,
                )
        if progress.error is not None:
            raise progress.error
        if asked.count:
            raise KeyboardInterrupt  # too late for the ranks, but it must still stop Run All
        return progress

    @contextlib.contextmanager
    def _viewing(self, view: View | None) -> Iterator[View]:
        with contextlib.nullcontext(view) if view else open_view() as shown:
            yield shown

    def _start(self, options: ClusterOptions, first_cell: CellOptions, view: View | None) -> None:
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
                self.options = self.status().options
            raise
        self.options = options

    def _stop_at_exit(self) -> None:
        if os.getpid() == self._owner:
            self.stop()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        if self.shared:
            self.shared = False
        else:
            self.stop()

    def __repr__(self) -> str:
        return f"<nbdist.Cluster {self._head.id}{', stopped' if self.stopped else ''}>"
