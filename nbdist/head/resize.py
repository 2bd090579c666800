"""Changes the size of the world, between cells, keeping the ranks' variables."""

import asyncio

from nbdist.errors import ClusterError, Error, Interrupted
from nbdist.head.head import Head
from nbdist.head.nodes.membership import Stage
from nbdist.head.operation import Operation
from nbdist.head.outage import REBUILD, Outage
from nbdist.head.ranks import Rank
from nbdist.head.recovery import advice, groups, settling
from nbdist.head.startup import addresses, layout, start
from nbdist.head.state import HeadState
from nbdist.head.waiting import GivenUp, wait_for_agents
from nbdist.options.cell import CellOptions
from nbdist.system import processes
from nbdist.text.ranges import name_ranks
from nbdist.text.units import count

UNFINISHED = "The resize did not finish, so the ranks have no process group.\nRun %nbdist resize."
_ATTEMPTS = 3


async def resize(head: Head, operation: Operation) -> str:
    """Take the waiting nodes in, and leave out those that are silent or lost. Below an elastic
    cluster's minimum, wait for nodes. Says what has changed."""
    head.require_no_fault()
    nodes = head.nodes
    if nodes.elastic:
        await operation.unless_interrupted(_enough_nodes(head, operation), "Interrupted.")
    if nodes.silent and not nodes.can_spare_the_silent:
        raise ClusterError(f"No node with ranks would be left.\n{head.describe_outage()}")
    await nodes.silences.give_up(nodes.silent, "it was silent, and the resize has left it out.")
    head.require_no_fault()
    outage = head.outage
    if not (nodes.membership.waiting or (outage and outage.needs_resize(nodes))):
        if nodes.elastic or outage:
            return f"No node is waiting. {_size(head)}\n{head.describe_outage()}".strip()
        raise ClusterError(
            "This cluster has a fixed number of nodes, so none can be waiting.\n"
            "Start one that can grow with --nnodes MIN:MAX."
        )
    if not nodes.elastic:
        nodes.membership = nodes.membership.make_do()
    if outage:
        outage.obstacle = ""
    try:
        report = await reshape(head, operation, grow=True)
    except GivenUp:
        report = ""
    head.require_healthy()
    return "\n".join([*(outage.history() if outage else ()), report])


async def _enough_nodes(head: Head, operation: Operation) -> None:
    nodes = head.nodes
    if nodes.launcher and not nodes.membership.waiting and not nodes.membership.full:
        await nodes.launcher.replenish()
    # A silent node is held for as long as the others could not go on without it anyway.
    while not head.has_failed and nodes.membership.would_be_short(n.member for n in nodes.silent):
        queued = nodes.launcher.queued if nodes.launcher else ""
        waiting = queued or f"Waiting for nodes. {nodes.describe_arrivals()}"
        operation.say(f"{waiting}\n{head.describe_outage()}" if nodes.silent else waiting)
        await nodes.changed(0.2)
    head.require_no_fault()


async def reshape(head: Head, operation: Operation, grow: bool) -> str:
    """Gives its report, or nothing if the head's state says why the world cannot run."""
    try:
        return await _attempt_reshape(head, operation, grow)
    except (GivenUp, Interrupted):
        if head.outage:
            head.degrade(obstacle=UNFINISHED)
        raise
    finally:
        if head.state is HeadState.RESIZING:
            head.degrade(obstacle=UNFINISHED)


async def _attempt_reshape(head: Head, operation: Operation, grow: bool) -> str:
    nodes = head.nodes
    before = {rank: rank.number for rank in head.ranks.all if not rank.fresh}
    holders: set[str] = set()
    failures, cause = 0, ""
    while failures < _ATTEMPTS:
        if grow and nodes.membership.can_run:
            await _ready_newcomers(head, operation)
        if nodes.silent:
            return ""
        outage = head.outage = head.outage or Outage()
        outage.resizing = True
        head.enter(HeadState.RESIZING, "The world is getting its new size.")
        try:
            holders |= await _disband(head, operation)
            if not nodes.membership.can_run or (not grow and nodes.membership.phase is Stage.SHORT):
                head.enter(HeadState.DEGRADED, head.describe_outage())
                return ""
            outage.stopped.clear()  # they get new connections
            await _regroup(head, operation, grow)
            lines = [_report(head, before, holders), await _settle(head, operation, outage)]
            head.enter(HeadState.READY, _size(head))
            return "\n".join(filter(None, lines))
        except GivenUp:
            raise
        except Error as error:
            if head.has_failed:
                return ""
            if not head.is_degraded:  # perhaps a node has just died, which is soon known
                failures, cause = failures + 1, str(error)
                head.ranks.fail_calls(ClusterError(cause))
                await nodes.changed(4.0)
    failure = processes.with_log("The world could not be given its new size.", cause)
    head.degrade(obstacle=f"{failure}\nOnce the cause is gone, run %nbdist resize.")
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
            choosing = addresses.choose_addresses(nodes, head.options, list(plans))
            await operation.unless_interrupted(choosing, "The resize was interrupted.")
        except (Error, asyncio.TimeoutError) as error:
            if nodes.silent:  # it is not the newcomer's fault
                raise ClusterError(head.describe_outage()) from None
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
    head.ranks.renumber([rank for rank in head.ranks.all if not rank.node.gone])
    living = [rank for rank in head.ranks.all if rank.alive and rank.observed]
    return set(await groups.disband(head, operation, living)) if living else set()


async def _regroup(head: Head, operation: Operation, grow: bool) -> None:
    nodes = head.nodes
    await groups.restore_nodes(head, operation)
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
    await wait_for_agents(addresses.open_store(head), operation, "Starting the store")
    head.needs_new_store = False
    new = await start.fork_replacements(head, operation, places)
    await start.place_ranks(head, operation, new)
    await start.number_ranks(head, operation, head.ranks.all)
    head.require_healthy()
    await start.create_group(head, operation)
    await start.observe(head, operation, new)
    head.require_healthy()


async def _settle(head: Head, operation: Operation, outage: Outage) -> str:
    """The cell that was cut short may have left gradients, or the ranks on different steps."""
    if not outage.cut_short:
        return ""
    with operation.seeing_to(outage.cell):
        settled = await settling.after_failure(head, operation, healed=True)
    drift = await advice.on_drift(head, operation, settled.cut)
    return "\n".join(filter(None, [settled.text, drift]))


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
        numbers = [rank.number for rank in new]
        lines.append(f"New and empty: {name_ranks(numbers)} on {hosts}.")
        lines += [advice.describe_refill(numbers)] * bool(kept)
        lines.append(head.way_back())
    lines.append(f"{REBUILD}{' (here: ' + ', '.join(sorted(holders)) + ')' if holders else ''}.")
    if head.backend == "none":
        lines.append("Call init_process_group again.")
    return "\n".join(lines)


def _size(head: Head) -> str:
    ranks, machines = len(head.ranks.all), len(head.nodes.machines)
    return f"The world has {count(ranks, 'rank')} on {count(machines, 'node')}."
