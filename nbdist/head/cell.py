"""Runs one RunRequest on the ranks, and sees it to its end, whatever becomes of them."""

import asyncio
import dataclasses
from dataclasses import dataclass
from typing import Any

from nbdist.errors import Interrupted, RankError
from nbdist.head import mending
from nbdist.head.hangs import messages, root_errors, stacks
from nbdist.head.hangs.monitor import HangMonitor
from nbdist.head.hangs.verdict import Verdict
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery import advice, deaths, heal, settling, step_stop, stopping
from nbdist.head.recovery.messages import describe_variables
from nbdist.head.waiting import T, outcomes_of
from nbdist.options.cell import CellOptions
from nbdist.protocol.rpc import Call, bind
from nbdist.protocol.run import Outcome, RunRequest
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks

_STACKS_S = 0.6  # how long a rank that holds the GIL may delay an interrupt


@dataclass
class _Stop:
    """Why a cell must not run on."""

    headline: str = ""
    by_user: bool = False
    hung: bool = False
    stacks: str = ""
    damage: str = ""
    asked: bool = False  # by an interrupt or by --timeout
    in_order: bool = False  # all ranks have ended it, and no call is left open


async def run(
    head: Head, operation: Operation, request: RunRequest, options: CellOptions
) -> dict[int, Outcome]:
    """Gives each rank's outcome, or raises the cell's error."""
    apart = await mending.runs_apart(head, operation, options.ranks)
    head.remind(operation)
    options.check_against(len(head.ranks.all))
    if not apart and (dead := [rank for rank in head.ranks.all if not rank.alive]):
        report = await heal.heal(head, operation)
        lines = [deaths.describe(dead, " before this cell"), report, "This cell was not run."]
        raise RankError("\n".join(lines), deaths.failures(dead))
    ranks = [head.ranks.all[number] for number in sorted(options.ranks or ())] or head.ranks.all
    if not request.call:
        if not apart:
            advice.before_cell(head)
        head.cells += 1
        request = dataclasses.replace(request, number=head.cells)
        earlier = head.ranks.take_output_between_cells()
        operation.earlier = {rank: said for rank, said in earlier.items() if options.shows(rank)}
    operation.record(rank.number for rank in ranks if options.shows(rank.number))
    # The innermost hook: it sees no other one's operators, and stops a collective before they do.
    last = [bind(on_rank.numerics.check_nan.checking)] * options.check_nan
    if apart:
        request = dataclasses.replace(request, hooks=(*request.hooks, *last))
        return await mending.run_apart(head, operation, ranks, request, options.timeout)
    safe_steps = (options.safe_steps or head.options.safe_steps) == "on"
    hooks = [
        bind(on_rank.hangs.probe.watching),
        bind(on_rank.recovery.safe_steps.guarding, safe_steps, operation.number),
        *request.hooks,
    ]
    if options.check:
        hooks.append(bind(on_rank.c10d.check.checking, operation.number))

    answers = head.ranks.start_run(
        ranks, dataclasses.replace(request, hooks=(*hooks, *last)), operation
    )
    monitor = HangMonitor(head, operation, answers)
    stop = await _supervise(head, operation, monitor, options.timeout, safe_steps)
    head.require_healthy()
    for rank, answer in answers.items():
        if rank.alive and answer.done() and (error := answer.exception()):
            if error is not head.ranks.failed_with:  # a hook has failed, on this rank or on all
                await stopping.bring_back(head, operation, answers)
                await heal.heal(head, operation)
            raise error
    if stop:
        raise await _recover(head, operation, monitor, stop)
    outcomes = await _conclude(head, operation, monitor)
    if not request.call:
        await advice.after_cell(head)
    return outcomes


async def call_all(head: Head, operation: Operation, call: Call[T]) -> dict[int, T]:
    """A call on every rank, watched and interrupted like a cell. Gives its values by rank."""
    outcomes = await run(head, operation, RunRequest(call=call), CellOptions())
    return {rank: outcome.value for rank, outcome in outcomes.items()}


async def _supervise(
    head: Head, operation: Operation, monitor: HangMonitor, timeout: float | None, safe_steps: bool
) -> _Stop | None:
    """Wait until every rank has ended the cell, or there is a reason to stop it."""
    over = asyncio.create_task(monitor.until_over())
    either: list[asyncio.Future[Any]] = [over, operation.next_interrupt()]
    steps = step_stop.StepStop(head, operation, list(monitor.answers))
    patience = 0 if operation.interrupts else timeout
    try:
        await asyncio.wait(either, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        if trouble := _trouble(head, monitor, over):
            if safe_steps and not (trouble.hung or head.has_failed):
                await steps.level()
            return trouble
        if over.done() and not operation.interrupts:
            return None

        running = [rank for rank in monitor.answers if rank.run]
        who = name_ranks(rank.number for rank in running or monitor.answers)
        by_user = operation.interrupts > 0
        headline = f"Interrupted {who}." if by_user else f"Timed out after {timeout:g} s on {who}."
        stop = _Stop(headline, by_user, asked=True)
        if safe_steps and running and (said := await steps.finish_step(over)):
            stop.headline, stop.by_user = f"{headline} {said}", operation.interrupts > 0
            if trouble := _trouble(head, monitor, over):
                trouble.headline = f"{headline}\n{trouble.headline}".strip()
                return dataclasses.replace(trouble, by_user=stop.by_user, asked=True)
            stop.in_order = over.done() and not (monitor.any_broken() or monitor.left_open())
    finally:
        over.cancel()
        monitor.clear_status()
    stop.stacks = await stacks.gather(head, [rank for rank in running if rank.run], _STACKS_S)
    return stop


def _trouble(head: Head, monitor: HangMonitor, over: asyncio.Task[Verdict | None]) -> _Stop | None:
    if verdict := over.result() if over.done() else monitor.leftover:
        text, damage = messages.describe_verdict(verdict), messages.describe_damage(verdict)
        return _Stop(text, hung=True, damage=damage)
    if errors := monitor.nccl_errors():
        return _Stop(messages.describe_nccl_errors(errors), hung=True)
    return _Stop() if head.has_failed or monitor.has_lost_a_rank() else None


async def _conclude(head: Head, operation: Operation, monitor: HangMonitor) -> dict[int, Outcome]:
    """Nothing is hung, though the cell may have failed."""
    failures, report = monitor.failures(), ""
    if monitor.any_broken() or any(map(root_errors.is_lost_connection, failures.values())):
        # gloo closes all of a group's connections when a wait times out.
        report = "A connection between the ranks has failed.\n"
        report += await heal.heal(head, operation, failures)
    elif failures and monitor.left_open():
        # Run again, the cell would receive this run's message.
        report = "The cell left a send or receive open. All open ones were cancelled.\n"
        report += await heal.heal(head, operation, failures)
    else:
        monitor.level_group_counts()
        guarding, outcomes = on_rank.recovery.safe_steps.guarding, outcomes_of(monitor.answers)
        if failures:
            _, settled = await _settle(head, operation, monitor, interrupted=False)
            report = operation.aftermath(settled)
        elif any(each.report_of(guarding) for each in outcomes.values()):
            await settling.review_torn(head, operation)
    if failures:
        raise root_errors.rank_error(failures, report)
    if report:
        operation.note(report, warning=True)
    return {rank.number: answer.result() for rank, answer in monitor.answers.items()}


async def _recover(
    head: Head, operation: Operation, monitor: HangMonitor, stop: _Stop
) -> BaseException:
    """Bring every rank back, heal the groups, and word the cell's error."""
    everyone = list(head.ranks.all)
    so_far = deaths.describe([rank for rank in everyone if not rank.alive]) or stop.headline
    errors = {
        rank: each
        for rank, each in (await monitor.errors_so_far()).items()
        # A stop between steps ends in these. Lightning makes the second of the first.
        if not (stop.asked and each.name in ("KeyboardInterrupt", "SystemExit"))
    }
    killed = await stopping.bring_back(head, operation, monitor.answers, so_far)
    dead = [rank for rank in everyone if not rank.alive and rank not in killed]
    failures, lines = errors, [stop.headline]
    gpu_errors = monitor.gpu_errors()
    if dead or gpu_errors:
        # The peers of a dead rank fail too, and that is no news.
        failures = {r: each for r, each in failures.items() if not root_errors.only_follows(each)}
        secondary = stop.hung and (len(failures) < len(errors) or monitor.nccl_errors())
        lines = [deaths.describe(dead), "" if secondary else stop.headline]

    is_whole = stop.in_order or not (monitor.communicated() or monitor.any_broken())
    if stop.hung or dead or killed or gpu_errors or not is_whole:
        lines.append(await heal.heal(head, operation, monitor.failures()))
    else:
        monitor.level_group_counts()
        intact, settled = await _settle(head, operation, monitor, interrupted=True)
        lines.append(operation.aftermath(describe_variables(intact), settled))
    was_cut = monitor.any_broken() and not stop.hung and monitor.used_gloo()
    damage = operation.aftermath(stop.damage or (messages.MAY_BE_DAMAGED if was_cut else ""))
    error = root_errors.rank_error(failures, "\n".join(filter(None, [*lines, stop.stacks, damage])))
    if stop.by_user:
        return Interrupted(error.report)
    return RankError(str(error), [*error.failures, *deaths.failures(dead)], error.report)


async def _settle(
    head: Head, operation: Operation, monitor: HangMonitor, interrupted: bool
) -> tuple[bool, str]:
    """After a failure that needs no heal. Gives whether the variables are intact, and a report."""
    settled = await settling.after_failure(head, operation, interrupted=interrupted)
    if settled.in_background:
        return True, ""
    drift = await advice.on_drift(
        head, operation, settled.cut, monitor.communicated(), monitor.failures()
    )
    return settled.intact and not drift, "\n".join(filter(None, [settled.text, drift]))
