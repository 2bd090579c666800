"""Has the ranks stop between two optimizer steps, and all on the same one."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.waiting import Answers, outcomes_of, wait_for_ranks
from nbdist.protocol.events import DEBUGGING, READING_INPUT
from nbdist.protocol.recovery import StepCount
from nbdist.rank.api import on_rank

_ANSWER_S = 1.5  # how long a rank that holds the GIL may delay a stop
_POLL_S = 0.05
_WORTH_SAYING_S = 0.3
_LEVEL_S = 2.0  # for a rank to take a step that others have begun
_STEP_S = 20.0  # the least that a step is allowed, and that a rank may take to catch up
_STEPS_TO_HEED = 2  # for a loop to see the flag that its own SIGINT handler has set
_AT_ONCE = "It was stopped at once, inside a step."


class StepStop:
    def __init__(self, head: Head, operation: Operation, ranks: Sequence[Rank]) -> None:
        self._head, self._operation, self._ranks = head, operation, ranks
        self._cell = operation.cell

    async def finish_step(self, over: asyncio.Future[Any]) -> str:
        """Wait until the training loops have stopped, the cell is `over`, or the user interrupts.

        Says how they stopped, or nothing if there was none. The caller stops the rest.
        """
        operation, patient = self._operation, min(self._operation.interrupts, 1)
        holding = self._hold()
        await wait_for_ranks(holding, _ANSWER_S, None, unless=over)
        if not any(each.in_loop for each in outcomes_of(holding).values()) or self._at_a_prompt():
            await self.level(holding)
            return ""

        began, counts = time.monotonic(), outcomes_of(holding)
        slowest = max(each.pace for each in counts.values())
        deadline = began + max(_STEP_S, 3 * slowest)
        again = "again " * patient
        waiting = f"Waiting for the optimizer step to end. Interrupt {again}to stop at once."
        operation.say(waiting)
        last: dict[Rank, int] = {}
        counting = holding
        while not over.done() and operation.interrupts <= patient and time.monotonic() < deadline:
            if time.monotonic() - began > _WORTH_SAYING_S:
                operation.note(waiting)
            if await wait_for_ranks(counting, _POLL_S, operation, unless=over):
                continue
            counts = outcomes_of(counting)
            last = last or self._name_last_steps(counts)
            ending = (rank for rank, e in counts.items() if e.in_loop or e.stopped or e.handled)
            if self._at_a_prompt() or (self._running() and not any(e.run for e in ending)):
                break
            either = [over, operation.next_interrupt()]
            await asyncio.wait(either, timeout=_POLL_S, return_when=asyncio.FIRST_COMPLETED)
            counting = self._count()
        operation.say("")
        counts = await self.level()
        if operation.interrupts > patient:
            self._head.ranks.ask(self._running(), on_rank.execute.hurry)
        return _describe(counts, bool(self._running()))

    async def level(self, holding: Answers[StepCount] | None = None) -> dict[Rank, StepCount]:
        """Before a stop at once: no rank begins a step, but for one that another has begun."""
        deadline = time.monotonic() + _LEVEL_S
        if holding is None:
            await wait_for_ranks(holding := self._hold(), _ANSWER_S, None)
        counts = outcomes_of(holding)
        most = max((each.steps for each in counts.values()), default=0)

        def is_due(rank: Rank, count: StepCount) -> bool:
            return bool(rank.run) and (
                count.updating or (count.in_loop and count.steps == most - 1)
            )

        while any(is_due(*each) for each in counts.items()) and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_S)
            await wait_for_ranks(holding := self._hold(most), _ANSWER_S, None)
            counts = outcomes_of(holding)
        return counts

    def _name_last_steps(self, counts: Mapping[Rank, StepCount]) -> dict[Rank, int]:
        """A rank that is far behind trains a model of its own, and need not catch up."""
        common = max(each.steps for each in counts.values()) + 1
        last = {}
        for rank, each in counts.items():
            behind = common - each.steps - 1
            is_far = behind > 2 and behind * each.pace > _STEP_S
            last[rank] = each.steps + 1 if is_far else common
        spare = _STEPS_TO_HEED * any(each.has_handler for each in counts.values())
        stop_after = on_rank.recovery.step_stop.stop_after
        for step in set(last.values()):
            ranks = [rank for rank in last if last[rank] == step]
            self._head.ranks.ask(ranks, stop_after, self._cell, step, spare)
        return last

    def _hold(self, limit: int = 0) -> Answers[StepCount]:
        return self._head.ranks.ask(self._ranks, on_rank.recovery.step_stop.hold, self._cell, limit)

    def _count(self) -> Answers[StepCount]:
        return self._head.ranks.ask(self._ranks, on_rank.recovery.step_stop.count, self._cell)

    def _running(self) -> list[Rank]:
        return [rank for rank in self._ranks if rank.run]

    def _at_a_prompt(self) -> bool:
        states = (self._operation.state(rank.number) for rank in self._running())
        return any(state in (DEBUGGING, READING_INPUT) for state in states)


def _describe(counts: Mapping[Rank, StepCount], still_running: bool) -> str:
    steps = {each.steps for each in counts.values() if each.stopped}
    if any(each.in_loop and not each.stopped for each in counts.values()):
        return _AT_ONCE
    if not steps:
        return "The training loop had ended." if still_running else "The cell ended meanwhile."
    after = f"step {min(steps)}" if len(steps) == 1 else f"steps {min(steps)} to {max(steps)}"
    return f"The loop stopped between optimizer steps, after {after} of this cell."
