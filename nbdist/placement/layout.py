"""Where ranks run on their machines, as planned or as they themselves report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbdist.placement.machine import NO_NODE, Cpus, Machine
from nbdist.placement.plan import Plan, RankPlacement
from nbdist.text.ranges import format_ranges

FORMAT = 1


@dataclass(frozen=True)
class Observed:
    """What a live rank really has, as opposed to what the plan gave it."""

    cpus: Cpus  # the union over the rank's threads; empty where the system has no masks
    threads: int  # torch's intra-op threads
    gpu: int | None = None  # the current CUDA device
    pci: str | None = None
    memory_node: int | None = None  # the NUMA node that its memory prefers


@dataclass(frozen=True)
class NodeLayout:
    host: str
    machine: Machine
    ranks: tuple[int, ...]  # by local rank
    placements: tuple[RankPlacement, ...]
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def idle_cores(self) -> tuple[Cpus, ...]:
        """The allowed cores that no rank has."""
        used = {cpu for placement in self.placements for cpu in placement.cpus}
        allowed = self.machine.cores_of(self.machine.allowed_cpus)
        return tuple(core for core in allowed if used.isdisjoint(core))


def planned_layout(machine: Machine, plan: Plan, first_rank: int = 0) -> NodeLayout:
    ranks = tuple(first_rank + placement.local_rank for placement in plan.placements)
    return NodeLayout(machine.name, machine, ranks, plan.placements, plan.warnings, plan.notes)


def observed_layout(
    host: str, machine: Machine, plan: Plan, ranks: Sequence[tuple[int, RankPlacement, Observed]]
) -> NodeLayout:
    """From each rank's number, planned placement and own report. The report is what counts."""
    placements = tuple(_as_observed(machine, placement, seen) for _, placement, seen in ranks)
    strays = [warning for rank in ranks for warning in differences(*rank)]
    numbers = tuple(rank for rank, _, _ in ranks)
    return NodeLayout(host, machine, numbers, placements, (*plan.warnings, *strays), plan.notes)


def _as_observed(machine: Machine, placement: RankPlacement, seen: Observed) -> RankPlacement:
    cpus = seen.cpus or machine.allowed_cpus
    gpu = next((g for g in machine.gpus if seen.pci and _slot(g.pci) == _slot(seen.pci)), None)
    nodes = machine.nodes_of(cpus)
    return replace(
        placement,
        gpu=seen.gpu,
        pci=seen.pci,
        numa=gpu.numa if gpu else nodes[0] if len(nodes) == 1 else NO_NODE,
        cpus=cpus,
        threads=seen.threads,
        pinned=placement.pinned and bool(seen.cpus),
        memory_node=seen.memory_node,
    )


def differences(rank: int, planned: RankPlacement, real: Observed) -> Iterator[str]:
    """A warning for each way in which a rank differs from its plan."""
    if planned.pinned and real.cpus and real.cpus != planned.cpus:
        yield (
            f"Rank {rank} runs on CPUs {format_ranges(real.cpus)}, not the planned "
            f"{format_ranges(planned.cpus)}: its mask was changed, or the system forbids it.\n"
            "%nbdist restart pins it again; --bind none leaves that to the system."
        )
    if planned.gpu is None:
        return
    if real.gpu != planned.gpu:
        yield (
            f"Rank {rank}'s current device is cuda:{real.gpu}, not its own cuda:{planned.gpu}.\n"
            "Run torch.cuda.set_device(device) on it."
        )
    elif planned.pci and _slot(real.pci) != _slot(planned.pci):
        yield (
            f"Rank {rank}'s GPU is {real.pci}, but its cores were chosen for {planned.pci}: the "
            "runtime orders GPUs in another way than was read.\n"
            "Set --bind to a map, and report this with the file from `nbdist topology --save`."
        )


def _slot(pci: str | None) -> str:
    """torch does not give an address's function."""
    return (pci or "").partition(".")[0]


def layouts_to_json(nodes: Sequence[NodeLayout], live: bool) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "live": live,
        "ranks": [
            {**vars(placement), "cpus": list(placement.cpus), "rank": rank, "host": node.host}
            for node in nodes
            for rank, placement in zip(node.ranks, node.placements, strict=True)
        ],
        "warnings": [warning for node in nodes for warning in node.warnings],
        "notes": list(dict.fromkeys(note for node in nodes for note in node.notes)),
    }
