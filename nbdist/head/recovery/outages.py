"""Stops the ranks that an outage has caught, and brackets the heal that ends it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from nbdist.errors import ClusterError, Failure
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.outage import Outage
from nbdist.head.ranks import Rank
from nbdist.head.recovery import step_stop, stopping
from nbdist.head.state import HeadState
from nbdist.head.waiting import GivenUp, outcomes_of
from nbdist.rank.api import on_rank

UNHEALED = (
    "The heal did not finish, so the ranks have no process groups.\n"
    "%nbdist heal begins it again, and so does the next cell for all ranks."
)
_TOGETHER_S = 3.0  # nodes that have fallen silent together come back within this


async def finish_step(head: Head, operation: Operation) -> str:
    """When all nodes fell silent, as in a suspended job or with a paused head, the ranks may still
    be training together. So they can stop between two steps. Says how they did."""
    outage, nodes = head.outage, head.nodes
    assert outage
    if outage.interrupted or outage.losses or not (outage.cut_short and outage.were_silent):
        return ""
    deadline = time.monotonic() + _TOGETHER_S
    while nodes.silent and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    if not all(rank.in_reach for rank in head.ranks.all):
        return ""
    for rank, answer in outage.cut_short.items():
        if not answer.done():
            rank.run, rank.began = rank.latest, False  # its output is for the next cell to show
    over = asyncio.gather(*outage.cut_short.values(), return_exceptions=True)
    with operation.seeing_to(outage.cell):
        return await step_stop.StepStop(head, operation, list(outage.cut_short)).finish_step(over)


async def stop_ranks(
    head: Head, operation: Operation, ranks: Sequence[Rank], may_replace: bool = True
) -> None:
    """Bring those that are in reach back to the prompt, and close their connections, so that a
    collective fails where it would wait for a rank that is not there. Raises GivenUp."""
    outage = head.outage
    assert outage
    if not (ranks := [rank for rank in ranks if rank.in_reach and rank not in outage.stopped]):
        return
    running = {rank for rank in ranks if rank.latest and not rank.latest.answer.done()}
    head.ranks.interrupt(running - outage.interrupted, even_if_forgotten=True)
    outage.interrupted |= running
    await stopping.halt_gpus(head, ranks)
    head.ranks.ask(ranks, on_rank.timings.benchmark_group.abort)
    closed = head.ranks.send(ranks, stopping.FREE_REGARDLESS, side=True)
    idle = head.ranks.call(ranks, on_rank.c10d.silence.unmute)  # answered once a cell has ended

    def note_late(late: list[Rank]) -> None:
        outage.stubborn = late

    for answers, free in ((idle, stopping.FREE_REGARDLESS), (closed, None)):
        await stopping.see_through(head, operation, answers, "", free, may_replace, note_late)
    head.ranks.call(ranks, on_rank.c10d.silence.unmute)
    outage.stopped |= outcomes_of(idle).keys()
    outage.stubborn = [rank for rank in outage.stubborn if rank not in outage.stopped]


@contextlib.asynccontextmanager
async def healing(head: Head, operation: Operation) -> AsyncIterator[dict[int, Failure]]:
    """Around a heal that must also end the outage, if there is one. Gives the failures of the cell
    that was cut short."""
    head.require_no_fault()
    if not (outage := head.outage):
        yield {}
        return
    if head.nodes.silent or outage.needs_resize(head.nodes):
        raise ClusterError(f"A heal needs every node.\n{head.describe_outage()}")
    head.enter(HeadState.HEALING, "The cluster is healing.")
    try:
        await stop_ranks(head, operation, head.ranks.all)
        with operation.seeing_to(outage.cell):
            yield _failures(outage)
        head.enter(HeadState.READY, "The cluster has healed.")
    except GivenUp:
        if head.state is HeadState.HEALING:
            head.degrade(obstacle=UNHEALED)
        raise GivenUp(f"Interrupted.\n{head.describe_outage()}") from None
    finally:
        if head.state is HeadState.HEALING:
            head.degrade(obstacle=UNHEALED)


def _failures(outage: Outage) -> dict[int, Failure]:
    outcomes = outcomes_of(outage.cut_short)
    return {rank.number: each.failure for rank, each in outcomes.items() if each.failure}
