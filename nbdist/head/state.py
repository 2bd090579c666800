"""All that the head knows about its cluster."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Callable
from pathlib import Path

from nbdist.errors import ClusterError, fault_error
from nbdist.head.nodes.pool import NodePool
from nbdist.head.operation import Operation
from nbdist.head.ranks import Ranks
from nbdist.options.cluster import ClusterOptions
from nbdist.protocol.agent_config import ForkserverConfig
from nbdist.protocol.events import Exited
from nbdist.protocol.rpc import resolve
from nbdist.protocol.status import Note

_MOST_NEWS = 20


class Head:
    def __init__(self, cluster_id: str, folder: Path) -> None:
        self.id = cluster_id
        self.folder = folder
        self.options = ClusterOptions()
        self.recipe = ForkserverConfig("", {}, [], [])
        self.backend = "none"  # as torch was given it
        self.sockets_only = False  # NCCL, for shared GPUs. A rank keeps the network that it chose.
        self.store = ("", 0)
        self.generation = 0  # of the process groups
        self.cells = 0
        self.starting = False
        self.fault = ""  # why no cell can run until a restart
        self.faulted = asyncio.Event()
        self.outage = ""  # why none can run until an elastic cluster has its new size
        self.news: list[Note] = []  # for the next cell
        self.operations: dict[int, Operation] = {}  # until a kernel has seen them end
        self.turn = asyncio.Lock()  # operations run one at a time
        self.leaving = asyncio.Event()
        self.before_restart: list[Callable[[], None]] = []  # each is called once, also at the end
        self.ranks = Ranks(folder)
        self.nodes = self.ranks.nodes = NodePool(cluster_id, folder, self.ranks.on_event, self)

    def report_fault(self, reason: str, root_cause: bool = False) -> None:
        """Something that all ranks depend on is gone. A root cause replaces earlier reasons."""
        self.fault = reason if root_cause else self.fault or reason
        self.faulted.set()
        self.end_calls(fault_error(self.fault))

    def clear_fault(self) -> None:
        self.fault = self.outage = ""
        self.faulted.clear()

    def require_no_fault(self) -> None:
        if self.fault:
            raise fault_error(self.fault)

    def require_sound(self) -> None:
        self.require_no_fault()
        if self.outage:
            raise ClusterError(self.outage)

    def end_calls(self, error: ClusterError) -> None:
        """Fail all that waits for a rank, and count the ranks of lost nodes as dead."""
        self.ranks.fail_calls(error)
        for rank in self.ranks.all:
            if rank.node.gone:
                self.ranks.on_event(rank.slot, Exited(-signal.SIGHUP))

    def nodes_changed(self, loss: str) -> None:
        if not self.starting:
            resolve("nbdist.head.resize:on_change")(self, loss)
        elif loss:
            self.report_fault(loss)

    def announce(self, text: str, warning: bool = False, now_or_never: bool = False) -> None:
        running = next((each for each in self.operations.values() if not each.done), None)
        if running:
            running.note(text, warning)
        elif not now_or_never:
            self.keep_for_next_cell(Note(text, warning))

    def keep_for_next_cell(self, note: Note) -> None:
        if note not in self.news:
            self.news = [*self.news, note][-_MOST_NEWS:]

    def remind(self, operation: Operation) -> None:
        """At the start of a cell: what has happened since the last, and what is about to."""
        for note in self.news:
            operation.note(note.text, note.warning)
        self.news = []
        if waiting := self.nodes.who_waits():
            operation.note(waiting)
        if self.nodes.launcher and (reminder := self.nodes.launcher.reminder()):
            operation.note(reminder, warning=True)

    def drop_ranks(self) -> None:
        self.ranks.forget()
        while self.before_restart:
            self.before_restart.pop()()
