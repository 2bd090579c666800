"""Probes the ranks while they run a cell, says who waits for whom, and asks for a verdict."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nbdist.errors import Failure
from nbdist.head.hangs import messages
from nbdist.head.hangs.gpu_queues import States, can_advance
from nbdist.head.hangs.live_line import WORTH_SAYING_S, LiveLine
from nbdist.head.hangs.verdict import FINISHED, Verdict, judge
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.waiting import Answers, outcomes_of, wait_for_ranks
from nbdist.protocol.events import RUNNING
from nbdist.protocol.hang_state import CellCounts, Phase, RankState
from nbdist.protocol.run import Outcome
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks

_CALM_S = 0.65  # two such rounds and a heal must fit in two seconds
_ALERT_S = 0.06  # between probes after a rank has ended or begun to wait
_ALERT_S_PER_RANK = 0.005
_ANSWER_S = 0.3  # a rank that takes longer counts as running in this round
_PENDING_ERRORS_S = 0.6
_ROUNDS_FOR_LATECOMERS = 4
_CATCHING_UP_S = 5.0  # for GPUs that are behind their hosts, once the cell has a verdict


class HangMonitor:
    def __init__(self, head: Head, operation: Operation, answers: Answers[Outcome]) -> None:
        self.answers = answers
        self.leftover: Verdict | None = None  # the best so far, while GPUs catch up
        self._head = head
        self._operation = operation
        self._probes: dict[Rank, asyncio.Future[RankState]] = {}
        self._late: set[Rank] = set()
        self._live_line = LiveLine(time.monotonic())
        self._seen: States = {}  # in the last round, also if it cannot be judged
        self._unwatchable = ""
        self._said = ""
        self._shown_waiting: dict[int, str] = {}
        self._counts: dict[int, CellCounts] = {}
        self._of_excluded: list[CellCounts] = []
        self._last_states: dict[int, RankState] = {}
        self._alert_rounds = 0
        self._news: asyncio.Future[None] = asyncio.Future()  # done when a rank has ended
        self._all_ended = asyncio.gather(*answers.values(), return_exceptions=True)
        for answer in answers.values():
            answer.add_done_callback(self._note_end)

    async def until_over(self) -> Verdict | None:
        """Until the ranks hang, one is lost, or all have ended the cell."""
        before: States = {}
        while True:
            await self._pause()
            if self.has_lost_a_rank():
                return None
            if self._all_ended.done():
                return await self._leftovers()
            after = await self._probe(_ANSWER_S)
            if verdict := judge(before, after):
                return await self._complete(verdict, after)
            if any(_is_blocked(s) and before.get(rank) != s for rank, s in after.items()):
                # Once only: a long transfer looks new at every probe.
                was_blocked = any(map(_is_blocked, before.values()))
                self._alert_rounds = max(self._alert_rounds, 0 if was_blocked else 2)
            self._show_waits(self._seen)
            before = after

    async def _leftovers(self) -> Verdict | None:
        """When all have ended: wait for their GPUs, and judge what only some of them began."""
        if not any(
            each.communicated or each.broken or each.unfinished for each in self._cell_counts()
        ):
            return None
        excluded = [rank for rank in self._head.ranks.all if rank not in self.answers]
        counted = self._head.ranks.ask(excluded, on_rank.hangs.probe.cell_counts)
        await self._wait_for_all(counted)
        self._of_excluded = list(outcomes_of(counted).values())
        if not _suspicious(self._cell_counts()):
            return None
        # However long it takes: without the answers, the next cell might add up the wrong tensors.
        before: States = {}
        while True:
            await self._wait_for_all(self._probes)
            states = await self._probe(None)
            if self.has_lost_a_rank() or not states:
                return None
            if not all(state.phase in FINISHED for state in states.values()):
                states = {}
            elif before and (verdict := judge(before, states)):
                return await self._when_gpus_stop(verdict, before, states)
            elif before and (self.any_broken() or not any(map(_has_gpu_work, states.values()))):
                if text := messages.describe_left_open(states) * (not self.failures()):
                    self._operation.note(text, warning=True)
                return None
            self._show_waits(states)
            if not states or any(state.queue or state.gpu_busy for state in states.values()):
                await asyncio.sleep(_ALERT_S)
            before = states

    def level_group_counts(self) -> None:
        """torch names groups by a counter, which `new_group` under --ranks puts out of step."""
        counts = {each.group_count for each in self._cell_counts()} - {0}
        if len(counts) > 1:
            ranks = self._head.ranks
            ranks.call(ranks.all, on_rank.recovery.heal.skip_group_names, max(counts))

    def has_lost_a_rank(self) -> bool:
        """Whether a rank has died, has lost its GPU or a communicator, or will give no outcome."""
        unanswered = any(answer.done() and answer.exception() for answer in self.answers.values())
        all_alive = all(rank.alive for rank in self._head.ranks.all)
        return unanswered or not all_alive or bool(self.gpu_errors() or self.nccl_errors())

    def gpu_errors(self) -> dict[int, str]:
        """The sticky ones, by rank."""
        return {rank: each.gpu_error for rank, each in self._reports() if each.gpu_error}

    def nccl_errors(self) -> dict[int, str]:
        return {rank: each.nccl_error for rank, each in self._reports() if each.nccl_error}

    def _reports(self) -> list[tuple[int, CellCounts | RankState]]:
        return [*self._counts_of_ended().items(), *self._last_states.items()]

    def failures(self) -> dict[int, Failure]:
        outcomes = outcomes_of(self.answers)
        return {rank.number: each.failure for rank, each in outcomes.items() if each.failure}

    async def errors_so_far(self) -> dict[int, Failure]:
        """Before the ranks are stopped: `failures`, and errors that have yet to end the cell."""
        failed = self.failures()
        ranks = [each for each in self.answers if each.alive and each.number not in failed]
        asked = self._head.ranks.ask(ranks, on_rank.hangs.probe.pending_error)
        await wait_for_ranks(asked, _PENDING_ERRORS_S, None)
        said = outcomes_of(asked).items()
        ending = {rank: self.answers[rank] for rank, (_, is_ending) in said if is_ending}
        await wait_for_ranks(ending, _ANSWER_S, None)
        return {rank.number: error for rank, (error, _) in said if error} | self.failures()

    def communicated(self) -> bool:
        """A rank that has ended the cell without its counts may have."""
        is_unknown = any(each.done() and each.exception() for each in self.answers.values())
        return is_unknown or any(each.communicated for each in self._cell_counts())

    def used_gloo(self) -> bool:
        return any(each.on_gloo for each in self._cell_counts())

    def left_open(self) -> bool:
        return any(each.left_open for each in self._counts_of_ended().values())

    def any_broken(self) -> bool:
        return any(each.broken for each in self._cell_counts())

    def clear_status(self) -> None:
        self._show_waits({})

    async def _complete(self, verdict: Verdict, before: States) -> Verdict:
        """Give ranks that are a moment behind the time to be named in the verdict too."""
        for _ in range(_ROUNDS_FOR_LATECOMERS):
            if all(state.phase is not Phase.RUNNING for state in verdict.states.values()):
                break
            await asyncio.sleep(_ALERT_S)
            after = await self._probe(_ALERT_S)
            verdict, before = judge(before, after) or verdict, after
        return verdict

    async def _when_gpus_stop(self, verdict: Verdict, before: States, after: States) -> Verdict:
        """The counts tell that a call is left over. Its line is known once a GPU has reached it."""
        self.leftover, deadline = verdict, time.monotonic() + _CATCHING_UP_S
        while _gpus_move(before, after) and time.monotonic() < deadline:
            self._show_waits(after)
            await asyncio.sleep(_ALERT_S)
            before, after = after, await self._probe(None)
            if self.has_lost_a_rank():
                break
            self.leftover = judge(before, after) or self.leftover
        return self.leftover

    def _cell_counts(self) -> list[CellCounts]:
        return [*self._counts_of_ended().values(), *self._of_excluded]

    def _counts_of_ended(self) -> dict[int, CellCounts]:
        if len(self._counts) < len(self.answers):
            hook, ended = on_rank.hangs.probe.watching, outcomes_of(self.answers)
            self._counts = {rank.number: each.report_of(hook) for rank, each in ended.items()}
        return self._counts

    def _note_end(self, _: object) -> None:
        if not self._news.done():
            self._news.set_result(None)

    async def _pause(self) -> None:
        if not self._alert_rounds:
            await asyncio.wait([self._news], timeout=_CALM_S)
        if self._news.done():
            self._news = asyncio.Future()
            self._alert_rounds = _ROUNDS_FOR_LATECOMERS
        if self._alert_rounds and not self._all_ended.done() and not self.has_lost_a_rank():
            self._alert_rounds -= 1
            # Many ranks take longer to end even an empty cell, and a probe would only slow them.
            pause = min(max(_ALERT_S, _ALERT_S_PER_RANK * len(self.answers)), _CALM_S)
            await asyncio.wait([self._all_ended], timeout=pause)

    async def _probe(self, seconds: float | None) -> dict[int, RankState]:
        ranks = self._head.ranks.all
        ended = outcomes_of(self.answers)  # before asking, so that no answer is older than the end
        for rank, state in outcomes_of({each: self._probes[each] for each in self._late}).items():
            # Too old to be judged, but a sign of life.
            self._live_line.hear(self._with_phase(rank, state, ended), time.monotonic())
        free = [rank for rank in ranks if rank not in self._probes or self._probes[rank].done()]
        asked = self._head.ranks.ask(free, on_rank.hangs.probe.probe)
        self._probes.update(asked)
        if seconds is None:
            await self._wait_for_all(asked)
        else:
            await wait_for_ranks(asked, seconds, None, unless=self._all_ended)
        self._late = {rank for rank, answer in self._probes.items() if not answer.done()}
        states = {rank.number: RankState(rank.number) for rank in ranks}
        for rank, answer in asked.items():
            if rank.alive and answer.done() and (error := answer.exception()):
                reason = str(error).strip().splitlines()[-1]
                failed = f"probing rank {rank.number} failed ({reason})"
                states[rank.number] = RankState(rank.number, unwatchable=failed)
        for rank, state in outcomes_of(asked).items():
            if state.gpu_error or state.nccl_error:
                self._last_states[rank.number] = state
            states[rank.number] = self._with_phase(rank, state, ended)
        self._seen = states
        self._unwatchable = next((s.unwatchable for s in states.values() if s.unwatchable), "")
        if self._unwatchable and not self.has_lost_a_rank():
            self._operation.note(f"Hangs go unnoticed: {self._unwatchable}.", warning=True)
        return {} if self._unwatchable else states

    def _with_phase(self, rank: Rank, state: RankState, ended: Mapping[Rank, Outcome]) -> RankState:
        if state.idle and rank not in self.answers:
            return replace(state, phase=Phase.EXCLUDED)
        return _after(state, ended[rank].failure) if state.idle and rank in ended else state

    async def _wait_for_all(self, asked: Answers[Any]) -> None:
        """An interrupt or --timeout cancels this, with all of `until_over`."""
        while late := await wait_for_ranks(asked, WORTH_SAYING_S, None):
            self._operation.say(f"Waiting for {name_ranks(r.number for r in late)} to answer")

    def _show_waits(self, states: States) -> None:
        text = self._live_line.update(states, time.monotonic(), self._unwatchable)
        for number in (each.number for each in self.answers if each.run):
            self._show_state(number, self._live_line.waiting_in.get(number))
        if text != self._said:
            self._said = text
            self._operation.say(text)

    def _show_state(self, rank: int, call: str | None) -> None:
        if call:
            self._shown_waiting[rank] = f"waiting in {call}"
            self._operation.set_state(rank, self._shown_waiting[rank])
        elif self._operation.state(rank) == self._shown_waiting.pop(rank, RUNNING):  # not a prompt
            self._operation.set_state(rank, RUNNING)


def _is_blocked(state: RankState) -> bool:
    return state.phase is Phase.WAITING or any(launch.started for launch in state.queue)


def _gpus_move(before: States, after: States) -> bool:
    return can_advance(after) or any(before[rank].queue != after[rank].queue for rank in after)


def _has_gpu_work(state: RankState) -> bool:
    """Other than what may outlast the cell, and what is queued behind that."""
    lasting = any(each.background for launch in state.queue for each in launch.operations)
    return (state.gpu_busy and not lasting) or not all(each.may_stay_open for each in state.queue)


def _after(state: RankState, failure: Failure | None) -> RankState:
    if failure is None:
        return replace(state, phase=Phase.ENDED)
    state = replace(state, phase=Phase.RAISED, error=failure.name, where=failure.where)
    earlier = failure.cause and f"{failure.cause.name}{messages.aside(failure.cause.where)}"
    return replace(state, pending_error=None, after=earlier or "")


def _suspicious(counted: list[CellCounts]) -> bool:
    counts = defaultdict(set)
    for each in counted:
        for channel, count in each.begun.items():
            counts[channel].add(count)
    uneven = any(len(each) > 1 for each in counts.values())
    return uneven or any(each.unfinished or each.broken for each in counted)
