"""Placements for the ranks of every node, and the order in which they are numbered."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from nbdist.errors import OptionError
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.operation import Operation
from nbdist.options.cluster import ClusterOptions
from nbdist.options.placement import request_of
from nbdist.placement.plan import PlacementRequest, Plan, RankPlacement, plan
from nbdist.text.units import count


def plan_machine(agents: Sequence[AgentHandle], options: ClusterOptions) -> dict[AgentHandle, Plan]:
    """A plan for each agent of one machine. Raises OptionError."""
    first = agents[0]
    assert first.machine
    request, task = _request(first, options), first.handshake.task
    if task is None or (len(agents) == 1 and options.nproc):
        return {first: plan(first.machine, request)}

    _check_tasks(agents, options, request)
    request = dataclasses.replace(request, nproc=len(agents))
    machines = [node.machine for node in agents if node.machine]
    same_gpus = all(each.visible_gpus == first.machine.visible_gpus for each in machines)
    same_cpus = all(each.allowed_cpus == first.machine.allowed_cpus for each in machines)
    plans = {}
    for index, (node, machine) in enumerate(zip(agents, machines, strict=True)):
        own = request
        if not (same_gpus and same_cpus):  # the launcher has dealt them out, and that stands
            own = _own_share(request, index, len(machine.visible_gpus) if same_gpus else 0)
        whole = plan(machine, own)
        placement = dataclasses.replace(
            whole.placements[index % len(whole.placements)], local_rank=index
        )
        plans[node] = dataclasses.replace(whole, placements=(placement,))
    return _with_sharers_counted(plans) if options.share_gpus else plans


def _with_sharers_counted(plans: dict[AgentHandle, Plan]) -> dict[AgentHandle, Plan]:
    """Each task may see only its own GPU, and under another number than its neighbours do."""
    cards = {
        node: (gpu.uuid, gpu.pci)
        for node, planned in plans.items()
        if node.machine and planned.placements[0].gpu is not None
        for gpu in [node.machine.visible_gpus[planned.placements[0].gpu]]
    }
    ranks_on = Counter(cards.values())
    for node, card in cards.items():
        placement = dataclasses.replace(plans[node].placements[0], gpu_ranks=ranks_on[card])
        plans[node] = dataclasses.replace(plans[node], placements=(placement,))
    return plans


def in_rank_order(plans: dict[AgentHandle, Plan]) -> list[tuple[AgentHandle, RankPlacement]]:
    """Node by node, except that the processes of one launch keep the ranks that it gave them."""
    places = [
        (node, placement) for node, planned in plans.items() for placement in planned.placements
    ]
    launches = {node.handshake.task and node.handshake.task.launch for node in plans}
    if len(launches) == 1:
        places.sort(key=lambda place: place[0].task_rank)
    return places


def explain(node: AgentHandle, options: ClusterOptions, operation: Operation) -> None:
    assert node.machine and node.runtime and node.plan
    for warning in node.plan.warnings:
        operation.note(warning, warning=True)
    for note in node.plan.notes:
        operation.note(note)
    if node.plan.shares_gpus:
        operation.note(
            "Ranks share GPUs, so NCCL goes through sockets, which is slow. A rank's GPU is "
            "`device`, not cuda:{local_rank}."
        )
    if node.machine.visible_gpus and not node.runtime.gpu_build and options.device == "auto":
        fact = f"The GPUs of {node.host} are unused: torch {node.runtime.torch} is a CPU build."
        operation.note(fact, warning=True)
    if node.runtime.unsafe_to_fork:
        cause = node.runtime.unsafe_to_fork
        operation.note(f"Ranks are spawned, which is slower than forking them: {cause}.")
    if not node.handshake.has_folder:
        operation.note(f"{node.host} lacks the notebook's folder, so its ranks start in another.")


def _request(node: AgentHandle, options: ClusterOptions) -> PlacementRequest:
    assert node.machine and node.runtime
    device = options.device
    if not node.runtime.gpu_build and node.machine.visible_gpus:
        if device == "cuda" or options.gpus:
            raise OptionError(
                f"Cannot use the GPUs of {node.host}: its torch {node.runtime.torch} is a CPU "
                "build.\nInstall a CUDA or ROCm build, or name a Python with one in --python."
            )
        device = "cpu"
    return dataclasses.replace(request_of(options), device=device, host=node.host)


def _own_share(request: PlacementRequest, index: int, common_gpus: int) -> PlacementRequest:
    gpus = request.gpus
    if common_gpus and request.device != "cpu":
        choice = request.gpus or range(common_gpus)
        gpus = (choice[index % len(choice)],)
    maps = request.bind.split(":")
    return dataclasses.replace(request, nproc=1, gpus=gpus, bind=maps[index % len(maps)])


def _check_tasks(
    agents: Sequence[AgentHandle], options: ClusterOptions, request: PlacementRequest
) -> None:
    host, task, tasks = agents[0].host, agents[0].handshake.task, len(agents)
    assert task

    def fix(number: int) -> str:
        return f"{task.launcher} {task.per_node}".replace("{n}", str(number))

    fact = f"{task.launcher} started {tasks} tasks on {host}"
    if options.nproc and options.nproc != tasks:
        raise OptionError(
            f"{fact}, but --nproc is {options.nproc}.\n"
            f"Leave --nproc out, or use {fix(options.nproc)}."
        )
    seen = {(g.uuid, g.pci) for node in agents if node.machine for g in node.machine.visible_gpus}
    gpus = len(options.gpus or seen) or task.gpus or 0
    all_see_one = all(node.machine and node.machine.visible_gpus for node in agents)
    if request.device != "cpu" and 0 < gpus < tasks and not (options.share_gpus and all_see_one):
        share = ", --share-gpus" if all_see_one else ""
        raise OptionError(
            f"{fact}, where they have {count(gpus, 'GPU')}. Each rank needs its own, and a count "
            f"of tasks is not spread evenly over nodes.\nUse {fix(gpus)}{share}, or --device cpu."
        )
