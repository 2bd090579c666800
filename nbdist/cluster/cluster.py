"""`Cluster`: live ranks, seen from the kernel or a script. Their start and end are here."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbdist.cluster import interrupts, transfer
from nbdist.cluster.connection import HeadConnection
from nbdist.cluster.dry_run import rehearse
from nbdist.cluster.origin import import_path, origin
from nbdist.cluster.repair import Repair
from nbdist.cluster.running import Running
from nbdist.cluster.timing import Timing
from nbdist.display.views import View
from nbdist.errors import ClusterError
from nbdist.options import presets
from nbdist.options.cell import CellOptions, check_ranks
from nbdist.options.cluster import CLUSTER_OPTIONS, ClusterOptions
from nbdist.options.parser import read_keywords

if TYPE_CHECKING:
    import ipyparallel


class Cluster(Running, Repair, Timing):
    """Live ranks that keep their variables from one `run` to the next. See `nbdist.start`."""

    def __init__(self, link: HeadConnection, options: ClusterOptions) -> None:
        super().__init__(link, options)
        self.stopped = False
        self.shared = False  # whether the next `with` block must leave it running
        self._client: ipyparallel.Client | None = None
        self._owner = os.getpid()
        atexit.register(self._at_exit)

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
        printed = b"".join(file.read_bytes() for file in files if file.exists())
        return printed.decode(errors="replace")

    @property
    def client(self) -> ipyparallel.Client:
        """The ipyparallel client of the ranks. An engine's id is its rank.

        The controller starts on first use, so a cluster that never needs it does not pay for it.
        """
        from nbdist import ipyparallel_adapter

        connection = self.perform("nbdist.head.ipyparallel_engines:connect").value
        self._client = ipyparallel_adapter.client_for(connection, self._client)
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
                self._head = HeadConnection()
        self._drop_jobs()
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

    def start_ranks(
        self, options: ClusterOptions, first_cell: CellOptions, view: View | None
    ) -> None:
        if options.keep is not None:
            from nbdist.protocol import cluster_record

            cluster_record.make_folder()  # fail now, not after the wait in a queue
        try:
            self.perform(
                "nbdist.head.startup.start:start",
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
            self.request("nbdist.head.ownership:release")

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
