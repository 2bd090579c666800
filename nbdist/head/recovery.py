"""Brings ranks back to the prompt, replaces the dead, and heals the groups."""

from __future__ import annotations

import asyncio
import time
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist import processes
from nbdist.errors import ClusterError, fault_error
from nbdist.head import deaths, replicas, startup, wording
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.state import Head
from nbdist.head.watch import outcomes_of
from nbdist.holdings import GroupPlan, Holdings
from nbdist.ranges import name_ranks

Answers = Mapping[Rank, asyncio.Future[Any]]

_FREE_EVERY_S = 0.03
_PATIENCE_S = 1.0  # before a rank that has not stopped is reported
_DOUBLE_TAP_S = 0.4  # an interrupt this soon after the first is a slip, and must cost nothing
_ATTEMPTS = 6
_ERRORS_IN_PLACE = 2
_REBUILD_S = 300.0  # NCCL takes minutes to connect a large cluster

emptied: weakref.WeakSet[Rank] = weakref.WeakSet()  # replaced, and not yet refilled


class _BeginAgain(ClusterError):
    """The user has interrupted an attempt."""


async def heal_on_demand(head: Head, operation: Operation) -> str:
    head.require_sound()
    dead = [rank for rank in head.ranks.all if not rank.alive]
    return "\n".join(filter(None, [deaths.describe(dead), await heal(head, operation)]))


async def bring_back(
    head: Head, operation: Operation, answers: Answers, headline: str = ""
) -> list[Rank]:
    """Interrupt the ranks and end their waits. Gives those that the user had killed instead."""
    head.ranks.interrupt(answers)
    return await _wait_for(head, operation, answers, headline, {})


async def heal(head: Head, operation: Operation, mid_step: bool = False) -> str:
    """Replace dead ranks and give every group new connections. Says what the user is left with."""
    before = list(head.ranks.all)
    stale = await _renew_groups(head, operation)
    head.ranks.call(head.ranks.all, "nbdist.rank.healing:drop_handles")

    empty = [rank.number for rank in head.ranks.all if rank not in before]
    settled = await settle(head, mid_step, healed=True, newcomers=bool(empty))
    kept = sorted((rank for rank in head.ranks.all if rank in before), key=emptied.__contains__)
    report = wording.describe_heal(empty, [rank.number for rank in kept], stale)
    return "\n".join(filter(None, [report, settled]))


async def disband(head: Head, operation: Operation, ranks: Sequence[Rank]) -> list[str]:
    """Stop these ranks and end their groups for good, as before a change of the world's size.

    Gives the names of the variables that must be made again. All others are kept.
    """
    head.ranks.interrupt(ranks, even_if_forgotten=True)
    idle = head.ranks.call(ranks, "nbdist.rank.freeing:unmute")  # answered once a cell has ended
    await _wait_for(head, operation, idle, "", {"regardless": True})
    await _wait_for(head, operation, head.ranks.call(ranks, "nbdist.rank.healing:release"), "")
    head.ranks.call(ranks, "nbdist.rank.healing:drop_handles")
    names = head.ranks.call(ranks, "nbdist.rank.models:tied_to_groups")
    await _wait_for(head, operation, names, "")
    return sorted({name for each in outcomes_of(names).values() for name in each})


async def settle(head: Head, mid_step: bool, healed: bool = False, newcomers: bool = False) -> str:
    """Make models ready for their next step. Says which replicas have drifted apart."""
    surveys = await _ask_survivors(head, "nbdist.rank.models:survey", {})
    abandon, start_over = replicas.to_reset(surveys, mid_step)
    if newcomers:  # whatever they build or are given has a new reducer, which the others must match
        start_over = {key for survey in surveys.values() for key in survey.buckets}
    kwargs = {"abandon": abandon, "start_over": start_over, "sharded": mid_step or healed}
    reasons = set((await _ask_survivors(head, "nbdist.rank.models:reset", kwargs)).values()) - {""}
    lines = [f"Build your DDP and FSDP models again: {reason}." for reason in sorted(reasons)]
    return "\n".join(filter(None, [*lines, replicas.describe_drift(surveys)]))


def common_plans(holdings: Mapping[int, Holdings]) -> list[GroupPlan]:
    """The groups that each of their surviving members has, in the order to make them in."""
    held = [plan for each in holdings.values() for plan in each.plans]
    counts = Counter((plan.name, plan.members) for plan in held)
    whole = {
        (plan.name, plan.members): plan
        for plan in held
        if counts[plan.name, plan.members] == sum(rank in holdings for rank in plan.members)
    }
    return sorted(whole.values(), key=lambda plan: (not plan.default, plan))


async def _renew_groups(head: Head, operation: Operation) -> str:
    """Try in place, and then a new default group alone. Says why old handles are dead, if so."""
    holdings: dict[int, Holdings] = {}
    errors: list[str] = []
    for _ in range(_ATTEMPTS):
        try:
            released = await _release(head, operation)
            holdings = holdings or released  # later, ranks hold only what an attempt has left
            await _replace_dead(head)
            if len(errors) < _ERRORS_IN_PLACE:
                return await _rebuild(head, operation, holdings)
            head.ranks.call(head.ranks.all, "nbdist.rank.healing:drop_handles")
            await _rebuild(head, operation, {})
            return errors[0].strip().splitlines()[-1].rstrip(".")
        except ClusterError as error:
            head.require_sound()
            if error is head.ranks.failed_with:
                raise
            if all(rank.alive for rank in head.ranks.all) and not isinstance(error, _BeginAgain):
                errors.append(str(error))
            last = str(error)
    head.report_fault(processes.with_log("The process groups could not be rebuilt.", last))
    raise fault_error(head.fault)


async def _release(head: Head, operation: Operation) -> dict[int, Holdings]:
    living = [rank for rank in head.ranks.all if rank.alive]
    answers = head.ranks.call(living, "nbdist.rank.healing:release")
    await _wait_for(head, operation, answers, "")
    return {rank.number: answer.result() for rank, answer in answers.items() if rank.alive}


async def _replace_dead(head: Head) -> None:
    places = [(rank.number, rank.node, rank.seat) for rank in head.ranks.all if not rank.alive]
    if places:
        new = await head.ranks.fork(places)
        emptied.update(new)
        await startup.seat_ranks(head, new)
        await startup.number_ranks(head, new)
        await startup.observe(head, new)


async def _rebuild(head: Head, operation: Operation, holdings: Mapping[int, Holdings]) -> str:
    """Gives the reason why old handles are dead, if they are."""
    foreign = next((each.foreign for each in holdings.values() if each.foreign), "")
    plans = [] if foreign else common_plans(holdings)
    head.generation += 1
    kwargs = {
        "plans": plans,
        "group_count": max((each.group_count for each in holdings.values()), default=0),
        "generation": head.generation,
        "backend": head.backend,
    }
    answers = head.ranks.call(head.ranks.all, "nbdist.rank.healing:rebuild", kwargs)
    seen, began = operation.interrupts, time.monotonic()
    while not all(answer.done() for answer in answers.values()):
        await asyncio.wait(answers.values(), timeout=0.2, return_when=asyncio.FIRST_EXCEPTION)
        error = next(filter(None, (a.exception() for a in answers.values() if a.done())), None)
        if time.monotonic() - began < _PATIENCE_S:
            seen = operation.interrupts
        else:
            operation.say("Rebuilding the process groups. Interrupt to begin that again")
        if not error and time.monotonic() - began > _REBUILD_S:
            error = ClusterError(f"The ranks did not connect within {_REBUILD_S:g} s.")
        if error or operation.interrupts > seen:
            await _wait_for(head, operation, answers, "", {})
            raise error or _BeginAgain("It was interrupted.")
    operation.say("")
    reasons = [answer.result() for answer in answers.values()]
    return next(filter(None, [foreign, *reasons]), "")


async def _wait_for(
    head: Head,
    operation: Operation,
    answers: Answers,
    headline: str,
    freeing: Mapping[str, bool] | None = None,
) -> list[Rank]:
    """Wait for ranks that should answer soon. Report those that don't, and kill them if asked.

    With `freeing`, the arguments for `freeing.free`, their waits are ended meanwhile.
    """
    began, seen = time.monotonic(), operation.interrupts
    patience = _PATIENCE_S if freeing is not None else 5 * _PATIENCE_S  # our own steps take time
    being_freed: dict[Rank, asyncio.Future[Any]] = {}
    killed: list[Rank] = []
    reported: list[Rank] = []
    while late := [rank for rank, answer in answers.items() if not answer.done()]:
        waited = time.monotonic() - began
        pause = _FREE_EVERY_S if waited < _PATIENCE_S else 0.2
        if not (await asyncio.wait([answers[rank] for rank in late], timeout=pause))[1]:
            break
        late = [rank for rank in late if not answers[rank].done()]
        if freeing is not None:
            due = [rank for rank in late if rank not in being_freed or being_freed[rank].done()]
            being_freed.update(head.ranks.call(due, "nbdist.rank.freeing:free", freeing, side=True))
        if waited < _DOUBLE_TAP_S:
            seen = operation.interrupts
        elif waited > patience and late != reported:
            reported = late
            deaf = [rank.number for rank in late]
            operation.say(f"Waiting for {name_ranks(deaf)} to stop")
            lines = [headline, wording.describe_deaf(deaf)]
            operation.note("\n".join(filter(None, lines)), warning=True)
        elif reported and operation.interrupts > seen:
            killed += late
            await asyncio.gather(*map(head.ranks.kill, late))
    if being_freed:  # one that came late would cut the new groups
        killed += await _wait_for(head, operation, being_freed, headline)
    operation.say("")
    head.require_sound()
    return killed


async def _ask_survivors(head: Head, function: str, kwargs: Mapping[str, Any]) -> dict[int, Any]:
    """A rank that dies now is for the next cell to report."""
    answers = head.ranks.call(head.ranks.all, function, kwargs)
    await asyncio.wait(answers.values())
    head.require_sound()
    return {rank.number: value for rank, value in outcomes_of(answers).items()}
