"""Nodes that are laid out alike, and what `topology` says of them in text and in a picture."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nbdist.placement.layout import NodeLayout
from nbdist.placement.machine import NO_NODE
from nbdist.text.ranges import format_ranges, name_ranks
from nbdist.text.units import count


@dataclass(frozen=True)
class NodeGroup:
    """One layout, standing for all the nodes that have it."""

    layout: NodeLayout
    alike: tuple[NodeLayout, ...]

    @property
    def title(self) -> str:
        machine = self.layout.machine
        nodes = sum(bool(node.cpus) for node in machine.numa)
        cores = count(len(machine.cores), "core")
        if (allowed := len(machine.cores_of(machine.allowed_cpus))) < len(machine.cores):
            cores = f"{allowed} of {cores}"
        hosts = self.layout.host
        if len(self.alike) > 1:
            hosts += f" and {len(self.alike) - 1} more like it"
        gpus = count(len(machine.gpus), "GPU") if machine.gpus else "no GPU"
        return f"{hosts}: {count(nodes, 'NUMA node')}, {cores}, {gpus}"

    @property
    def table(self) -> list[list[str]]:
        """A heading and a row for each rank, less the columns that say nothing."""
        machine = self.layout.machine
        rows = [["rank", "device", "PCI address", "NUMA", "memory", "cores", "threads", "CPUs"]]
        for rank, placement in zip(self.layout.ranks, self.layout.placements, strict=True):
            cells = (
                rank,
                "cpu" if placement.gpu is None else f"cuda:{placement.gpu}{placement.sharing}",
                placement.pci,
                None if placement.numa == NO_NODE else placement.numa,
                None if placement.memory_node is None else f"node {placement.memory_node}",
                len(machine.cores_of(placement.cpus)),
                placement.threads,
                format_ranges(placement.cpus) + ("" if placement.pinned else " (not pinned)"),
            )
            rows.append(["-" if cell is None else str(cell) for cell in cells])
        columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
        return [list(row) for row in zip(*columns, strict=True)]

    @property
    def remarks(self) -> Iterator[str]:
        if idle := self.layout.idle_cores:
            cpus = {cpu for core in idle for cpu in core} & set(self.layout.machine.allowed_cpus)
            yield f"Idle: {count(len(idle), 'core')}, CPUs {format_ranges(cpus)}."
        if len(self.alike) > 1:
            others = (f"{node.host} ({name_ranks(node.ranks)})" for node in self.alike[1:])
            yield f"The same on {', '.join(others)}."


def group_nodes(nodes: Sequence[NodeLayout]) -> list[NodeGroup]:
    kinds: dict[object, list[NodeLayout]] = {}
    for node in nodes:
        gpus = tuple(replace(gpu, uuid=None) for gpu in node.machine.gpus)
        machine = replace(node.machine, name="", gpus=gpus, notes=())
        kinds.setdefault((machine, node.placements), []).append(node)
    return [NodeGroup(alike[0], tuple(alike)) for alike in kinds.values()]
