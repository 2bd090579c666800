"""Ends the ranks' process groups and makes them again, with new ranks for the dead."""

from collections import Counter
from collections.abc import Mapping, Sequence

from nbdist.errors import ClusterError, Error
from nbdist.head.head import Head
from nbdist.head.lineage import Lineage
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.recovery import outages, stopping
from nbdist.head.startup import addresses, start
from nbdist.head.state import log
from nbdist.head.waiting import GivenUp, gather_ranks, outcomes_of, wait_for_agents
from nbdist.protocol.recovery import GroupPlan, ReleasedGroups, Rescued
from nbdist.rank.api import on_rank
from nbdist.system import processes

_ATTEMPTS = 6
_ERRORS_IN_PLACE = 2
_REBUILD_S = 300.0  # NCCL takes minutes to connect a large cluster


async def renew(
    head: Head, operation: Operation, rescued: dict[int, Rescued]
) -> tuple[str, dict[int, ReleasedGroups]]:
    """Try in place, and then a new default group alone.

    Gives the reason why old handles are dead, if so, and what the ranks had. Adds to `rescued`. A
    failure begins an outage, in which the ranks keep what another heal needs.
    """
    rescued.update(head.outage.rescued if head.outage else {})
    try:
        renewed = await _try_to_renew(head, operation, rescued)
    except Error as error:
        if head.has_failed or head.is_degraded:
            raise
        head.needs_new_store = True  # it may be the cause
        failure = processes.with_log("The process groups could not be rebuilt.", str(error))
        failure += "\nOnce the cause is gone, run %nbdist heal."
        head.degrade(obstacle=outages.UNHEALED if isinstance(error, GivenUp) else failure)
        raise ClusterError(head.reason) from None
    finally:
        if head.outage:
            head.outage.rescued = rescued
    for rank in head.ranks.all:
        rank.released = None
    return renewed


async def _try_to_renew(
    head: Head, operation: Operation, rescued: dict[int, Rescued]
) -> tuple[str, dict[int, ReleasedGroups]]:
    released: dict[int, ReleasedGroups] = {}
    errors: list[str] = []
    for _ in range(_ATTEMPTS):
        try:
            latest = await _release(head, operation)
            released = released or _had_at_first(head)
            if gpuless := [head.ranks.all[r] for r, each in latest.items() if each.gpu_error]:
                # Such ranks save what they hold on the CPU, and are then replaced.
                saving = head.ranks.call(gpuless, on_rank.recovery.refill.rescue)
                saved = await stopping.values_of(head, operation, saving)
                for number in (rank.number for rank in gpuless):
                    rescued[number] = saved.get(number) or Rescued(latest[number].gpu_error)
                errors.clear()  # a GPU that fails late makes an attempt fail
                await stopping.kill(head, operation, gpuless)
            await restore_nodes(head, operation)
            await _replace_store(head, operation)
            await _replace_dead(head, operation)
            if len(errors) < _ERRORS_IN_PLACE:
                return await _rebuild(head, operation, released), released
            await _rebuild(head, operation, {}, in_place=False)
            return errors[0].strip().splitlines()[-1].rstrip("."), released
        except ClusterError as error:
            head.require_healthy()
            if error is head.ranks.failed_with or isinstance(error, GivenUp):
                raise
            if all(rank.alive for rank in head.ranks.all):
                errors.append(str(error))
            last = str(error)
            log.warning("An attempt to heal has failed: %s", last)
    raise ClusterError(last)


async def disband(head: Head, operation: Operation, ranks: Sequence[Rank]) -> list[str]:
    """Stop these ranks and end their groups for good, as before a change of the world's size.

    Gives the names of the variables that must be made again. All others are kept.
    """
    await outages.stop_ranks(head, operation, ranks)
    await stopping.see_through(
        head, operation, head.ranks.call(ranks, on_rank.recovery.heal.release)
    )
    head.ranks.call(ranks, on_rank.recovery.heal.drop_handles)
    for rank in ranks:
        rank.released = None
    head.ranks.call(ranks, on_rank.summaries.sharing.forget_numbers)
    head.lineage = Lineage()  # its ranks' numbers are about to change
    names = head.ranks.call(ranks, on_rank.recovery.variables.tied_to_groups)
    return sorted(
        {
            name
            for each in (await stopping.values_of(head, operation, names)).values()
            for name in each
        }
    )


async def restore_nodes(head: Head, operation: Operation) -> None:
    """Start the fork servers that have ended, and end the ranks that were never set up."""
    if lacking := [node for node in head.nodes.all if node.lacks_forkserver]:
        await wait_for_agents(start.prepare(head, lacking), operation, "Importing torch")
    unborn = [rank for rank in head.ranks.all if rank.alive and not rank.observed]
    if unborn:
        await stopping.kill(head, operation, unborn)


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


async def _release(head: Head, operation: Operation) -> dict[int, ReleasedGroups]:
    living = [rank for rank in head.ranks.all if rank.alive and rank.observed]
    answers = head.ranks.call(living, on_rank.recovery.heal.release)
    for rank, answer in answers.items():
        first = rank.released
        if not rank.fresh and (first is None or (first.done() and first.exception())):
            rank.released = rank.calls.outlast(answer)
    await stopping.see_through(head, operation, answers)
    return {rank.number: answer.result() for rank, answer in answers.items() if rank.alive}


def _had_at_first(head: Head) -> dict[int, ReleasedGroups]:
    """Later, ranks hold only what an attempt has left."""
    first = {rank: rank.released for rank in head.ranks.all if rank.released and rank.alive}
    return {rank.number: each for rank, each in outcomes_of(first).items()}


async def _replace_store(head: Head, operation: Operation) -> None:
    if head.needs_new_store:
        await wait_for_agents(addresses.open_store(head), operation, "Starting the store")
        await start.number_ranks(head, operation, [rank for rank in head.ranks.all if rank.alive])
        head.needs_new_store = False


async def _replace_dead(head: Head, operation: Operation) -> None:
    places = [(rank.number, rank.node, rank.placement) for rank in head.ranks.all if not rank.alive]
    if not places:
        return
    new = await start.fork_replacements(head, operation, places)
    try:
        await start.place_ranks(head, operation, new)
        await start.number_ranks(head, operation, new)
        await start.observe(head, operation, new)
    except ClusterError:
        head.require_healthy()
        # They are half set up and still empty, so the next attempt forks anew.
        await stopping.kill(head, operation, new)
        raise


async def _rebuild(
    head: Head, operation: Operation, released: Mapping[int, ReleasedGroups], in_place: bool = True
) -> str:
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
        in_place=in_place,
    )
    status = "Rebuilding the process groups. Interrupt to give that up"
    try:
        reasons = await gather_ranks(answers, _REBUILD_S, operation, status, stopping.PATIENCE_S)
    except ClusterError as error:
        free, may_replace = stopping.FREE_REGARDLESS, not isinstance(error, GivenUp)
        await stopping.see_through(head, operation, answers, "", free, may_replace)
        raise
    return next(filter(None, [foreign, *reasons]), "")
