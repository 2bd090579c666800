"""Brings ranks back to the prompt. It kills one only when the user has been told the cost."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from nbdist.head.hangs import gpu_queues
from nbdist.head.hangs.messages import agree, subject
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.waiting import (
    Answers,
    GivenUp,
    T,
    gather_ranks,
    outcomes_of,
    wait_for_agents,
    wait_for_ranks,
)
from nbdist.node.api import on_agent
from nbdist.protocol.hang_state import RankState
from nbdist.protocol.rpc import Call, bind
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks

_FREE_EVERY_S = 0.03
PATIENCE_S = 1.0  # before a rank that has not stopped is reported
_DRAIN_S = 2.0  # for kernels that can still finish, before they are aborted too
_ANSWER_S = 0.5
_SLOW_S = 30.0  # from an interrupt of a step that cannot be cut
_KILL_S = 300.0
FREE_REGARDLESS = bind(on_rank.recovery.abort.free, regardless=True)


async def bring_back(
    head: Head, operation: Operation, answers: Answers[Any], headline: str = ""
) -> list[Rank]:
    """Interrupt the ranks and end their waits. Gives those that the user had killed instead."""
    head.ranks.interrupt(answers)
    await halt_gpus(head, head.ranks.all)
    return await see_through(head, operation, answers, headline, bind(on_rank.recovery.abort.free))


async def halt_gpus(head: Head, ranks: Sequence[Rank]) -> None:
    """Let the kernels that can finish do so, and have each rank note the rest before any aborts."""
    asked = [rank for rank in ranks if rank.in_reach and rank.device != "cpu"]
    if not asked:
        return
    deadline, settled = time.monotonic() + _DRAIN_S, 0
    while settled < 2 and time.monotonic() < deadline:  # twice, as a host may be a launch behind
        states = {rank.number: RankState(rank.number) for rank in ranks}
        queues = head.ranks.ask(asked, on_rank.hangs.probe.queue)
        await wait_for_ranks(queues, _ANSWER_S, None)
        states |= {rank.number: state for rank, state in outcomes_of(queues).items()}
        if not any(state.queue for state in states.values()):
            break
        settled = 0 if gpu_queues.can_advance(states) else settled + 1
        await asyncio.sleep(_FREE_EVERY_S)
    await wait_for_ranks(head.ranks.ask(asked, on_rank.recovery.abort_nccl.halt), _ANSWER_S, None)


async def see_through(
    head: Head,
    operation: Operation,
    answers: Answers[Any],
    headline: str = "",
    free: Call[None] | None = None,
    may_replace: bool = True,
    on_late: Callable[[list[Rank]], None] = lambda late: None,
    is_slow: bool = False,
) -> list[Rank]:
    """Wait for ranks that should answer soon. Report those that don't, and kill them if asked.

    Only an interrupt that the user gives after that report kills a rank. Where none may be
    replaced, or nobody is there to be asked, an interrupt raises GivenUp. With `free`, their waits
    are ended meanwhile. A step that `is_slow` is reported only well after an interrupt. Gives those
    that were killed.
    """
    began, seen = time.monotonic(), operation.interrupts
    patience = PATIENCE_S if free else 5 * PATIENCE_S  # our own steps take time
    patience = math.inf if is_slow else patience
    may_replace = may_replace and not operation.unattended
    being_freed: dict[Rank, asyncio.Future[None]] = {}
    killed: list[Rank] = []
    reported: list[Rank] = []
    waited, ticket = 0.0, 0
    while late := await wait_for_ranks(
        answers, _FREE_EVERY_S if waited < PATIENCE_S else 0.2, operation
    ):
        waited = time.monotonic() - began
        if patience == math.inf and operation.interrupts > seen:
            operation.say("Finishing this step first, so that all ranks are alike")
            patience = waited + _SLOW_S
        if free:
            due = [rank for rank in late if rank not in being_freed or being_freed[rank].done()]
            being_freed.update(head.ranks.send(due, free, side=True))
        if ticket and operation.is_confirmed(ticket):
            await _reach_agents(head, operation, late)
            if free:  # a cell whose own handler took the first interrupt need lose nothing
                head.ranks.ask(late, on_rank.execute.hurry)
            late = await wait_for_ranks(answers, _ANSWER_S, None)
            killed += late
            await kill(head, operation, late)
        elif waited > patience and late != reported:
            reported, numbers = late, [rank.number for rank in late]
            on_late(late)
            status = f"Waiting for {name_ranks(numbers)} to stop"
            if may_replace:
                warning = "\n".join(filter(None, [headline, _describe_unresponsive(numbers)]))
                latest = operation.warn_of_interrupt(warning, status)
                ticket = ticket or latest  # the first warning has named them all
            else:
                operation.say(status)
        elif reported and not may_replace:
            holds_up_the_user = operation.unattended and head.queued and head.is_degraded
            if operation.interrupts > seen or holds_up_the_user:
                raise GivenUp("It was interrupted.")
    if being_freed:  # one that came late would cut the new groups
        killed += await see_through(head, operation, being_freed, headline, None, may_replace)
    operation.say("")
    if operation.needs_all_ranks:
        head.require_healthy()
    head.require_no_fault()
    return killed


async def values_of(head: Head, operation: Operation, answers: Answers[T]) -> dict[int, T]:
    """By rank. One that dies now is for the next cell to report."""
    await see_through(head, operation, answers)
    return {rank.number: value for rank, value in outcomes_of(answers).items()}


async def kill(head: Head, operation: Operation, ranks: Sequence[Rank]) -> None:
    """A process that is held inside a driver can outlast SIGKILL, and then cannot be replaced."""
    status = "Waiting for killed ranks to end. Interrupt to give that up"
    await gather_ranks(head.ranks.kill(ranks), _KILL_S, operation, status, 5 * PATIENCE_S)


async def _reach_agents(head: Head, operation: Operation, ranks: Sequence[Rank]) -> None:
    """A rank may only seem stuck, behind a cut link. An order to kill it would come through later,
    after the user has been told that it is held."""
    pings = [head.nodes.call(node, on_agent.ping) for node in {rank.node for rank in ranks}]
    answered = asyncio.gather(*pings, return_exceptions=True)
    await wait_for_agents(answered, operation, "Waiting for the nodes to answer")


def _describe_unresponsive(ranks: Sequence[int]) -> str:
    return (
        f"{subject(ranks)} {agree(ranks, 'has', 'have')} not stopped: a loop in C ignores the "
        "interrupt, and so does code that catches KeyboardInterrupt or handles SIGINT. An "
        "optimizer step holds it off for up to ten seconds, and a wait for a busy GPU until that "
        "is done.\n"
        f"Wait, or interrupt again to replace {name_ranks(ranks)} and lose "
        f"{agree(ranks, 'its', 'their')} variables."
    )
