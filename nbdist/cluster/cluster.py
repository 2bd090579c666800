"""`Cluster`: live ranks, seen from the kernel or a script. All its public methods are here."""

from __future__ import annotations

import atexit
import contextlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from nbdist.cluster import interrupts, operations, transfer
from nbdist.cluster.cells import CellRunner, Job, Result
from nbdist.cluster.connection import ASK_SECONDS, HeadConnection, HeadDied
from nbdist.cluster.dry_run import describe_start
from nbdist.cluster.origin import import_path, origin
from nbdist.display.views import View
from nbdist.errors import ClusterError, Error, OptionError
from nbdist.head.api import on_head
from nbdist.options import presets, values
from nbdist.options.cell import CELL_OPTIONS, CellOptions, check_ranks
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions
from nbdist.options.expression import DIFF_OPTIONS, read_expression
from nbdist.options.parser import read_keywords
from nbdist.protocol.replicas import KEY
from nbdist.protocol.rpc import Call, bind_operation, bind_request
from nbdist.protocol.status import ClusterStatus, Progress

if TYPE_CHECKING:
    import ipyparallel

    from nbdist.metrics.table import Metrics
    from nbdist.timings.sweeps.results import CollectivesResult, P2PResult
    from nbdist.timings.tracing.trace import Trace
    from nbdist.values.diff import Diff
    from nbdist.values.show import Overview

# As in trainer.model, models[0] or state['model'].
_PATH = re.compile(rf"[^\W\d]\w*(\.[^\W\d]\w*|\[[0-9]+\]|\['{KEY}'\])*")
# They work, but Tab does not offer them.
_PLUMBING = {
    *("ask", "begin_cell", "call", "connection", "follow_in_background", "hang_up"),
    *("is_driven_elsewhere", "perform", "request", "restart_with", "run_cell", "shared"),
    "start_ranks",
}


class Cluster:
    """Live ranks that keep their variables from one `run` to the next. See `nbdist.start`."""

    def __init__(self, connection: HeadConnection, options: ClusterOptions) -> None:
        self.connection = connection
        self.options = options
        self.stopped = False
        self.shared = False  # whether `start` has given it again, so that `with` leaves it running
        self._cells = CellRunner(connection)
        self._blocks: list[bool] = []  # for each open `with`, whether its end stops the cluster
        self._client: ipyparallel.Client | None = None
        self._owner = os.getpid()
        atexit.register(self._at_exit)

    # Cells and variables

    def run(self, code: str, **options: Any) -> Any:
        """Run code on the ranks and show their output. Takes the options of `%%distributed`.

        Gives a Result, or with `background=True` a Job. Raises RankError if any rank fails.
        """
        if not isinstance(code, str):
            raise OptionError(f"run takes code as text, not {type(code).__name__}.")
        cell = CellOptions(**read_keywords(options, CELL_OPTIONS))
        return self.begin_cell(code, cell) if cell.background else self.run_cell(code, cell)

    def wait(self) -> None:
        """Wait for the background cells. Raises the error of one that failed."""
        self._cells.wait()

    def interrupt(self) -> bool:
        """Interrupt what the ranks run, and the background cells behind it. False if nothing."""
        return self._cells.interrupt()

    @property
    def failed_ranks(self) -> tuple[int, ...]:
        """Those that raised in the last cell."""
        return self._cells.failed_ranks

    def push(self, variables: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Copy values to variables on every rank: `push(lr=0.1)`."""
        transfer.push(self.connection, {**(variables or {}), **more})

    def pull(self, name: str, /, *more: str, rank: int | None = None) -> Any:
        """A variable's values as a list by rank, or one rank's. Several names give a tuple."""
        pulled = transfer.pull(self.connection, (name, *more), rank)
        return tuple(pulled) if more else pulled[0]

    def eval(self, expression: str, /, *, rank: int | None = None) -> Any:
        """An expression's values as a list by rank, or one rank's. It waits for running cells."""
        return transfer.evaluate(self.connection, read_expression(expression, "eval"), rank)

    @property
    def client(self) -> ipyparallel.Client:
        """The ipyparallel client of the ranks. An engine's id is its rank.

        The controller starts on first use, so a cluster that never needs it does not pay for it.
        """
        from nbdist import ipyparallel_adapter

        connect = bind_operation(on_head.ipyparallel_engines.connect)
        found = operations.perform(self.connection, connect)
        self._client = ipyparallel_adapter.client_for(found, self._client)
        return self._client

    # Looking

    @property
    def id(self) -> str:
        return self.connection.process.id

    @property
    def world_size(self) -> int:
        return len(self.status().ranks)

    def status(self, detailed: bool = False) -> ClusterStatus:
        """A detailed one also asks Slurm afresh, and lists the ports that are open."""
        return self.connection.request(on_head.status.status, bool(detailed))

    def logs(self, rank: int | Literal["head"]) -> str:
        """All that a rank has printed, or the head's own log, which can be read after its death."""
        if isinstance(rank, str) and rank == "head":
            gone = "The log was deleted when the cluster was stopped.\n"
            return self.connection.process.log("head") or gone
        number = transfer.read_rank(rank, "rank")
        check_ranks((number,), self.world_size, "logs")
        return self.connection.process.log(f"rank-{number}")

    def stacks(self) -> str:
        """Where every rank is now, with equal stacks folded. It answers during a cell too."""
        return self.connection.request(on_head.hangs.stacks.of_all)

    def show(
        self, expression: str, /, *, ranks: int | str | Iterable[int] | None = None
    ) -> Overview:
        """A summary of an expression's value on each rank, or a DTensor's or a model's layout."""
        text, given = read_expression(expression, "show"), _read_looking(ranks=ranks)
        show = bind_operation(on_head.values.show.show, text, given.get("ranks"))
        return operations.perform(self.connection, show)

    def peek(
        self, expression: str, /, *, ranks: int | str | Iterable[int] | None = None
    ) -> Overview:
        """Like `show`, but it answers during a cell, and sees the local variables there too."""
        text, given = read_expression(expression, "peek"), _read_looking(ranks=ranks)
        return self.connection.request(on_head.values.peek.peek, text, given.get("ranks"))

    def diff(
        self,
        expression: str,
        /,
        *,
        rtol: float = 0,
        atol: float = 0,
        ranks: int | str | Iterable[int] | None = None,
    ) -> Diff:
        """Where an expression's values differ between ranks. `.equal` says whether they agree."""
        text = read_expression(expression, "diff")
        given = _read_looking(rtol=rtol, atol=atol, ranks=ranks)
        how = given.get("rtol", 0.0), given.get("atol", 0.0), given.get("ranks")
        diff = bind_operation(on_head.values.diff.diff, text, *how)
        return operations.perform(self.connection, diff)

    @property
    def metrics(self) -> Metrics:
        """What the ranks have logged with `nbdist.log`."""
        from nbdist.metrics.table import Metrics

        request = self.connection.request
        return Metrics(request(on_head.metrics.latest), lambda: request(on_head.metrics.clear))

    # Recovery. Each gives its report.

    def heal(self) -> str:
        """Rebuild the process groups in place, and replace any dead rank."""
        heal = bind_operation(on_head.recovery.heal.heal_on_demand)
        return operations.perform(self.connection, heal)

    def refill(
        self,
        *names: str,
        rank: int | None = None,
        into: int | str | Iterable[int] | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> str:
        """Copy the variables that replaced ranks lack, or those named, each from a replica."""
        if names:
            transfer.check_names(names, "refill")
        source = None if rank is None else transfer.read_rank(rank, "--rank")
        how = _read_copying(into, force, dry_run)
        refill = bind_operation(on_head.refill_sync.refill, names, source, *how)
        return operations.perform(self.connection, refill)

    def sync(
        self,
        *names: str,
        rank: int = 0,
        into: int | str | Iterable[int] | None = None,
        force: bool = False,
        dry_run: bool = False,
    ) -> str:
        """Make models, optimizers or other variables equal to one rank's, in place."""
        if not names:
            raise OptionError("Nothing to sync.\nName the variables: %nbdist sync model optimizer")
        for name in names:
            if not isinstance(name, str) or not _PATH.fullmatch(name):
                raise values.refuse("sync", "names such as model or trainer.model", name)
        source, how = transfer.read_rank(rank, "--rank"), _read_copying(into, force, dry_run)
        sync = bind_operation(on_head.refill_sync.sync, names, source, *how)
        return operations.perform(self.connection, sync)

    # Snapshots and saves. Each gives its report.

    def snapshot(self, *, drop: bool = False) -> str:
        """Keep every rank's variables and random states in memory, in place of any earlier ones."""
        taking = on_head.snapshots.taking
        step = taking.drop if values.switch(drop, "--drop") else taking.snapshot
        return operations.perform(self.connection, bind_operation(step))

    def rollback(self) -> str:
        """Take all ranks back to the snapshot, which stays."""
        rollback = bind_operation(on_head.snapshots.rollback.rollback)
        return operations.perform(self.connection, rollback)

    def save(self, folder: str | os.PathLike[str], /, *names: str) -> str:
        """Write all variables, or those named, to a folder that all nodes share."""
        save = bind_operation(on_head.saves.saving.save, *_read_save(folder, names, "save"))
        return operations.perform(self.connection, save)

    def load(self, folder: str | os.PathLike[str], /, *names: str) -> str:
        """Load a save, or the named variables of it. That runs the pickled code in it."""
        what = _read_save(folder, names, "load")
        load = bind_operation(on_head.saves.loading.load, *what, import_path())
        return operations.perform(self.connection, load)

    # Timings

    def p2p(self, **options: Any) -> P2PResult:
        """Time sends between pairs of ranks: `p2p(sizes=[40000, "1MiB"], pairs=[(0, 1)])`.

        The options are sizes, pairs, backend, budget and window, as for `%nbdist p2p`.
        """
        from nbdist.timings.options import P2P_OPTIONS, P2POptions

        checked = P2POptions(**read_keywords(options, P2P_OPTIONS))
        sweep = bind_operation(on_head.timings.sweeps.p2p, checked)
        return operations.perform(self.connection, sweep)

    def collectives(self, **options: Any) -> CollectivesResult:
        """Time all_reduce, all_gather, reduce_scatter, broadcast and all_to_all over sizes.

        The options are sizes, ops, ranks, backend and budget, as for `%nbdist collectives`.
        """
        from nbdist.timings.options import COLLECTIVE_OPTIONS, CollectiveOptions

        checked = CollectiveOptions(**read_keywords(options, COLLECTIVE_OPTIONS))
        sweep = bind_operation(on_head.timings.sweeps.collectives, checked)
        return operations.perform(self.connection, sweep)

    @property
    def trace(self) -> Trace | None:
        """The trace of the latest cell that ran with --trace or --profile."""
        return self.connection.request(on_head.timings.trace.latest)

    # Start and end

    def restart(self, **options: Any) -> None:
        """Replace the ranks with empty ones. Options that are not given stay as they were."""
        self.restart_with(read_keywords(options, CLUSTER_OPTIONS))

    def resize(self) -> str:
        """Take in the nodes that wait, and leave out silent or lost ones. Others keep variables."""
        return operations.perform(self.connection, bind_operation(on_head.resize.resize))

    def stop(self) -> None:
        """End the ranks and all that they started. Stopping twice is harmless.

        A kept cluster that another kernel has taken over is left to that kernel.
        """
        with interrupts.postponed():
            ours = not self.stopped and not self.is_driven_elsewhere()
            self.hang_up()
            if ours:
                self.connection.process.end()

    def __enter__(self) -> Cluster:
        self._blocks.append(not (self.shared or self._blocks))
        return self

    def __exit__(self, *_: object) -> None:
        if not self._blocks or self._blocks.pop():
            self.stop()

    def __repr__(self) -> str:
        return f"<nbdist.Cluster {self.id}{', stopped' if self.stopped else ''}>"

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in _PLUMBING]

    # For the magics, which have read their options already

    def run_cell(self, code: str, options: CellOptions, view: View | None = None) -> Result:
        return self._cells.run(code, options, view)

    def begin_cell(self, code: str, options: CellOptions) -> Job:
        options.check_against(self.world_size)
        return self._cells.begin(code, options)

    def follow_in_background(self, progress: Progress, traced: bool = False) -> Job:
        return self._cells.follow_in_background(progress, traced)

    def restart_with(self, given: Mapping[str, Any]) -> None:
        changed = presets.resolve(given, self.options)
        if changed.dry_run:
            describe_start(changed)
            return
        self._cells.drop_jobs()
        try:
            self.status()  # a head that is ending answers nothing, so this waits for its end
        except HeadDied:
            self._replace_head()
        try:
            self.start_ranks(changed, CellOptions(), None)
        except (Error, KeyboardInterrupt) as error:
            with contextlib.suppress(ClusterError):
                if (status := self._status_or_give_up()).fault:  # a refusal keeps the ranks
                    self._close_client()
                    # Only a job that may have queued for hours is worth holding on to.
                    if isinstance(error, KeyboardInterrupt) and not status.holds_nodes:
                        self.stop()
            raise
        self._close_client()

    def start_ranks(
        self, options: ClusterOptions, first_cell: CellOptions, view: View | None
    ) -> None:
        if options.keep is not None:
            from nbdist.protocol import cluster_record

            cluster_record.make_folder()  # fail now, not after the wait in a queue
        start = bind_operation(
            on_head.startup.start.start, options, origin(), list(import_path()), first_cell
        )
        try:
            operations.perform(self.connection, start, view)
        except KeyboardInterrupt:
            with contextlib.suppress(ClusterError):  # the start may have finished all the same
                self._adopt(self._status_or_give_up().options)
            raise
        self._adopt(options)

    def hang_up(self) -> None:
        self.stopped = True
        atexit.unregister(self._at_exit)
        self.connection.close()
        self._close_client()

    def is_driven_elsewhere(self) -> bool:
        if self.options.keep is None:
            return False
        from nbdist.cluster import kept

        return kept.is_driven_elsewhere(self.connection)

    # Calls by "module:function", as released. nbdist's own are typed: see `protocol.rpc`.

    def request(self, function: str, /, **kwargs: Any) -> Any:
        return self.connection.send(Call(function, kwargs))

    def perform(self, function: str, view: View | None = None, /, **kwargs: Any) -> Progress:
        return operations.see_through(self.connection, Call(function, kwargs), view)

    def ask(
        self,
        function: str,
        kwargs: Mapping[str, Any],
        ranks: Sequence[int] | None = None,
        seconds: float = ASK_SECONDS,
    ) -> list[Any]:
        return self.connection.ask_ranks(Call(function, kwargs), ranks and list(ranks), seconds)

    def call(
        self,
        function: str,
        kwargs: Mapping[str, Any] | None = None,
        view: View | None = None,
        **options: Any,
    ) -> list[Any]:
        cell = CellOptions(**read_keywords(options, CELL_OPTIONS))
        return operations.call_ranks(self.connection, Call(function, kwargs or {}), view, cell)

    def _close_client(self) -> None:
        """Once its controller has ended, it would dial whoever gets those ports next."""
        client, self._client = self._client, None
        if client is not None:
            client.close(linger=0)

    def _status_or_give_up(self) -> ClusterStatus:
        """After an interrupt, a silent head must not hold the kernel again."""
        return self.connection.send(bind_request(on_head.status.status), 2 * ASK_SECONDS)

    def _replace_head(self) -> None:
        """The dead head's log stays at the start of the new one's, for a bug report."""
        with interrupts.postponed():
            dead = self.connection
            log = dead.process.log("head")
            dead.close()
            self._close_client()
            dead.process.end()
            self.connection = self._cells.connection = HeadConnection()
        with contextlib.suppress(OSError):
            Path(self.connection.process.folder, "head.log.old").write_text(log, "utf-8")

    def _adopt(self, options: ClusterOptions) -> None:
        self.options = options
        if options.keep is not None:
            from nbdist.cluster import kept

            kept.keep(self.connection, options.keep)
        elif self.connection.kept:
            self.connection.request(on_head.requests.release)
        self.connection.kept = options.keep is not None

    def _at_exit(self) -> None:
        if os.getpid() == self._owner and self.options.keep is None:
            self.stop()


def _read_looking(**options: Any) -> dict[str, Any]:
    return read_keywords(options, DIFF_OPTIONS)


def _read_copying(into: Any, force: Any, dry_run: Any) -> tuple[Sequence[int] | None, bool, bool]:
    targets = None if into is None else values.number_list(into, "--into")
    return targets, values.switch(force, "--force"), values.switch(dry_run, "--dry-run")


def _read_save(folder: Any, names: Sequence[str], verb: str) -> tuple[str, Sequence[str]]:
    if names:
        transfer.check_names(names, verb)
    return values.folder(folder, verb), tuple(dict.fromkeys(names))
