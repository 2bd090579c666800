"""All that the head knows about its cluster."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbdist.errors import ClusterError, fault_error
from nbdist.head.backups import Backups
from nbdist.head.lineage import Lineage
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.nodes.membership import Stage
from nbdist.head.nodes.pool import NodePool
from nbdist.head.operation import Operation
from nbdist.head.outage import Outage
from nbdist.head.ownership import Ownership
from nbdist.head.ranks import Ranks
from nbdist.head.state import HeadState, StateMachine, log
from nbdist.head.vigil import Vigil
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
        mend: Callable[[Head], Coroutine[Any, Any, None]],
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
        self.needs_new_store = False
        self.outage: Outage | None = None
        self.generation = 0  # of the process groups
        self.cells = 0
        self.news: list[Note] = []  # for the next cell
        self.operations: dict[int, Operation] = {}  # until a kernel has seen them end
        self.running: Operation | None = None  # they run one at a time
        self.queued = 0  # how many of the user's wait for their turn
        self.traces: dict[int, Trace] = {}  # the last two, by the numbers of their operations
        self.controller: Controller | None = None
        self.tasks = BackgroundTasks()
        self.ranks = Ranks(folder)
        self.lineage = Lineage()
        self.backups = Backups()
        self.vigil = Vigil()
        self.nodes = self.ranks.nodes = NodePool(cluster_id, folder, self.ranks.on_event, self)
        self._mend = mend
        self._numbers = itertools.count(1)
        self._turn = asyncio.Lock()

    @property
    def has_failed(self) -> bool:
        return self.state in (HeadState.FAILED, HeadState.STOPPED)

    @property
    def is_degraded(self) -> bool:
        return self.state is HeadState.DEGRADED

    @property
    def has_ranks(self) -> bool:
        return not self.has_failed and self.state not in (HeadState.STARTING, HeadState.RELEASED)

    def enter(self, state: HeadState, reason: str) -> None:
        super().enter(state, reason)
        if self.state not in (HeadState.DEGRADED, HeadState.HEALING, HeadState.RESIZING):
            self.outage = None

    def degrade(self, loss: str = "", obstacle: str = "") -> None:
        """Begin an outage, or add to it. Whatever needs all ranks fails."""
        if not self.has_ranks:
            return
        if self.outage is None:
            runs = ((rank, rank.latest) for rank in self.ranks.all)
            cut = {rank: run.answer for rank, run in runs if run and run.operation is self.running}
            self.outage = Outage(self.running.number if self.running else 0, cut_short=cut)
        self.outage.losses += filter(None, [loss])
        if loss or obstacle:  # a loss changes what there is to do
            self.outage.obstacle = obstacle
        was_degraded = self.is_degraded
        if not was_degraded:
            self.outage.stopped.clear()  # a heal or a resize may have left them anywhere
        self.enter(HeadState.DEGRADED, self.describe_outage())
        self.end_calls(ClusterError(self.reason), spare_those_in_reach=was_degraded)
        self.tasks.start(self._mend(self))

    def describe_outage(self) -> str:
        return self.outage.describe(self.nodes, self.ranks.all, self.backups) if self.outage else ""

    def report_fault(self, reason: str, root_cause: bool = False) -> None:
        """No rank is in reach, or can come back. A root cause replaces earlier reasons."""
        if self.state is HeadState.STARTING and not self.nodes.are_chosen:
            self.announce(reason, warning=True)  # of the earlier agents, so the start allows for it
            return
        if root_cause or not self.has_failed:
            self.enter(HeadState.FAILED, reason)
        self.end_calls(fault_error(self.reason, self.way_back()))

    def way_back(self) -> str:
        """For ranks that are empty, or will be after a restart."""
        ways = self.backups.way_back(() if self.has_failed else self.ranks.all)
        return " ".join(filter(None, [ways, self.vigil.caveat(self.backups.save, self.cells)]))

    def require_no_fault(self) -> None:
        if self.has_failed:
            raise fault_error(self.reason, self.way_back())
        if self.state is HeadState.RELEASED:
            raise ClusterError(self.reason)

    def require_healthy(self) -> None:
        self.require_no_fault()
        if self.is_degraded:
            raise ClusterError(self.describe_outage())

    def new_operation(self, unattended: bool = False) -> Operation:
        operation = Operation(next(self._numbers), unattended)
        if not unattended:
            self.operations[operation.number] = operation
        return operation

    @contextlib.asynccontextmanager
    async def turn_of(self, operation: Operation) -> AsyncIterator[None]:
        if self._turn.locked() or self.outage:
            await self._wait_for_turn(operation)
        else:
            await self._turn.acquire()
        self.running = operation
        try:
            yield
        finally:
            self.running = None
            if self.state is HeadState.READY:
                for rank in self.ranks.all:
                    rank.fresh = False
            self._turn.release()

    async def _wait_for_turn(self, operation: Operation) -> None:
        status, left = "Waiting for the cell that the ranks are running", ""
        if self.outage and (self.running is None or self.running.unattended):
            status = "Waiting for the cluster to recover"
            left = " The cluster goes on recovering; %nbdist interrupt stops that."
        elif self.running and self.running.unattended:
            status = "Waiting for an automatic save"
        operation.say(status)
        self.queued += not operation.unattended
        try:
            taking = self._turn.acquire()
            await operation.unless_interrupted(taking, f"Interrupted. Nothing was run.{left}")
        finally:
            self.queued -= not operation.unattended
        operation.say("")

    def is_busy(self) -> bool:
        """A cell that has stopped at a prompt is not running."""
        states = (rank.run.operation.state(rank.number) for rank in self.ranks.all if rank.run)
        at_a_prompt = any(state in (DEBUGGING, READING_INPUT) for state in states)
        working = any(not each.done for each in self.operations.values())
        return self.vigil.is_saving or (working and not at_a_prompt)

    def end_calls(self, error: ClusterError, spare_those_in_reach: bool = False) -> None:
        """Fail all that waits for a rank, and count the ranks of lost nodes as dead."""
        self.ranks.fail_calls(error, spare_those_in_reach)
        for rank in self.ranks.all:
            if rank.node.gone:
                self.ranks.on_event(rank.slot, Exited(-signal.SIGHUP))

    def nodes_changed(self, loss: str) -> None:
        membership = self.nodes.membership
        if loss and self.state is HeadState.STARTING:
            self.report_fault(loss)
        elif loss and not membership.members:
            self.report_fault(f"{loss}\nNo node with ranks is left.")
        elif loss:
            self.degrade(loss)
        elif self.outage and membership.phase is Stage.SHORT:
            self.tasks.start(self._mend(self))
        elif self.has_ranks:
            self.announce(self.nodes.who_waits(), now_or_never=True)

    def silence_changed(self, node: AgentHandle) -> None:
        log.info("%s is %s", node.host, "silent" if node.silent else "back")
        if node.silent:
            self.degrade()
        elif self.outage:
            self.outage.were_silent.append(node)
            for done_with in (self.outage.stopped, self.outage.interrupted):
                done_with -= {rank for rank in self.ranks.all if rank.node is node}
            self.outage.obstacle = ""  # the silence may have been its cause
            self.tasks.start(self._mend(self))

    def process_ended(self, node: AgentHandle, process: str, fact: str) -> None:
        if not self.has_ranks:
            self.report_fault(fact)
        elif node in self.nodes.all:
            node.lacks_forkserver |= process != "store"
            self.needs_new_store |= node is self.nodes.all[0]
            needs_resize = self.outage and self.outage.needs_resize(self.nodes)
            fix = f"%nbdist {'resize' if needs_resize else 'heal'} starts a new one"
            empty = ", and empty ranks in place of those that ended with it" * (process != "store")
            then = f" {self.way_back()}" * bool(empty)
            self.degrade(fact, f"{fix}{empty}.{then}")

    def signalled(self, who: str, number: int) -> None:
        if self.options.autosave or self.state is HeadState.STARTING:
            self.vigil.ask_for_save(f"{who} has had {signal.Signals(number).name}", by_signal=True)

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
