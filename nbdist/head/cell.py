"""Runs one RunRequest on the ranks, and sees it to its end, whatever becomes of them."""

import asyncio
import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import CommAborted, Failure, Interrupted, RankError
from nbdist.head.hangs import messages, stacks
from nbdist.head.hangs.monitor import HangMonitor
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery import deaths, heal
from nbdist.options.cell import CellOptions
from nbdist.protocol.rpc import bind
from nbdist.protocol.run import Outcome, RunRequest
from nbdist.rank.api import on_rank
from nbdist.text.ranges import label, name_ranks

_MOST_TRACEBACKS = 16
_STACKS_S = 0.6  # how long a rank that holds the GIL may delay an interrupt
# As gloo and NCCL word it. Our own error has its class's name also where torch has wrapped it.
_LOST_CONNECTION = re.compile(
    r"gloo/transport|Gloo connectFullMesh|NCCL (communicator was aborted|error)"
    rf"|\b{CommAborted.__name__}:"
)


@dataclass
class _Stop:
    """Why a cell must not run on."""

    headline: str = ""
    by_user: bool = False
    hung: bool = False
    failures: Mapping[int, Failure] = field(default_factory=dict)  # from before it was stopped
    stacks: str = ""
    damage: str = ""


async def run(
    head: Head, operation: Operation, request: RunRequest, options: CellOptions
) -> dict[int, Outcome]:
    """Gives each rank's outcome, or raises the cell's error."""
    head.require_healthy()
    head.remind(operation)
    options.check_against(len(head.ranks.all))
    if dead := [rank for rank in head.ranks.all if not rank.alive]:
        report = await heal.heal(head, operation)
        lines = [deaths.describe(dead, " before this cell"), report, "This cell was not run."]
        raise RankError("\n".join(lines), deaths.failures(dead))
    ranks = [head.ranks.all[number] for number in sorted(options.ranks or ())] or head.ranks.all
    if not request.call:
        head.cells += 1
        request = dataclasses.replace(request, number=head.cells)
        earlier = head.ranks.take_output_between_cells()
        operation.earlier = {rank: said for rank, said in earlier.items() if options.shows(rank)}
    operation.record(rank.number for rank in ranks if options.shows(rank.number))
    safe_steps = (options.safe_steps or head.options.safe_steps) == "on"
    hooks = [
        bind(on_rank.hangs.probe.watching),
        bind(on_rank.recovery.safe_steps.guarding, safe_steps),
        *request.hooks,
    ]
    if options.check:
        hooks.append(bind(on_rank.c10d.check.checking, operation.number))

    answers = head.ranks.start_run(
        ranks, dataclasses.replace(request, hooks=tuple(hooks)), operation
    )
    monitor = HangMonitor(head, operation, answers)
    stop = await _supervise(head, operation, monitor, options.timeout)
    head.require_healthy()
    for rank, answer in answers.items():
        if rank.alive and answer.done() and (error := answer.exception()):
            if error is not head.ranks.failed_with:  # a hook has failed, on this rank or on all
                await heal.bring_back(head, operation, answers)
                await heal.heal(head, operation)
            raise error
    if stop is None:
        return await _conclude(head, operation, monitor)
    raise await _recover(head, operation, monitor, stop)


async def _supervise(
    head: Head, operation: Operation, monitor: HangMonitor, timeout: float | None
) -> _Stop | None:
    """Wait until every rank has ended the cell, or there is a reason to stop it."""
    over = asyncio.create_task(monitor.until_over())
    either: list[asyncio.Future[Any]] = [over, operation.next_interrupt()]
    patience = 0 if operation.interrupts else timeout
    try:
        await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        failures, by_user = monitor.failures(), operation.interrupts > 0
        if over.done() and (verdict := over.result()):
            text, damage = messages.describe_verdict(verdict), messages.describe_damage(verdict)
            return _Stop(text, hung=True, failures=failures, damage=damage)
        if errors := monitor.nccl_errors():
            return _Stop(messages.describe_nccl_errors(errors), hung=True, failures=failures)
        if head.has_failed or monitor.has_lost_a_rank():
            return _Stop(failures=failures)
        if over.done() and not by_user:
            return None
    finally:
        over.cancel()
        monitor.clear_status()

    running = [rank for rank in monitor.answers if rank.run]
    who = name_ranks(rank.number for rank in running or monitor.answers)
    headline = f"Interrupted {who}." if by_user else f"Timed out after {timeout:g} s on {who}."
    return _Stop(headline, by_user, False, failures, await stacks.gather(head, running, _STACKS_S))


async def _conclude(head: Head, operation: Operation, monitor: HangMonitor) -> dict[int, Outcome]:
    """Nothing is hung, though the cell may have failed."""
    failures, report = monitor.failures(), ""
    mid_step = heal.is_mid_step(failures)
    if monitor.any_broken() or any(map(_is_lost_connection, failures.values())):
        # gloo closes all of a group's connections when a wait times out.
        report = "A connection between the ranks has failed.\n"
        report += await heal.heal(head, operation, failures)
    elif failures and monitor.left_open():
        # Run again, the cell would receive this run's message.
        report = "The cell left a send or receive open. All open ones were cancelled.\n"
        report += await heal.heal(head, operation, failures)
    else:
        monitor.level_group_counts()
        if failures and (mid_step or monitor.communicated()):
            report = await heal.settle(head, operation, mid_step)
    if failures:
        raise _rank_error(failures, report)
    if report:
        operation.note(report, warning=True)
    return {rank.number: answer.result() for rank, answer in monitor.answers.items()}


async def _recover(
    head: Head, operation: Operation, monitor: HangMonitor, stop: _Stop
) -> BaseException:
    """Bring every rank back, heal the groups, and word the cell's error."""
    everyone = list(head.ranks.all)
    so_far = deaths.describe([rank for rank in everyone if not rank.alive]) or stop.headline
    killed = await heal.bring_back(head, operation, monitor.answers, so_far)
    dead = [rank for rank in everyone if not rank.alive and rank not in killed]
    failures, lines = dict(stop.failures), [stop.headline]
    gpu_errors = monitor.gpu_errors()
    if dead or gpu_errors:
        # The peers of a dead rank fail too, and that is no news.
        failures = {rank: each for rank, each in failures.items() if not _is_lost_connection(each)}
        secondary = stop.hung and (len(failures) < len(stop.failures) or monitor.nccl_errors())
        lines = [deaths.describe(dead), "" if secondary else stop.headline]

    mid_step = heal.is_mid_step(monitor.failures())
    if stop.hung or dead or killed or gpu_errors or monitor.communicated() or monitor.any_broken():
        lines.append(await heal.heal(head, operation, monitor.failures()))
    else:
        settled = await heal.settle(head, operation, True) if mid_step else ""
        lines += ["Your variables are intact.", settled]
    was_cut = monitor.any_broken() and not stop.hung and monitor.used_gloo()
    damage = stop.damage or (messages.MAY_BE_DAMAGED if was_cut else "")
    error = _rank_error(failures, "\n".join(filter(None, [*lines, stop.stacks, damage])))
    if stop.by_user:
        return Interrupted(error.report)
    return RankError(str(error), [*error.failures, *deaths.failures(dead)], error.report)


def _is_lost_connection(failure: Failure) -> bool:
    return bool(_LOST_CONNECTION.search(f"{failure.name}: {failure.message}"))


def _rank_error(by_rank: Mapping[int, Failure], verdict: str = "") -> RankError:
    """The error to raise. A verdict, which says what became of the cell, follows the tracebacks."""
    alike = messages.fold(sorted(by_rank.items()))
    failures = [dataclasses.replace(each, ranks=tuple(ranks)) for each, ranks in alike.items()]
    summaries = [f"{label(each.ranks)} {_summary(each)}" for each in failures]
    tracebacks = [f"{label(each.ranks)} {each.traceback}" for each in failures[:_MOST_TRACEBACKS]]
    report = [*tracebacks, "\n".join(summaries[_MOST_TRACEBACKS:]), verdict]
    message = "\n".join(filter(None, [*summaries, verdict]))
    return RankError(message, failures, "\n\n".join(filter(None, report)))


def _summary(failure: Failure) -> str:
    return f"{failure.name}: {failure.message}" if failure.message else failure.name
