"""Probes the ranks while they run a cell, says who waits for whom, and asks for a verdict."""

import asyncio
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any

from nbdist.errors import Failure
from nbdist.head.hangs import messages
from nbdist.head.hangs.gpu_queues import States
from nbdist.head.hangs.verdict import FINISHED, Verdict, judge, waits_of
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
_ROUNDS_FOR_LATECOMERS = 4
_SILENCE_S = 3.0
_WORTH_SAYING_S = 1.0


class HangMonitor:
    def __init__(self, head: Head, operation: Operation, answers: Answers[Outcome]) -> None:
        self.answers = answers
        self._head = head
        self._operation = operation
        self._probes: dict[Rank, asyncio.Future[RankState]] = {}
        self._waiting_since: dict[int, tuple[object, float]] = {}
        self._heard: dict[int, tuple[RankState, float]] = {}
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
            self._show_waits(after)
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
                return verdict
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

    def communicated(self) -> bool:
        return any(each.communicated for each in self._cell_counts())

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
        free = [rank for rank in ranks if rank not in self._probes or self._probes[rank].done()]
        asked = self._head.ranks.ask(free, on_rank.hangs.probe.probe)
        self._probes.update(asked)
        if seconds is None:
            await self._wait_for_all(asked)
        else:
            await wait_for_ranks(asked, seconds, None, unless=self._all_ended)
        states = {rank.number: RankState(rank.number) for rank in ranks}
        for rank, answer in asked.items():
            if rank.alive and answer.done() and (error := answer.exception()):
                reason = str(error).strip().splitlines()[-1]
                return self._give_up_watching(f"probing rank {rank.number} failed ({reason})")
        for rank, state in outcomes_of(asked).items():
            if state.unwatchable:
                return self._give_up_watching(state.unwatchable)
            if state.gpu_error or state.nccl_error:
                self._last_states[rank.number] = state
            if state.idle and rank not in self.answers:
                state = replace(state, phase=Phase.EXCLUDED)
            elif state.idle and rank in ended:
                state = _after(state, ended[rank].failure)
            states[rank.number] = state
        return states

    def _give_up_watching(self, reason: str) -> dict[int, RankState]:
        if not self.has_lost_a_rank():
            self._operation.note(f"Hangs go unnoticed: {reason}.", warning=True)
        return {}

    async def _wait_for_all(self, asked: Answers[Any]) -> None:
        """An interrupt or --timeout cancels this, with all of `until_over`."""
        while late := await wait_for_ranks(asked, _WORTH_SAYING_S, None):
            self._operation.say(f"Waiting for {name_ranks(r.number for r in late)} to answer")

    def _show_waits(self, states: States) -> None:
        now = time.monotonic()
        # A rank that misses a few probes is shown as it last was.
        self._heard.update(
            {r: (state, now) for r, state in states.items() if state != RankState(r)}
        )
        recent = {r: state for r, (state, at) in self._heard.items() if now - at < _SILENCE_S}
        states = {rank: recent.get(rank, state) for rank, state in states.items()}
        waiting = {rank: waits for rank, state in states.items() if (waits := waits_of(state)[0])}
        since = {}
        for rank, waits in waiting.items():
            # The activity tells one recv of a loop from the next, which gloo does not number.
            identity = (waits, states[rank].where, states[rank].begun, states[rank].activity)
            earlier = self._waiting_since.get(rank)
            since[rank] = earlier if earlier and earlier[0] == identity else (identity, now)
        self._waiting_since = since
        seconds = {rank: now - at for rank, (_, at) in since.items() if now - at >= _WORTH_SAYING_S}
        for number in (each.number for each in self.answers if each.run):
            self._show_state(number, states[number] if number in seconds else None)
        text = messages.describe_waits(states, seconds)
        if text != self._said:
            self._said = text
            self._operation.say(text)

    def _show_state(self, rank: int, waiting: RankState | None) -> None:
        if waiting:
            waits, launch = waits_of(waiting)
            call = (launch or waiting).call or waits[0].name
            self._shown_waiting[rank] = f"waiting in {call}"
            self._operation.set_state(rank, self._shown_waiting[rank])
        elif self._operation.state(rank) == self._shown_waiting.pop(rank, RUNNING):  # not a prompt
            self._operation.set_state(rank, RUNNING)


def _is_blocked(state: RankState) -> bool:
    return state.phase is Phase.WAITING or any(launch.started for launch in state.queue)


def _has_gpu_work(state: RankState) -> bool:
    """Other than what may outlast the cell, and what is queued behind that."""
    lasting = any(each.background for launch in state.queue for each in launch.operations)
    return (state.gpu_busy and not lasting) or not all(each.may_stay_open for each in state.queue)


def _after(state: RankState, failure: Failure | None) -> RankState:
    if failure is None:
        return replace(state, phase=Phase.ENDED)
    where = f"line {failure.line}" if failure.line else ""
    return replace(state, phase=Phase.RAISED, error=failure.name, where=where)


def _suspicious(counted: list[CellCounts]) -> bool:
    counts = defaultdict(set)
    for each in counted:
        for channel, count in each.begun.items():
            counts[channel].add(count)
    uneven = any(len(each) > 1 for each in counts.values())
    return uneven or any(each.unfinished or each.broken for each in counted)
