"""Starting and restarting the ranks."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Sequence

from nbdist.errors import ClusterError, Error, OptionError, StartError
from nbdist.head.head import Head
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.nodes.membership import Stage
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank, RankDied
from nbdist.head.startup import addresses, backends, layout
from nbdist.head.state import HeadState, log
from nbdist.head.waiting import Answers, T, gather_ranks, wait_for_agents
from nbdist.node.api import on_agent
from nbdist.options.cell import CellOptions
from nbdist.options.cluster import ClusterOptions
from nbdist.options.launching import SLURM_OPTIONS
from nbdist.placement.layout import differences
from nbdist.placement.plan import Plan, RankPlacement
from nbdist.protocol.agent_config import ForkserverConfig
from nbdist.protocol.status import KernelOrigin
from nbdist.rank.api import on_rank
from nbdist.system import processes
from nbdist.system.environment import torchrun_environment
from nbdist.system.nccl_settings import check_for_sharing, only_interface
from nbdist.text.ranges import name_ranks
from nbdist.text.units import count

# A change in one of these may bring other nodes or another torch.
_GROUNDS = ("python", "setup", "env", "preload", "launcher", "nnodes", "hosts", *SLURM_OPTIONS)
_TICK_SECONDS = 0.1
_PATIENCE_SECONDS = 10.0  # a rank takes seconds to get its GPU


async def start(
    head: Head,
    operation: Operation,
    options: ClusterOptions,
    origin: KernelOrigin,
    import_path: list[str],
    first_cell: CellOptions,
) -> None:
    """Start the ranks, in place of any that run."""
    if options.dry_run:
        raise OptionError("--dry-run cannot apply here, where ranks are needed.\nLeave it out.")
    same = all(getattr(options, name) == getattr(head.options, name) for name in _GROUNDS)
    if head.ranks.all and head.nodes.all and same:
        lay_out(head.nodes.machines, options, first_cell)  # a refusal here keeps the variables
    head.drop_ranks()
    head.nodes.are_chosen = False
    head.enter(HeadState.STARTING, "The ranks are starting.")
    head.forkserver_config = ForkserverConfig(
        origin.folder, dict(options.env), list(options.preload), import_path
    )
    try:
        steps = _start(head, operation, options, origin, first_cell)
        job = _in_time(head, operation, options, steps)
        await operation.unless_interrupted(job, "The start was interrupted.")
    except BaseException as error:
        head.drop_ranks()
        log.warning("The start has failed: %s", error)
        head.enter(HeadState.FAILED, "The last restart did not finish.")
        head.nodes.failure = str(error) if isinstance(error, Error) else "The start was given up."
        raise
    head.enter(HeadState.READY, f"{count(len(head.ranks.all), 'rank')} with {head.backend}.")


async def _in_time(
    head: Head, operation: Operation, options: ClusterOptions, steps: Awaitable[None]
) -> None:
    starting = asyncio.ensure_future(steps)
    spent = 0.0
    try:
        while not (starting.done() or head.has_failed):
            if spent >= options.start_timeout:
                raise StartError(
                    f"The start was given up after {options.start_timeout:g} s, at this step: "
                    f"{operation.status}.\nIf that step is just slow here, raise --start-timeout."
                )
            tick = min(_TICK_SECONDS, options.start_timeout - spent)
            await asyncio.wait([starting], timeout=tick)
            spent += tick if _clock_runs(head, options) else 0
        if head.has_failed:
            raise StartError(head.reason)
        starting.result()
    finally:
        starting.cancel()
        await asyncio.gather(starting, return_exceptions=True)  # it may have a job to cancel


def _clock_runs(head: Head, options: ClusterOptions) -> bool:
    nodes = head.nodes
    queued = nodes.launcher and nodes.launcher.queued and not nodes.launcher.expected()
    if queued and "start_timeout" not in options.sources:
        return False
    return nodes.membership.phase is not Stage.LAST_CALL


async def _start(
    head: Head,
    operation: Operation,
    options: ClusterOptions,
    origin: KernelOrigin,
    first_cell: CellOptions,
) -> None:
    nodes = head.nodes
    with contextlib.suppress(OSError):  # a launcher that needs the folder will say so
        head.ranks.logs.restore()
    await nodes.leave_the_silent()
    if not nodes.needs_relaunch:
        cleared = (nodes.call(node, on_agent.clear) for node in nodes.all)
        await asyncio.gather(*cleared, return_exceptions=True)
    await nodes.provide(options, origin, head.forkserver_config, operation.say)
    operation.say(f"Importing {', '.join(['torch', *options.preload])}")
    await asyncio.gather(
        prepare(head, nodes.all, options), addresses.choose_addresses(nodes, options, nodes.all)
    )
    await addresses.put_store_owner_first(nodes, options)

    plans, head.backend = lay_out(nodes.machines, options, first_cell)
    head.options = options
    head.cells, head.needs_new_store = 0, False
    head.sockets_only = any(planned.shares_gpus for planned in plans.values())
    for node, planned in plans.items():
        adopt_plan(head, operation, node, planned)

    placements = layout.in_rank_order(plans)
    operation.say(f"Starting {len(placements)} ranks")
    await addresses.open_store(head)
    ranks = await head.ranks.fork(
        [(number, *placement) for number, placement in enumerate(placements)]
    )
    try:
        await place_ranks(head, operation, ranks)
        await number_ranks(head, operation, ranks)
        operation.say(f"Joining {len(placements)} ranks in a process group")
        await create_group(head, operation)
        await observe(head, operation, ranks)
        for rank in ranks:
            assert rank.observed
            for warning in differences(rank.number, rank.placement, rank.observed):
                operation.note(warning, warning=True)
        await _pass_on_warnings(head, operation, ranks)
    except RankDied as error:
        dead = next(rank for rank in ranks if not rank.alive)
        log = dead.last_output + dead.crash_dump
        raise StartError(processes.with_log(f"The start failed. {error}", log)) from None
    except ClusterError as error:
        fact = f"The ranks could not be set up with the backend {head.backend}."
        raise StartError(processes.with_log(fact, str(error))) from None


async def prepare(
    head: Head, nodes: Sequence[AgentHandle], options: ClusterOptions | None = None
) -> None:
    """Have these agents import torch, and learn what they have."""
    wanted = head.forkserver_config, bool((options or head.options).autosave)
    asked = (head.nodes.call(node, on_agent.prepare, *wanted) for node in nodes)
    for node, (machine, runtime) in zip(nodes, await asyncio.gather(*asked), strict=True):
        node.machine, node.runtime, node.lacks_forkserver = machine, runtime, False


def lay_out(
    machines: Sequence[Sequence[AgentHandle]], options: ClusterOptions, first_cell: CellOptions
) -> tuple[dict[AgentHandle, Plan], str]:
    """Each agent's plan and the backend. Raises OptionError if the nodes cannot give them."""
    plans: dict[AgentHandle, Plan] = {}
    for agents in machines:
        plans.update(layout.plan_machine(agents, options))
    placements = [placement for each in plans.values() for placement in each.placements]
    first_cell.check_against(len(placements))
    for node, planned in plans.items():
        if planned.shares_gpus:
            check_for_sharing(options.env, node.host)
    on_gpus = all(placement.gpu is not None for placement in placements)
    return plans, backends.choose(options.backend, on_gpus, list(plans))


def adopt_plan(head: Head, operation: Operation, node: AgentHandle, planned: Plan) -> None:
    node.plan = planned
    layout.explain(node, head.options, operation)
    launcher = head.nodes.launcher
    if launcher and not launcher.remote and head.options.grace != ClusterOptions().grace:
        operation.note("--grace has no effect on this machine: a paused rank is held for good.")
    for warning in backends.overruled(node, head.sockets_only):
        operation.note(warning, warning=True)


async def _gather(head: Head, operation: Operation, answers: Answers[T]) -> list[T]:
    if head.state is HeadState.STARTING:  # `start` sees to interrupts, and to the deadline first
        return await gather_ranks(answers, 2 * head.options.start_timeout, None)
    status = "Setting up the ranks. Interrupt to give that up"
    return await gather_ranks(
        answers, head.options.start_timeout, operation, status, _PATIENCE_SECONDS
    )


async def fork_replacements(
    head: Head, operation: Operation, places: Sequence[tuple[int, AgentHandle, RankPlacement]]
) -> list[Rank]:
    return await wait_for_agents(head.ranks.fork(places, True), operation, "Starting new ranks")


async def place_ranks(head: Head, operation: Operation, ranks: Sequence[Rank]) -> None:
    """Give newly forked ranks their cores and devices."""
    answers: dict[Rank, asyncio.Future[str]] = {}
    for rank in ranks:
        answers |= head.ranks.call(
            [rank], on_rank.setup.apply_placement, rank.placement, head.options.threads
        )
    for rank, device in zip(ranks, await _gather(head, operation, answers), strict=True):
        rank.device = device


async def number_ranks(head: Head, operation: Operation, ranks: Sequence[Rank]) -> None:
    """Tell ranks their numbers, the size of the world and where the store is."""
    sizes = [sum(len(n.plan.placements) for n in each if n.plan) for each in head.nodes.machines]
    answers: dict[Rank, asyncio.Future[None]] = {}
    for rank in ranks:
        environ = _environment(head, rank, sizes)
        answers |= head.ranks.call(
            [rank], on_rank.setup.assign_rank, environ, rank.device, head.backend
        )
    await _gather(head, operation, answers)


def _environment(head: Head, rank: Rank, node_sizes: Sequence[int]) -> dict[str, str]:
    node, options = rank.node, head.options
    assert node.plan and node.runtime
    environ = torchrun_environment(
        rank=rank.number,
        world_size=len(head.ranks.all),
        local_rank=rank.placement.local_rank,
        local_world_size=node_sizes[node.rank],
        node_rank=node.rank,
        nodes=len(node_sizes),
        store=head.store,
        run_id=options.rdzv_id or head.id,
    )
    # Left to themselves, gloo and NCCL listen wherever the host's name points. Between nodes, a
    # site's own settings stand.
    interface = node.interface or ("lo0" if sys.platform == "darwin" else "lo")
    site = {**node.handshake.socket_names, **node.runtime.nccl_settings}
    if options.interface or len(node_sizes) == 1:
        site = {}
    ours = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": only_interface(interface)}
    for name, value in ours.items():
        environ[name] = options.env.get(name) or site.get(name) or value
    # A slot is one process's for good, while its number may pass to another rank.
    return environ | backends.sharing_settings(
        node.plan, head.sockets_only, f"nbdist-{head.id}-{rank.slot}"
    )


async def create_group(head: Head, operation: Operation) -> None:
    head.generation += 1
    if head.backend != "none":
        answers = head.ranks.call(
            head.ranks.all, on_rank.c10d.groups.create, head.backend, head.generation
        )
        await _gather(head, operation, answers)


async def _pass_on_warnings(head: Head, operation: Operation, ranks: Sequence[Rank]) -> None:
    """Show each once, and name the ranks if it does not hold for all."""
    answers = await _gather(
        head, operation, head.ranks.call(ranks, on_rank.c10d.groups.start_warnings)
    )
    for text in dict.fromkeys(text for answer in answers for text in answer):
        some = [rank.number for rank, answer in zip(ranks, answers, strict=True) if text in answer]
        where = f"On {name_ranks(some)}: " if len(some) < len(ranks) else ""
        operation.note(where + text, warning=True)


async def observe(head: Head, operation: Operation, ranks: Sequence[Rank]) -> None:
    """Learn where the ranks really sit."""
    seen = await _gather(head, operation, head.ranks.call(ranks, on_rank.pinning.observe))
    for rank, observed in zip(ranks, seen, strict=True):
        rank.observed = observed
