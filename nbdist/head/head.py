"""All that the head knows about its cluster."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import signal
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from nbdist.errors import ClusterError, fault_error
from nbdist.head.nodes.pool import NodePool
from nbdist.head.operation import Operation
from nbdist.head.ownership import Ownership
from nbdist.head.ranks import Ranks
from nbdist.head.state import HeadState, StateMachine, log
from nbdist.options.cluster import ClusterOptions
from nbdist.protocol.agent_config import ForkserverConfig
from nbdist.protocol.events import DEBUGGING, READING_INPUT, Exited
from nbdist.protocol.status import Note
from nbdist.system.tasks import BackgroundTasks

if TYPE_CHECKING:
    from nbdist.head.ipyparallel_controller import Controller
    from nbdist.timings.tracing.trace import Trace

_MOST_NEWS = 20


class Head(StateMachine):
    def __init__(
        self,
        cluster_id: str,
        folder: Path,
        ownership: Ownership,
        on_nodes_changed: Callable[[Head, str], None],
    ) -> None:
        super().__init__()
        self.id = cluster_id
        self.folder = folder
        self.ownership = ownership
        self.options = ClusterOptions()
        self.forkserver_config = ForkserverConfig("", {}, [], [])
        self.backend = "none"  # as torch was given it
        self.sockets_only = False  # NCCL, for shared GPUs. A rank keeps the network that it chose.
        self.store = ("", 0)
        self.generation = 0  # of the process groups
        self.cells = 0
        self.news: list[Note] = []  # for the next cell
        self.operations: dict[int, Operation] = {}  # until a kernel has seen them end
        self.running: Operation | None = None  # they run one at a time
        self.traces: dict[int, Trace] = {}  # the last two, by the numbers of their operations
        self.controller: Controller | None = None
        self.tasks = BackgroundTasks()
        self.ranks = Ranks(folder)
        self.nodes = self.ranks.nodes = NodePool(cluster_id, folder, self.ranks.on_event, self)
        self._on_nodes_changed = on_nodes_changed
        self._numbers = itertools.count(1)
        self._turn = asyncio.Lock()

    @property
    def has_failed(self) -> bool:
        return self.state in (HeadState.FAILED, HeadState.STOPPED)

    @property
    def is_degraded(self) -> bool:
        return self.state is HeadState.DEGRADED

    def report_fault(self, reason: str, root_cause: bool = False) -> None:
        """Something that all ranks depend on is gone. A root cause replaces earlier reasons."""
        if root_cause or not self.has_failed:
            self.enter(HeadState.FAILED, reason)
        self.end_calls(fault_error(self.reason))

    def require_no_fault(self) -> None:
        if self.has_failed:
            raise fault_error(self.reason)

    def require_healthy(self) -> None:
        self.require_no_fault()
        if self.is_degraded:
            raise ClusterError(self.reason)

    def new_operation(self) -> Operation:
        operation = Operation(next(self._numbers))
        self.operations[operation.number] = operation
        return operation

    @contextlib.asynccontextmanager
    async def turn_of(self, operation: Operation) -> AsyncIterator[None]:
        if self._turn.locked():
            operation.say("Waiting for the cell that the ranks are running")
            await operation.unless_interrupted(
                self._turn.acquire(), "Interrupted. Nothing was run."
            )
            operation.say("")
        else:
            await self._turn.acquire()
        self.running = operation
        try:
            yield
        finally:
            self.running = None
            self._turn.release()

    def is_busy(self) -> bool:
        """A cell that has stopped at a prompt is not running."""
        states = (rank.run.operation.state(rank.number) for rank in self.ranks.all if rank.run)
        at_a_prompt = any(state in (DEBUGGING, READING_INPUT) for state in states)
        return not at_a_prompt and any(not each.done for each in self.operations.values())

    def end_calls(self, error: ClusterError) -> None:
        """Fail all that waits for a rank, and count the ranks of lost nodes as dead."""
        self.ranks.fail_calls(error)
        for rank in self.ranks.all:
            if rank.node.gone:
                self.ranks.on_event(rank.slot, Exited(-signal.SIGHUP))

    def nodes_changed(self, loss: str) -> None:
        if self.state is not HeadState.STARTING:
            self._on_nodes_changed(self, loss)
        elif loss:
            self.report_fault(loss)

    def announce(self, text: str, warning: bool = False, now_or_never: bool = False) -> None:
        log.log(logging.WARNING if warning else logging.INFO, "%s", text)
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
        self.stop_controller()

    def stop_controller(self) -> None:
        controller, self.controller = self.controller, None
        if controller:
            controller.stop()
