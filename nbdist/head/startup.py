"""Starting and restarting the ranks."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Sequence

from nbdist import processes
from nbdist.environment import torchrun_environment
from nbdist.errors import ClusterError, OptionError, StartError
from nbdist.head import backends
from nbdist.head.nodes import Node
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank, RankDied
from nbdist.head.state import Head
from nbdist.options.cell import CellOptions
from nbdist.options.cluster import ClusterOptions
from nbdist.placement.plan import Plan, Request, plan
from nbdist.reports import Origin
from nbdist.ticket import Recipe


async def start(
    head: Head,
    operation: Operation,
    options: ClusterOptions,
    origin: Origin,
    import_path: list[str],
    first_cell: CellOptions,
) -> None:
    """Start the ranks, in place of any that run."""
    recipe = Recipe(origin.folder, dict(options.env), list(options.preload), import_path)
    software = [
        (each.python, each.setup, each.env, each.preload) for each in (options, head.options)
    ]
    if head.ranks.all and head.nodes.all and software[0] == software[1]:
        _lay_out(head.nodes.all, options, first_cell)  # a refusal here keeps the variables
    head.drop_ranks()
    head.fault = ""
    head.faulted.clear()
    try:
        job = _start_unless_fault(head, operation, options, origin, recipe, first_cell)
        await operation.unless_interrupted(job, "The start was interrupted.")
    except BaseException:
        head.drop_ranks()
        head.fault = "The last restart did not finish."
        raise


async def _start_unless_fault(
    head: Head,
    operation: Operation,
    options: ClusterOptions,
    origin: Origin,
    recipe: Recipe,
    first_cell: CellOptions,
) -> None:
    starting = asyncio.create_task(_start(head, operation, options, origin, recipe, first_cell))
    faulted = asyncio.create_task(head.faulted.wait())
    try:
        await asyncio.wait(
            [starting, faulted], timeout=options.start_timeout, return_when=asyncio.FIRST_COMPLETED
        )
        if head.fault:
            raise StartError(head.fault)
        if not starting.done():
            raise StartError(
                f"The start was given up after {options.start_timeout:g} s, at this step: "
                f"{operation.status}.\nIf that step is just slow here, raise --start-timeout."
            )
        starting.result()
    finally:
        starting.cancel()
        faulted.cancel()


async def _start(
    head: Head,
    operation: Operation,
    options: ClusterOptions,
    origin: Origin,
    recipe: Recipe,
    first_cell: CellOptions,
) -> None:
    nodes = head.nodes
    await asyncio.gather(*(nodes.call(node, "clear") for node in nodes.all))
    await nodes.provide(options, origin, recipe, operation.say)
    operation.say(f"Importing {', '.join(['torch', *options.preload])}")
    described = await asyncio.gather(*(nodes.call(n, "prepare", recipe=recipe) for n in nodes.all))
    for node, (machine, runtime) in zip(nodes.all, described, strict=True):
        node.machine, node.runtime = machine, runtime

    plans, head.backend = _lay_out(nodes.all, options, first_cell)
    head.options = options
    head.cells = 0
    for node, planned in zip(nodes.all, plans, strict=True):
        node.plan = planned
        _explain(node, options, operation)

    seats = [(node, seat) for node, p in zip(nodes.all, plans, strict=True) for seat in p.seats]
    operation.say(f"Starting {len(seats)} ranks")
    await open_store(head)
    ranks = await head.ranks.fork([(number, *seat) for number, seat in enumerate(seats)])
    try:
        await seat_ranks(head, ranks)
        await number_ranks(head, ranks)
        operation.say(f"Joining {len(seats)} ranks in a process group")
        await create_group(head)
        await observe(head, ranks)
    except RankDied as error:
        log = next(rank.last_output for rank in ranks if not rank.alive)
        raise StartError(processes.with_log(f"The start failed. {error}", log)) from None
    except ClusterError as error:
        fact = f"The ranks could not be set up with the backend {head.backend}."
        raise StartError(processes.with_log(fact, str(error))) from None


def _lay_out(
    nodes: Sequence[Node],
    options: ClusterOptions,
    first_cell: CellOptions,
) -> tuple[list[Plan], str]:
    """Each node's plan and the backend. Raises OptionError if the nodes cannot give them."""
    plans = [_plan(node, options) for node in nodes]
    first_cell.check_against(sum(len(each.seats) for each in plans))
    on_gpus = all(seat.gpu is not None for each in plans for seat in each.seats)
    return plans, backends.choose(options.backend, on_gpus, nodes)


def _plan(node: Node, options: ClusterOptions) -> Plan:
    assert node.machine and node.runtime
    device = options.device
    if not node.runtime.gpu_build and node.machine.visible_gpus:
        if device == "cuda" or options.gpus:
            raise OptionError(
                f"Cannot use the GPUs of {node.host}: its torch {node.runtime.torch} is a CPU "
                "build.\nInstall a CUDA or ROCm build, or name a Python with one in --python."
            )
        device = "cpu"
    request = Request(options.nproc, device, options.gpus, options.bind, options.threads, node.host)
    return plan(node.machine, request)


def _explain(node: Node, options: ClusterOptions, operation: Operation) -> None:
    assert node.machine and node.runtime and node.plan
    for warning in node.plan.warnings:
        operation.note(warning, warning=True)
    for note in node.plan.notes:
        operation.note(note)
    if node.machine.visible_gpus and not node.runtime.gpu_build and options.device == "auto":
        fact = f"The GPUs of {node.host} are unused: torch {node.runtime.torch} is a CPU build."
        operation.note(fact, warning=True)
    if node.runtime.unsafe_to_fork:
        cause = node.runtime.unsafe_to_fork
        operation.note(f"Ranks are spawned, which is slower than forking them: {cause}.")


async def open_store(head: Head) -> None:
    first = head.nodes.all[0]
    port = await head.nodes.call(first, "open_store", address=first.address, port=0)
    head.store = (first.address, port)


async def seat_ranks(head: Head, ranks: Sequence[Rank]) -> None:
    """Give newly forked ranks their cores and devices."""

    async def seat(rank: Rank) -> None:
        kwargs = {"seat": rank.seat, "threads": head.options.threads}
        [rank.device] = await head.ranks.gather([rank], "nbdist.rank.setup:take_seat", kwargs)

    await asyncio.gather(*map(seat, ranks))


async def number_ranks(head: Head, ranks: Sequence[Rank]) -> None:
    """Tell ranks their numbers, the size of the world and where the store is."""

    async def number(rank: Rank) -> None:
        environ = _environment(head, rank)
        kwargs = {"environ": environ, "device": rank.device, "backend": head.backend}
        await head.ranks.gather([rank], "nbdist.rank.setup:take_number", kwargs)

    await asyncio.gather(*map(number, ranks))


def _environment(head: Head, rank: Rank) -> dict[str, str]:
    assert rank.node.plan
    environ = torchrun_environment(
        rank=rank.number,
        world_size=len(head.ranks.all),
        local_rank=rank.seat.local_rank,
        local_world_size=len(rank.node.plan.seats),
        node_rank=head.nodes.all.index(rank.node),
        nodes=len(head.nodes.all),
        store=head.store,
        run_id=head.id,
    )
    # Left to themselves, gloo and NCCL listen wherever the host's name points.
    interface = rank.node.interface or ("lo0" if sys.platform == "darwin" else "lo")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        environ[name] = head.options.env.get(name, interface)
    return environ


async def create_group(head: Head) -> None:
    head.generation += 1
    if head.backend != "none":
        kwargs = {"backend": head.backend, "generation": head.generation}
        await head.ranks.gather(head.ranks.all, "nbdist.rank.groups:create", kwargs)


async def observe(head: Head, ranks: Sequence[Rank]) -> None:
    """Learn where the ranks really sit."""
    seen = await head.ranks.gather(ranks, "nbdist.rank.pinning:observe")
    for rank, observed in zip(ranks, seen, strict=True):
        rank.observed = observed
