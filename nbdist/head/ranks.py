"""The head's table of ranks: calling them, and receiving what they say."""

from __future__ import annotations

import asyncio
import itertools
import pickle
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from nbdist.errors import ClusterError
from nbdist.head import logs, replies
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.nodes.pool import NodePool
from nbdist.head.operation import Operation
from nbdist.output.events import Clear, Display, Text
from nbdist.output.transcript import Output, Transcript
from nbdist.placement.observed import Observed
from nbdist.placement.plan import RankPlacement
from nbdist.protocol.events import Answer, Began, Exited, RankEvent, State, ToRanks
from nbdist.protocol.rpc import Call
from nbdist.protocol.run import Outcome, RunRequest
from nbdist.system import processes

_CRASH = "Fatal Python error: "
_DYING_S = 2.0


class RankDied(ClusterError):
    """A call cannot be answered, because the rank's process has ended."""


class Assignment(NamedTuple):
    """A RunRequest that a rank has been sent."""

    call_id: int
    operation: Operation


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
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    last_output: str = ""  # the end of all that it has printed
    crash_dump: str = ""  # what faulthandler has written
    answers: dict[int, asyncio.Future[Any]] = field(default_factory=dict)
    works: int = 0  # how many it has been sent
    work: Assignment | None = None  # the one under way
    began: bool = False
    between_cells: Transcript | None = None

    @property
    def alive(self) -> bool:
        return self.exit_status is None

    def death(self) -> RankDied:
        return RankDied(f"Rank {self.number} {processes.describe_exit(self.exit_status)}.")


class Ranks:
    nodes: NodePool

    def __init__(self, folder: Path) -> None:
        self.all: list[Rank] = []  # by number
        self.failed_with: ClusterError | None = None  # what `fail_calls` was last given
        self._folder = folder
        self._by_slot: dict[int, Rank] = {}
        self._slots = itertools.count()
        self._ids = itertools.count()

    async def fork(self, places: Sequence[tuple[int, AgentHandle, RankPlacement]]) -> list[Rank]:
        """Start a process for each place, instead of any rank with that number."""
        new = [
            Rank(number, next(self._slots), node, placement) for number, node, placement in places
        ]
        numbered = {rank.number: rank for rank in (*self.all, *new)}
        self.all = [numbered[number] for number in sorted(numbered)]
        self._by_slot.update({rank.slot: rank for rank in new})

        async def fork_on(node: AgentHandle, ranks: list[Rank]) -> None:
            pids = await self.nodes.call(node, "fork_ranks", slots=[rank.slot for rank in ranks])
            for rank, pid in zip(ranks, pids, strict=True):
                rank.pid = pid

        await asyncio.gather(*(fork_on(*each) for each in _by_node(new).items()))
        return new

    def call(
        self,
        on: Iterable[Rank],
        function: str,
        kwargs: Mapping[str, Any] | None = None,
        side: bool = False,
    ) -> dict[Rank, asyncio.Future[Any]]:
        """Call a function on each rank's main thread, in turn, or at once on its side thread."""
        return self._send(on, Call(next(self._ids), function, kwargs or {}, side))

    async def gather(
        self,
        on: Iterable[Rank],
        function: str,
        kwargs: Mapping[str, Any] | None = None,
        side: bool = False,
    ) -> list[Any]:
        """Call, and wait for all the values or the first error."""
        return await asyncio.gather(*self.call(on, function, kwargs, side).values())

    def start_work(
        self, on: Sequence[Rank], work: RunRequest, operation: Operation
    ) -> dict[Rank, asyncio.Future[Outcome]]:
        """Have the ranks run a RunRequest. What they say meanwhile goes to the operation."""
        call = Call(next(self._ids), "nbdist.rank.execute:run", {"work": work})
        for rank in on:
            rank.works += 1
            rank.work, rank.began = Assignment(call.id, operation), False
            operation.set_state(rank.number, "running")
        return self._send(on, call)

    def interrupt(self, on: Iterable[Rank], even_if_forgotten: bool = False) -> None:
        """Raise KeyboardInterrupt in those that run something, or did until `fail_calls`."""
        for node, ranks in _by_node(r for r in on if r.work or even_if_forgotten).items():
            self.nodes.tell(node, "interrupt", works={rank.slot: rank.works for rank in ranks})

    async def kill(self, rank: Rank) -> None:
        self.nodes.tell(rank.node, "kill", slot=rank.slot)
        await rank.ended.wait()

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

    def fail_calls(self, error: ClusterError) -> None:
        self.failed_with = error
        for rank in self.all:
            _fail_calls(rank, error)

    def on_event(self, slot: int, event: RankEvent) -> None:
        rank = self._by_slot.get(slot)
        if rank is None:
            return
        if isinstance(event, Answer):
            self._release_crash_dump(rank)
            reply = pickle.loads(event.reply)
            if rank.work and rank.work.call_id == reply.id:
                failed = reply.error or reply.value.failure
                interrupted = getattr(failed, "name", "") == "KeyboardInterrupt"
                state = "interrupted" if interrupted else "failed" if failed else "done"
                rank.work.operation.set_state(rank.number, state)
                rank.work = None
            replies.deliver(rank.answers, reply)
        elif isinstance(event, Began):
            rank.began = True
        elif isinstance(event, Exited):
            del self._by_slot[slot]
            rank.exit_status, rank.out_of_memory = event.status, event.out_of_memory
            rank.ended.set()
            if rank.crash_dump:
                logs.append(self._folder, rank.number, rank.crash_dump)
            if rank.work:
                rank.work.operation.set_state(rank.number, "died")
            _fail_calls(rank, rank.death())
        elif isinstance(event, State):
            if rank.work:
                rank.work.operation.set_state(rank.number, event.name)
        elif isinstance(event, Text) and (rank.crash_dump or _CRASH in event.text):
            self._hold_crash_dump(rank, event)
        else:
            self._take_output(rank, event)

    def _take_output(self, rank: Rank, event: Text | Display | Clear) -> None:
        if isinstance(event, Text):
            rank.last_output = (rank.last_output + event.text[-4000:])[-4000:]
            logs.append(self._folder, rank.number, event.text)
        elif isinstance(event, Display) and not event.update:
            logs.append(self._folder, rank.number, f"{event.data['text/plain']}\n")
        if rank.work and rank.began:
            rank.work.operation.add_output(rank.number, event)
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

    def _send(self, on: Iterable[Rank], call: Call) -> dict[Rank, asyncio.Future[Any]]:
        answers = {rank: asyncio.get_running_loop().create_future() for rank in on}
        for rank, answer in answers.items():
            rank.answers[call.id] = answer
            if not rank.alive:
                _fail_calls(rank, rank.death())
        pickled = pickle.dumps(call, protocol=5)
        for node, ranks in _by_node(answers).items():
            self.nodes.send(node, ToRanks(tuple(rank.slot for rank in ranks), pickled))
        return answers


def _by_node(ranks: Iterable[Rank]) -> dict[AgentHandle, list[Rank]]:
    grouped = defaultdict(list)
    for rank in ranks:
        grouped[rank.node].append(rank)
    return grouped


def _fail_calls(rank: Rank, error: ClusterError) -> None:
    rank.work = None
    replies.fail_all(rank.answers, error)
