"""The head's table of ranks: calling them, and receiving what they say."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from nbdist.errors import ClusterError
from nbdist.head.logs import RankLogs
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.nodes.pool import NodePool
from nbdist.head.operation import Operation
from nbdist.head.pending import PendingCalls
from nbdist.head.state import log
from nbdist.metrics.store import MetricStore
from nbdist.node.api import on_agent
from nbdist.output.events import Clear, Display, Text
from nbdist.output.transcript import Output, Transcript
from nbdist.placement.layout import Observed
from nbdist.placement.plan import RankPlacement
from nbdist.protocol import rpc
from nbdist.protocol.events import (
    RUNNING,
    Answer,
    Began,
    Exited,
    Logged,
    RankEvent,
    Signalled,
    State,
    ToRanks,
)
from nbdist.protocol.metrics import unpack_points
from nbdist.protocol.recovery import ReleasedGroups
from nbdist.protocol.rpc import Call, P, R
from nbdist.protocol.run import Outcome, RunRequest
from nbdist.rank.api import on_rank
from nbdist.system import processes

_CRASH = "Fatal Python error: "
_DYING_S = 2.0


class RankDied(ClusterError):
    """A call cannot be answered, because the rank's process has ended."""


class Assignment(NamedTuple):
    """A RunRequest that a rank has been sent."""

    operation: Operation
    answer: asyncio.Future[Outcome]


@dataclass(eq=False)
class Rank:
    number: int
    slot: int
    node: AgentHandle
    placement: RankPlacement
    pid: int = 0
    device: str = ""
    observed: Observed | None = None
    exit_status: int | None = None
    out_of_memory: bool = False
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)
    last_output: str = ""  # the end of all that it has printed
    crash_dump: str = ""  # what faulthandler has written
    calls: PendingCalls = field(default_factory=PendingCalls)
    runs: int = 0  # how many it has been sent
    run: Assignment | None = None  # the one under way
    latest: Assignment | None = None  # the last one, whose answer comes even after an outage
    released: asyncio.Future[ReleasedGroups] | None = None  # its groups, until they are healed
    began: bool = False
    fresh: bool = False  # a heal that has yet to come through has made it
    replaced: bool = False  # it came after the start, empty, and has not been refilled
    between_cells: Transcript | None = None
    owed_points: int = 0  # it has logged them, and its GPU has yet to compute them

    @property
    def alive(self) -> bool:
        return self.exit_status is None

    @property
    def in_reach(self) -> bool:
        return self.alive and not self.node.out_of_reach

    @property
    def serves_in_outage(self) -> bool:
        """The next heal may end a fresh rank unasked, so it must not get variables."""
        return self.in_reach and not self.fresh

    def death(self) -> RankDied:
        return RankDied(f"Rank {self.number} {processes.describe_exit(self.exit_status)}.")


class Ranks:
    nodes: NodePool

    def __init__(self, folder: Path) -> None:
        self.all: list[Rank] = []  # by number
        self.failed_with: ClusterError | None = None  # what `fail_calls` was last given
        self.logs = RankLogs(folder)
        self.metrics = MetricStore()
        self._by_slot: dict[int, Rank] = {}
        self._slots = itertools.count()
        self._ids = itertools.count()

    async def fork(
        self, places: Sequence[tuple[int, AgentHandle, RankPlacement]], replacing: bool = False
    ) -> list[Rank]:
        """Start a process for each place, instead of any rank with that number."""
        new = [
            Rank(number, next(self._slots), node, placement, replaced=replacing, fresh=replacing)
            for number, node, placement in places
        ]
        numbered = {rank.number: rank for rank in (*self.all, *new)}
        self.all = [numbered[number] for number in sorted(numbered)]
        self._by_slot.update({rank.slot: rank for rank in new})

        async def fork_on(node: AgentHandle, ranks: list[Rank]) -> None:
            pids = await self.nodes.call(node, on_agent.fork_ranks, [rank.slot for rank in ranks])
            for rank, pid in zip(ranks, pids, strict=True):
                rank.pid = pid

        await asyncio.gather(*(fork_on(*each) for each in _by_node(new).items()))
        return new

    def call(
        self, on: Iterable[Rank], function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> dict[Rank, asyncio.Future[R]]:
        """Call a function of `on_rank` on each rank's main thread, once that is free."""
        return self.send(on, rpc.bind(function, *args, **kwargs))

    def ask(
        self, on: Iterable[Rank], function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> dict[Rank, asyncio.Future[R]]:
        """Call a function on each rank's side thread, which answers during a cell too."""
        return self.send(on, rpc.bind(function, *args, **kwargs), side=True)

    def send(
        self, on: Iterable[Rank], call: Call[R], side: bool = False
    ) -> dict[Rank, asyncio.Future[R]]:
        call_id = next(self._ids)
        request = rpc.encode(call_id, call, side)
        answers = {rank: rank.calls.expect(call_id) for rank in on}
        for rank in answers:
            if not rank.alive:
                _fail_calls(rank, rank.death())
            elif not rank.in_reach:
                _fail_calls(rank, ClusterError(rank.node.out_of_reach))
        for node, ranks in _by_node(rank for rank in answers if rank.in_reach).items():
            self.nodes.send(node, ToRanks(tuple(rank.slot for rank in ranks), request))
        return answers

    def start_run(
        self, on: Sequence[Rank], request: RunRequest, operation: Operation
    ) -> dict[Rank, asyncio.Future[Outcome]]:
        """Have living ranks run a cell. What they say meanwhile goes to the operation."""
        steps, clears = self.metrics.begin_cell(), self.metrics.clears
        hooks = (rpc.bind(on_rank.metrics.recorder.recording, steps, clears), *request.hooks)
        answers = self.call(on, on_rank.execute.run, replace(request, hooks=hooks))
        for rank in (each for each in on if each.in_reach):
            rank.runs += 1
            rank.latest = Assignment(operation, rank.calls.outlast(answers[rank]))
            rank.run, rank.began = Assignment(operation, answers[rank]), False
            operation.hosts[rank.number] = rank.node.host
            operation.set_state(rank.number, RUNNING)
        return answers

    def interrupt(self, on: Iterable[Rank], even_if_forgotten: bool = False) -> None:
        """Raise KeyboardInterrupt in those that run something, or did until `fail_calls`."""
        for node, ranks in _by_node(r for r in on if r.run or even_if_forgotten).items():
            self.nodes.call(node, on_agent.interrupt, {rank.slot: rank.runs for rank in ranks})

    def kill(self, on: Iterable[Rank]) -> dict[Rank, asyncio.Future[None]]:
        """Gives the futures of their ends."""
        for rank in (ends := {rank: rank.ended for rank in on}):
            log.info("Killing rank %d", rank.number)
            self.nodes.call(rank.node, on_agent.kill, rank.slot)
        return ends

    def take_output_between_cells(self) -> dict[int, Output]:
        said = {r.number: r.between_cells.output() for r in self.all if r.between_cells}
        for rank in self.all:
            rank.between_cells = None
        return said

    def forget(self) -> None:
        """Drop all ranks from the table. Their agents end the processes."""
        self.fail_calls(ClusterError("The ranks were stopped."))
        self.all = []
        self._by_slot.clear()

    def renumber(self, staying: Sequence[Rank]) -> None:
        """Keep only these, numbered in their order. Each takes its log along."""
        for rank in self.all:
            if rank not in staying:
                self.logs.set_aside(rank.number, f"lost-{rank.slot}")
        self.all = list(staying)
        for number, rank in enumerate(self.all):
            self.logs.renumber(rank.number, number)
            rank.number = number

    def fail_calls(self, error: ClusterError, spare_those_in_reach: bool = False) -> None:
        self.failed_with = error
        for rank in self.all:
            if not (spare_those_in_reach and rank.in_reach):
                _fail_calls(rank, error)

    def on_event(self, slot: int, event: RankEvent) -> None:
        rank = self._by_slot.get(slot)
        if rank is None:
            return
        if isinstance(event, Answer):
            self._release_crash_dump(rank)
            rank.calls.deliver(event.reply)
            if (run := rank.run) and run.answer.done():
                rank.run = None
                run.operation.set_state(rank.number, _last_state(run.answer))
        elif isinstance(event, Began):
            rank.began = True
        elif isinstance(event, Exited):
            del self._by_slot[slot]
            rank.exit_status, rank.out_of_memory = event.status, event.out_of_memory
            rank.ended.set_result(None)
            log.info("%s", rank.death())
            if rank.crash_dump:
                self.logs.append(rank.number, rank.crash_dump)
            if rank.run:
                rank.run.operation.set_state(rank.number, "died")
            _fail_calls(rank, rank.death())
        elif isinstance(event, State):
            if rank.run:
                rank.run.operation.set_state(rank.number, event.name)
        elif isinstance(event, Logged):
            self._take_points(rank, event)
        elif isinstance(event, Text) and (rank.crash_dump or _CRASH in event.text):
            self._hold_crash_dump(rank, event)
        elif not isinstance(event, Signalled):  # the pool has seen to that
            self._take_output(rank, event)

    def _take_points(self, rank: Rank, event: Logged) -> None:
        rank.owed_points = event.owed
        if event.lost:
            self.metrics.lost[rank.number] = self.metrics.lost.get(rank.number, 0) + event.lost
        for name, packed in event.points.items():
            self.metrics.add(rank.number, name, *unpack_points(packed))
        if event.points and rank.latest and rank.began and not rank.latest.operation.done:
            rank.latest.operation.add_to_chart(self.metrics, event.points)

    def _take_output(self, rank: Rank, event: Text | Display | Clear) -> None:
        if isinstance(event, Text):
            rank.last_output = (rank.last_output + event.text[-4000:])[-4000:]
            self.logs.append(rank.number, event.text)
        elif isinstance(event, Display) and not event.update:
            self.logs.append(rank.number, f"{event.data['text/plain']}\n")
        if rank.run and rank.began:
            rank.run.operation.add_output(rank.number, event)
        else:
            rank.between_cells = rank.between_cells or Transcript(len(self.all))
            rank.between_cells.add(event)

    def _hold_crash_dump(self, rank: Rank, event: Text) -> None:
        """faulthandler's dump is mostly our frames. The report of the death shows the user's."""
        start = 0 if rank.crash_dump else event.text.index(_CRASH)
        if start:
            self._take_output(rank, Text(event.stream, event.text[:start]))
        if not rank.crash_dump:
            asyncio.get_running_loop().call_later(_DYING_S, self._release_crash_dump, rank)
        rank.crash_dump += event.text[start:]

    def _release_crash_dump(self, rank: Rank) -> None:
        """If the rank lives on, the dump was a child's, and is ordinary output."""
        if rank.alive and rank.crash_dump:
            text, rank.crash_dump = rank.crash_dump, ""
            self._take_output(rank, Text("stdout", text))


def _last_state(answer: asyncio.Future[Outcome]) -> str:
    if answer.exception():
        return "failed"
    if failure := answer.result().failure:
        return "interrupted" if failure.name == "KeyboardInterrupt" else "failed"
    return "done"


def _by_node(ranks: Iterable[Rank]) -> dict[AgentHandle, list[Rank]]:
    grouped = defaultdict(list)
    for rank in ranks:
        grouped[rank.node].append(rank)
    return grouped


def _fail_calls(rank: Rank, error: ClusterError) -> None:
    rank.run = None
    rank.calls.fail_all(error)
