"""Ends an outage as soon as it can, and decides what may run until then."""

import asyncio
import contextlib
import math
import time
from collections.abc import Sequence

from nbdist.errors import ClusterError, Error, Interrupted
from nbdist.head import resize
from nbdist.head.hangs import messages, root_errors
from nbdist.head.head import Head
from nbdist.head.nodes.membership import Stage
from nbdist.head.operation import Operation
from nbdist.head.outage import Outage
from nbdist.head.ranks import Rank
from nbdist.head.recovery import deaths, heal, outages, stopping
from nbdist.head.waiting import GivenUp, first_error, outcomes_of, wait_for_ranks
from nbdist.options.cell import check_ranks
from nbdist.protocol.run import Outcome, RunRequest
from nbdist.protocol.status import Note
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks

_RETURN_SECONDS = 6.0  # a node whose link is up again needs a few to find the head


async def mend_unasked(head: Head) -> None:
    """After each change during an outage."""
    async with head.turn_of(operation := Operation(0, unattended=True)):
        if not (outage := head.outage):
            return  # a restart or an earlier turn has seen to it
        report = ""
        try:
            report = await _mend(head, operation, outage)
        except GivenUp:
            if not operation.interrupts:  # it has made way for the user
                head.tasks.start(mend_unasked(head))
            elif not outage.obstacle:
                needs_resize = outage.needs_resize(head.nodes)
                outage.obstacle = resize.UNFINISHED if needs_resize else outages.UNHEALED
        except (Error, Interrupted) as error:
            if not head.has_failed and str(error) != head.describe_outage():
                report = str(error)
        warnings = [note for note in operation.notes if note.warning]
        for note in (*warnings, *[Note(report, warning=True)] * bool(report)):
            head.keep_for_next_cell(note)


async def _mend(head: Head, operation: Operation, outage: Outage) -> str:
    """As far as it goes. Gives a report if the outage is over."""
    nodes = head.nodes
    stopped = await outages.finish_step(head, operation)
    with operation.without_all_ranks():
        await outages.stop_ranks(head, operation, head.ranks.all, may_replace=False)
    if not head.is_degraded or nodes.silent or outage.obstacle:
        return ""
    if not outage.needs_resize(nodes):
        dead = deaths.describe([rank for rank in head.ranks.all if not rank.alive])
        async with outages.healing(head, operation) as failures:
            lines = [stopped, dead, await heal.heal(head, operation, failures), _damage(outage)]
    elif nodes.elastic or nodes.membership.can_run:
        grow = nodes.membership.phase is Stage.SHORT
        lines = [await resize.reshape(head, operation, grow)]
    else:
        return ""
    return "\n".join(filter(None, [*outage.history(), *lines])) if any(lines) else ""


def _damage(outage: Outage) -> str:
    outcomes = outcomes_of(outage.cut_short).values()
    counted = [each.report_of(on_rank.hangs.probe.watching) for each in outcomes]
    was_cut = any(each.broken for each in counted) and any(each.on_gloo for each in counted)
    return messages.MAY_BE_DAMAGED if was_cut else ""


async def make_ready(head: Head, operation: Operation) -> None:
    """Before what needs every rank and their groups. Raises the outage, if that cannot be ended."""
    if head.outage and head.outage.obstacle == outages.UNHEALED:
        head.outage.obstacle = ""
    await _try_to_end(head, operation, wait_out_grace=head.nodes.elastic)
    head.require_healthy()


async def _try_to_end(head: Head, operation: Operation, wait_out_grace: bool) -> None:
    """An elastic cluster goes on whether a silent node comes back or not, so its cells wait."""
    nodes = head.nodes

    async def wait_for_the_silent() -> None:
        until = time.monotonic() + _RETURN_SECONDS
        while nodes.silent and head.is_degraded:
            if not (time.monotonic() < until or (wait_out_grace and nodes.can_spare_the_silent)):
                return
            operation.say(f"Waiting. Interrupt to stop that.\n{head.describe_outage()}")
            await asyncio.sleep(0.1)

    if nodes.launcher and nodes.launcher.remote:
        await nodes.silences.until_known(nodes.all)  # within seconds
    while (outage := head.outage) and (nodes.silent or outage.ends_by_itself(nodes)):
        try:
            await operation.unless_interrupted(wait_for_the_silent(), "")
            operation.say("")
            if nodes.silent or not head.is_degraded:
                return
            if report := await _mend(head, operation, outage):
                operation.note(report, warning=True)
        except (GivenUp, Interrupted):
            raise _interrupted(head) from None


def _interrupted(head: Head) -> Interrupted:
    return Interrupted(f"Interrupted. Nothing was run.\n{head.describe_outage()}".strip())


async def ranks_in_reach(head: Head, operation: Operation) -> tuple[int, tuple[int, ...]] | None:
    """If an outage lasts: how many ranks there are, and those that a push or a pull can reach."""
    await _try_to_end(head, operation, wait_out_grace=False)
    reached = tuple(rank.number for rank in head.ranks.all if rank.serves_in_outage)
    if not (head.is_degraded and reached):
        head.require_healthy()
        return None
    return len(head.ranks.all), reached


async def runs_apart(head: Head, operation: Operation, numbers: Sequence[int] | None) -> bool:
    """Before a cell. True if it is for ranks that are in reach, while an outage lasts."""
    if not numbers:
        await make_ready(head, operation)
        return False

    def chosen() -> list[Rank]:
        head.require_no_fault()
        check_ranks(tuple(numbers), len(head.ranks.all), "--ranks")
        return [head.ranks.all[number] for number in numbers]

    if not head.is_degraded or any(rank.node.silent for rank in chosen()):
        await _try_to_end(head, operation, wait_out_grace=False)
    if head.is_degraded and all(rank.serves_in_outage for rank in chosen()):
        try:
            with operation.without_all_ranks():
                await outages.stop_ranks(head, operation, chosen(), may_replace=False)
        except GivenUp:
            raise _interrupted(head) from None
        if all(rank.in_reach for rank in chosen()):
            return True
    head.require_healthy()
    return False


async def run_apart(
    head: Head,
    operation: Operation,
    ranks: Sequence[Rank],
    request: RunRequest,
    timeout: float | None,
) -> dict[int, Outcome]:
    """Run a cell without process groups, in which there is no hang to watch for, and no heal."""
    answers = head.ranks.start_run(ranks, request, operation)
    lines = []
    patience = 0.0 if operation.interrupts else timeout or math.inf
    if late := await wait_for_ranks(answers, patience, operation):
        how = "Interrupted" if operation.interrupts else f"Timed out after {patience:g} s on"
        lines.append(f"{how} {name_ranks(rank.number for rank in late)}.")
        with operation.without_all_ranks(), contextlib.suppress(GivenUp):
            await stopping.bring_back(head, operation, answers, lines[0])
        head.ranks.call(ranks, on_rank.c10d.silence.unmute)
    outcomes = {rank.number: each for rank, each in outcomes_of(answers).items()}
    failures = {rank: each.failure for rank, each in outcomes.items() if each.failure}
    if dead := [rank for rank in ranks if not rank.alive and not rank.node.gone]:
        lines.append(deaths.describe(dead))
    elif not late and (error := first_error(answers)):
        raise ClusterError(f"{error}\n{head.describe_outage()}")
    if not (failures or lines):
        return outcomes
    state = "" if request.call else head.describe_outage()
    verdict = "\n".join(filter(None, [*lines, state]))
    failed = root_errors.rank_error({} if late else failures, verdict)
    raise Interrupted(failed.report) if late and operation.interrupts else failed
