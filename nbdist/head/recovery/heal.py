"""Brings ranks back to the prompt, replaces the dead, and heals the groups."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nbdist.errors import ClusterError, Failure, fault_error
from nbdist.head.hangs import gpu_queues
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.recovery import deaths, messages, replicas
from nbdist.head.startup import start
from nbdist.head.state import log
from nbdist.head.waiting import Answers, GivenUp, T, gather_ranks, outcomes_of, wait_for_ranks
from nbdist.protocol.hang_state import RankState
from nbdist.protocol.recovery import GroupPlan, ReleasedGroups, Rescued, StepFate
from nbdist.protocol.rpc import Call, bind
from nbdist.rank.api import on_rank
from nbdist.system import processes
from nbdist.text.ranges import name_ranks

_FREE_EVERY_S = 0.03
_PATIENCE_S = 1.0  # before a rank that has not stopped is reported
_DOUBLE_TAP_S = 0.4  # an interrupt this soon after the first is a slip, and must cost nothing
_DRAIN_S = 2.0  # for kernels that can still finish, before they are aborted too
_ANSWER_S = 0.5
_UNATTENDED_S = 60.0  # with no user to ask, a rank that will not stop is then replaced
_ATTEMPTS = 6
_ERRORS_IN_PLACE = 2
_REBUILD_S = 300.0  # NCCL takes minutes to connect a large cluster

_FREE_REGARDLESS = bind(on_rank.recovery.abort.free, regardless=True)


async def heal_on_demand(head: Head, operation: Operation) -> str:
    head.require_healthy()
    dead = [rank for rank in head.ranks.all if not rank.alive]
    return "\n".join(filter(None, [deaths.describe(dead), await heal(head, operation)]))


async def bring_back(
    head: Head, operation: Operation, answers: Answers[Any], headline: str = ""
) -> list[Rank]:
    """Interrupt the ranks and end their waits. Gives those that the user had killed instead."""
    head.ranks.interrupt(answers)
    await _halt_gpus(head, head.ranks.all)
    return await _see_through(head, operation, answers, headline, bind(on_rank.recovery.abort.free))


async def heal(
    head: Head, operation: Operation, failures: Mapping[int, Failure] | None = None
) -> str:
    """Replace dead ranks and give every group new connections. Says what the user is left with.

    `failures` are those of the cell that has led to this.
    """
    log.info("Healing")
    before, failures = list(head.ranks.all), failures or {}
    await _halt_gpus(head, before)
    rescued: dict[int, Rescued] = {}
    stale, released = await _renew_groups(head, operation, rescued)
    head.ranks.call(head.ranks.all, on_rank.recovery.heal.drop_handles)
    rescued = await _restore(head, operation, rescued)

    kept = sorted(
        (rank for rank in head.ranks.all if rank in before), key=lambda rank: rank.replaced
    )
    survivors = [rank.number for rank in kept]
    suspects = {r: each.suspect for r, each in released.items() if each.suspect and r in survivors}
    damage = [messages.describe_suspects(suspects)]
    if late := [rank for rank, each in released.items() if each.aborting]:
        damage.append(messages.describe_late_aborts(late))

    new = [rank.number for rank in head.ranks.all if rank not in before]
    mid_step = is_mid_step(failures) or bool(suspects)
    bad_gradients = bool(suspects) or _left_from(failures, "/torch/autograd/")
    distrusted = [rank for rank, each in suspects.items() if each.step is not StepFate.NONE_RAN]
    settled = await settle(head, operation, mid_step, True, bool(new), bad_gradients, distrusted)
    lost = list(dict.fromkeys(name for each in rescued.values() for name in each.lost))
    found = head.ranks.call(
        kept[:1] if rescued else [], on_rank.recovery.refill.among_variables, lost
    )
    at_hand = next(iter((await _values_of(head, operation, found)).values()), [])
    intact, others_emptied = not (suspects or late), any(rank.replaced for rank in kept)
    report = messages.describe_heal(new, survivors, stale, rescued, at_hand, intact, others_emptied)
    lines = [messages.describe_lost_gpus(rescued, failures), report, *damage, settled]
    return "\n".join(filter(None, lines))


def is_mid_step(failures: Mapping[int, Failure]) -> bool:
    """Whether any rank left the cell from inside a forward or backward pass."""
    return _left_from(failures, "/torch/(nn|autograd|distributed/fsdp)/")


def _left_from(failures: Mapping[int, Failure], files: str) -> bool:
    return any(re.search(files, each.traceback) for each in failures.values())


async def disband(head: Head, operation: Operation, ranks: Sequence[Rank]) -> list[str]:
    """Stop these ranks and end their groups for good, as before a change of the world's size.

    Gives the names of the variables that must be made again. All others are kept.
    """
    head.ranks.interrupt(ranks, even_if_forgotten=True)
    await _halt_gpus(head, ranks)
    idle = head.ranks.call(ranks, on_rank.c10d.silence.unmute)  # answered once a cell has ended
    await _see_through(head, operation, idle, "", _FREE_REGARDLESS)
    await _see_through(head, operation, head.ranks.call(ranks, on_rank.recovery.heal.release))
    head.ranks.call(ranks, on_rank.recovery.heal.drop_handles)
    names = head.ranks.call(ranks, on_rank.recovery.models.tied_to_groups)
    return sorted(
        {name for each in (await _values_of(head, operation, names)).values() for name in each}
    )


async def settle(
    head: Head,
    operation: Operation,
    mid_step: bool,
    healed: bool = False,
    newcomers: bool = False,
    bad_gradients: bool = False,
    distrusted: Collection[int] = (),
) -> str:
    """Make models ready for their next step. Says which replicas have drifted apart."""
    ranks = head.ranks
    surveys = await _values_of(
        head, operation, ranks.call(ranks.all, on_rank.recovery.models.survey)
    )
    abandon, start_over = replicas.to_reset(surveys, mid_step)
    if newcomers:  # whatever they build or are given has a new reducer, which the others must match
        start_over = {key for survey in surveys.values() for key in survey.buckets}
    reset = ranks.call(
        ranks.all, on_rank.recovery.models.reset, abandon, start_over, mid_step, healed
    )
    reasons = set((await _values_of(head, operation, reset)).values()) - {""}
    lines = [f"Build your DDP and FSDP models again: {reason}." for reason in sorted(reasons)]
    lost = (mid_step or healed) and any(each.accumulating for each in surveys.values())
    if bad_gradients or lost:  # on all ranks, or their next sums would differ
        dropping = ranks.call(ranks.all, on_rank.recovery.safe_steps.drop_gradients)
        had = await _values_of(head, operation, dropping)
        lines += [messages.GRADIENTS_DROPPED] * bool(lost or any(had.values()))
    return "\n".join(filter(None, [*lines, replicas.describe_drift(surveys, distrusted)]))


def common_plans(released: Mapping[int, ReleasedGroups]) -> list[GroupPlan]:
    """The groups that each of their surviving members has, in the order to make them in."""
    held = [plan for each in released.values() for plan in each.plans]
    counts = Counter((plan.name, plan.members) for plan in held)
    whole = {
        (plan.name, plan.members): plan
        for plan in held
        if counts[plan.name, plan.members] == sum(rank in released for rank in plan.members)
    }
    return sorted(whole.values(), key=lambda plan: (not plan.default, plan))


async def _halt_gpus(head: Head, ranks: Sequence[Rank]) -> None:
    """Let the kernels that can finish do so, and have each rank note the rest before any aborts."""
    asked = [rank for rank in ranks if rank.alive and rank.device != "cpu"]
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


async def _renew_groups(
    head: Head, operation: Operation, rescued: dict[int, Rescued]
) -> tuple[str, dict[int, ReleasedGroups]]:
    """Try in place, and then a new default group alone.

    Gives the reason why old handles are dead, if so, and what the ranks had. Adds to `rescued`.
    """
    released: dict[int, ReleasedGroups] = {}
    errors: list[str] = []
    for _ in range(_ATTEMPTS):
        try:
            latest = await _release(head, operation)
            released = released or latest  # later, ranks hold only what an attempt has left
            if gpuless := [head.ranks.all[r] for r, each in latest.items() if each.gpu_error]:
                # Such ranks save what they hold on the CPU, and are then replaced.
                saving = head.ranks.call(gpuless, on_rank.recovery.refill.rescue)
                saved = await _values_of(head, operation, saving)
                for number in (rank.number for rank in gpuless):
                    rescued[number] = saved.get(number) or Rescued(latest[number].gpu_error)
                errors.clear()  # a GPU that fails late makes an attempt fail
                await _kill(head, operation, gpuless)
            await _replace_dead(head, operation)
            if len(errors) < _ERRORS_IN_PLACE:
                return await _rebuild(head, operation, released), released
            head.ranks.call(head.ranks.all, on_rank.recovery.heal.drop_handles)
            await _rebuild(head, operation, {})
            return errors[0].strip().splitlines()[-1].rstrip("."), released
        except ClusterError as error:
            head.require_healthy()
            if error is head.ranks.failed_with:
                raise
            if all(rank.alive for rank in head.ranks.all) and not isinstance(error, GivenUp):
                errors.append(str(error))
            last = str(error)
            log.warning("An attempt to heal has failed: %s", last)
    head.report_fault(processes.with_log("The process groups could not be rebuilt.", last))
    raise fault_error(head.reason)


async def _release(head: Head, operation: Operation) -> dict[int, ReleasedGroups]:
    living = [rank for rank in head.ranks.all if rank.alive]
    answers = head.ranks.call(living, on_rank.recovery.heal.release)
    await _see_through(head, operation, answers)
    return {rank.number: answer.result() for rank, answer in answers.items() if rank.alive}


async def _restore(
    head: Head, operation: Operation, rescued: Mapping[int, Rescued]
) -> dict[int, Rescued]:
    """Load what was saved into the ranks that have taken these numbers. Gives what they have."""
    files = {number: each.file for number, each in rescued.items() if each.file}
    ranks = [head.ranks.all[number] for number in files]
    answers = head.ranks.call(ranks, on_rank.recovery.refill.load_rescued, files)
    loaded = await _values_of(head, operation, answers)
    return {
        number: each if number in loaded else Rescued(each.error, lost=(*each.kept, *each.lost))
        for number, each in rescued.items()
    }


async def _replace_dead(head: Head, operation: Operation) -> None:
    places = [(rank.number, rank.node, rank.placement) for rank in head.ranks.all if not rank.alive]
    if not places:
        return
    new = await head.ranks.fork(places, replacing=True)
    try:
        await start.place_ranks(head, operation, new)
        await start.number_ranks(head, operation, new)
        await start.observe(head, operation, new)
    except ClusterError:
        head.require_healthy()
        # They are half set up and still empty, so the next attempt forks anew.
        await _kill(head, operation, new)
        raise


async def _rebuild(head: Head, operation: Operation, released: Mapping[int, ReleasedGroups]) -> str:
    """Gives the reason why old handles are dead, if they are."""
    foreign = next((each.foreign for each in released.values() if each.foreign), "")
    head.generation += 1
    answers = head.ranks.call(
        head.ranks.all,
        on_rank.recovery.heal.rebuild,
        plans=[] if foreign else common_plans(released),
        group_count=max((each.group_count for each in released.values()), default=0),
        generation=head.generation,
        backend=head.backend,
    )
    status = "Rebuilding the process groups. Interrupt to begin that again"
    try:
        reasons = await gather_ranks(answers, _REBUILD_S, operation, status, _PATIENCE_S)
    except ClusterError:
        await _see_through(head, operation, answers, "", _FREE_REGARDLESS)
        raise
    return next(filter(None, [foreign, *reasons]), "")


async def _see_through(
    head: Head,
    operation: Operation,
    answers: Answers[Any],
    headline: str = "",
    free: Call[None] | None = None,
) -> list[Rank]:
    """Wait for ranks that should answer soon. Report those that don't, and kill them if asked.

    No deadline kills a rank while a user can decide, since that would lose its variables. With
    `free`, their waits are ended meanwhile. Gives those that were killed.
    """
    began, seen = time.monotonic(), operation.interrupts
    patience = _PATIENCE_S if free else 5 * _PATIENCE_S  # our own steps take time
    being_freed: dict[Rank, asyncio.Future[None]] = {}
    killed: list[Rank] = []
    reported: list[Rank] = []
    waited = 0.0
    while late := await wait_for_ranks(
        answers, _FREE_EVERY_S if waited < _PATIENCE_S else 0.2, operation
    ):
        waited = time.monotonic() - began
        if free:
            due = [rank for rank in late if rank not in being_freed or being_freed[rank].done()]
            being_freed.update(head.ranks.send(due, free, side=True))
        if waited < _DOUBLE_TAP_S or not (free or reported):
            seen = operation.interrupts  # a slip, or not an answer to the warning below
        if waited > patience and late != reported:
            reported = late
            numbers = [rank.number for rank in late]
            operation.say(f"Waiting for {name_ranks(numbers)} to stop")
            lines = [headline, messages.describe_unresponsive(numbers)]
            operation.note("\n".join(filter(None, lines)), warning=True)
        elif operation.unattended and operation.interrupts:  # nobody has seen what it would cost
            raise GivenUp("It was interrupted.")
        elif (reported and operation.interrupts > seen) or (
            operation.unattended and waited > _UNATTENDED_S
        ):
            killed += late
            await _kill(head, operation, late)
    if being_freed:  # one that came late would cut the new groups
        killed += await _see_through(head, operation, being_freed, headline)
    operation.say("")
    head.require_healthy()
    return killed


async def _values_of(head: Head, operation: Operation, answers: Answers[T]) -> dict[int, T]:
    """By rank. One that dies now is for the next cell to report."""
    await _see_through(head, operation, answers)
    return {rank.number: value for rank, value in outcomes_of(answers).items()}


async def _kill(head: Head, operation: Operation, ranks: Sequence[Rank]) -> None:
    """A process that is held inside a driver can outlast SIGKILL, and then cannot be replaced."""
    status = "Waiting for killed ranks to end. Interrupt to end this attempt"
    await gather_ranks(head.ranks.kill(ranks), _REBUILD_S, operation, status, 5 * _PATIENCE_S)
