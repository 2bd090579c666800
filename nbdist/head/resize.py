"""Changes the size of an elastic cluster's world, between cells, keeping the ranks' variables."""

import asyncio
from collections.abc import Sequence

from nbdist.errors import ClusterError, Error, Interrupted
from nbdist.head.head import Head
from nbdist.head.nodes.membership import Stage
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.recovery import heal
from nbdist.head.startup import addresses, layout, start
from nbdist.head.state import HeadState
from nbdist.head.waiting import GivenUp
from nbdist.options.cell import CellOptions
from nbdist.protocol.status import Note
from nbdist.system import processes
from nbdist.text.ranges import name_ranks
from nbdist.text.units import count

_REBUILD = (
    "Build again whatever depends on the world's size: DDP and FSDP wrappers, subgroups, device "
    "meshes and samplers"
)
_UNFINISHED = "The resize did not finish, so the ranks have no process group.\nRun %nbdist resize."
_ATTEMPTS = 3


async def resize(head: Head, operation: Operation) -> str:
    """Take the waiting nodes in. Below the minimum, wait for them. Says what has changed."""
    head.require_no_fault()
    nodes = head.nodes
    if not (head.options.elastic and nodes.launcher):
        raise ClusterError(
            "This cluster has a fixed number of nodes, so none can be waiting.\n"
            "Start one that can grow with --nnodes MIN:MAX."
        )
    if not nodes.membership.waiting and not nodes.membership.full:
        await nodes.launcher.replenish()
    await operation.unless_interrupted(_enough_nodes(head, operation), "Interrupted.")
    if not nodes.membership.waiting and not head.is_degraded:
        return f"No node is waiting. {_size(head)}"
    report = await _reshape(head, operation, grow=True)
    head.require_healthy()
    return report


def on_nodes_changed(head: Head, loss: str) -> None:
    """A member is lost, for this reason, or a node has come."""
    membership = head.nodes.membership
    if head.has_failed:
        return
    if loss and not membership.members:
        head.report_fault(f"{loss}\nNo node with ranks is left.")
        return
    if loss:
        earlier = head.reason.partition("\n")[0] + "\n" if head.is_degraded else ""
        head.enter(HeadState.DEGRADED, f"{earlier}{loss}\n{_prospect(head)}")
        head.end_calls(ClusterError(head.reason))
    elif membership.phase is not Stage.SHORT:
        head.announce(head.nodes.who_waits(), now_or_never=True)
        return
    head.tasks.start(_reshape_unasked(head, loss))


def _prospect(head: Head) -> str:
    state = head.nodes.membership
    rest = _hosts(head, state.members)
    if state.can_run:
        return f"The ranks on {rest} are renumbered and go on with their variables. {_REBUILD}."
    return (
        f"That leaves {count(len(state.present), 'node')}, below the minimum of {state.least}. The "
        f"ranks on {rest} and their variables are kept until a node comes.\n"
        "%nbdist resize asks for one and waits for it."
    )


async def _enough_nodes(head: Head, operation: Operation) -> None:
    nodes = head.nodes
    while not nodes.membership.can_run and not head.has_failed:
        queued = nodes.launcher.queued if nodes.launcher else ""
        operation.say(queued or f"Waiting for nodes. {nodes.describe_arrivals()}")
        await nodes.changed(0.2)
    head.require_no_fault()


async def _reshape_unasked(head: Head, loss: str) -> None:
    async with head.turn_of(operation := Operation(0, unattended=True)):
        if not head.is_degraded:
            return  # a restart or an earlier turn has seen to it
        try:
            report = await _reshape(head, operation, head.nodes.membership.phase is Stage.SHORT)
        except (Error, Interrupted) as error:
            if not head.has_failed:
                head.keep_for_next_cell(Note(str(error), warning=True))
            return
        if report or operation.interrupts:
            headline = loss.partition("\n")[0]
            head.keep_for_next_cell(Note(f"{headline}\n{report}".strip(), warning=True))


async def _reshape(head: Head, operation: Operation, grow: bool) -> str:
    """Gives its report, or nothing if the head's state says why the world cannot run."""
    try:
        return await _attempt_reshape(head, operation, grow)
    except GivenUp:
        return ""
    finally:
        if head.state is HeadState.RESIZING:
            head.enter(HeadState.DEGRADED, _UNFINISHED)


async def _attempt_reshape(head: Head, operation: Operation, grow: bool) -> str:
    nodes = head.nodes
    before = {rank: rank.number for rank in head.ranks.all if rank.observed}
    holders: set[str] = set()
    failures, cause = 0, ""
    while failures < _ATTEMPTS:
        if grow and nodes.membership.can_run:
            await _ready_newcomers(head, operation)
        shortage = head.reason if head.is_degraded else ""
        head.enter(HeadState.RESIZING, "The world is getting its new size.")
        try:
            holders |= await _disband(head, operation)
            if not nodes.membership.can_run or (not grow and nodes.membership.phase is Stage.SHORT):
                head.enter(HeadState.DEGRADED, shortage or _prospect(head))
                return ""
            await _regroup(head, operation, grow)
            head.enter(HeadState.READY, _size(head))
            return _report(head, before, holders)
        except GivenUp:
            raise
        except Error as error:
            if head.has_failed:
                return ""
            if not head.is_degraded:  # perhaps a node has just died, which is soon known
                failures, cause = failures + 1, str(error)
                head.ranks.fail_calls(ClusterError(cause))
                await nodes.changed(2.0)
    head.report_fault(processes.with_log("The world could not be given its new size.", cause))
    return ""


async def _ready_newcomers(head: Head, operation: Operation) -> None:
    """All that may fail because of a new node, while the others' groups are still whole."""
    nodes = head.nodes
    for agents in nodes.group(nodes.membership.waiting):
        operation.say(f"Preparing {agents[0].host}")
        try:
            preparing = asyncio.wait_for(start.prepare(head, agents), head.options.start_timeout)
            await operation.unless_interrupted(preparing, "The resize was interrupted.")
            staying = [machine for machine in nodes.machines if not machine[0].gone]
            plans, backend = start.lay_out([*staying, agents], head.options, CellOptions())
            if backend != head.backend:
                raise ClusterError(f"It cannot use the backend {head.backend}.")
            await addresses.choose_addresses(nodes, head.options, list(plans))
        except (Error, asyncio.TimeoutError) as error:
            cause = str(error) or "It did not import torch within --start-timeout."
            reason = f"{agents[0].host} could not be taken in, and was sent away. {cause}"
            nodes.drop(agents[0].member, reason)
            raise ClusterError(reason) from None
        for node in agents:
            start.adopt_plan(head, operation, node, plans[node])


async def _disband(head: Head, operation: Operation) -> set[str]:
    """Bring the ranks that remain back to the prompt, without groups. Names what used those."""
    nodes = head.nodes
    nodes.arrange([machine for machine in nodes.machines if not machine[0].gone])
    head.ranks.all = [rank for rank in head.ranks.all if not rank.node.gone]
    for number, rank in enumerate(head.ranks.all):
        rank.number = number
    living = [rank for rank in head.ranks.all if rank.alive]
    return set(await heal.disband(head, operation, living)) if living else set()


async def _regroup(head: Head, operation: Operation, grow: bool) -> None:
    nodes = head.nodes
    if grow:
        while any(agents[0].plan is None for agents in nodes.group(nodes.membership.waiting)):
            await _ready_newcomers(head, operation)
        nodes.take_members()
    placed = {rank.node for rank in head.ranks.all}
    placements = layout.in_rank_order({n: n.plan for n in nodes.all if n not in placed and n.plan})
    places = [(rank.number, rank.node, rank.placement) for rank in head.ranks.all if not rank.alive]
    places += [
        (number, *placement) for number, placement in enumerate(placements, len(head.ranks.all))
    ]
    operation.say("Joining the ranks in a new process group")
    await addresses.open_store(head)
    await head.ranks.fork(places, replacing=True)
    new = [rank for rank in head.ranks.all if not rank.observed]  # an unfinished attempt's too
    await start.place_ranks(head, operation, [rank for rank in new if not rank.device])
    await start.number_ranks(head, operation, head.ranks.all)
    head.require_healthy()
    await start.create_group(head, operation)
    await start.observe(head, operation, new)
    head.require_healthy()


def _report(head: Head, before: dict[Rank, int], holders: set[str]) -> str:
    kept = [rank for rank in head.ranks.all if rank in before]
    new = [rank for rank in head.ranks.all if rank not in before]
    lines = [_size(head)]
    if kept:
        was = name_ranks(before[rank] for rank in kept)
        now = name_ranks(rank.number for rank in kept)
        lines.append(
            f"Variables were kept on {now}" + ("." if was == now else f" (before: {was}).")
        )
    if new:
        hosts = ", ".join(dict.fromkeys(rank.node.host for rank in new))
        fill = f" To copy variables there: %nbdist refill --rank {kept[0].number}" if kept else ""
        lines.append(f"New and empty: {name_ranks(rank.number for rank in new)} on {hosts}.{fill}")
    lines.append(f"{_REBUILD}{' (here: ' + ', '.join(sorted(holders)) + ')' if holders else ''}.")
    if head.backend == "none":
        lines.append("Call init_process_group again.")
    return "\n".join(lines)


def _size(head: Head) -> str:
    ranks, machines = len(head.ranks.all), len(head.nodes.machines)
    return f"The world has {count(ranks, 'rank')} on {count(machines, 'node')}."


def _hosts(head: Head, members: Sequence[str]) -> str:
    return ", ".join(agents[0].host for agents in head.nodes.group(members))
