"""What `topology` shows: a picture for each kind of node, and the same as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import Any

from nbdist.placement.layout import NodeLayout, layouts_to_json, observed_layout
from nbdist.placement.machine import NO_NODE, Machine, NumaNode
from nbdist.placement.observed import Observed
from nbdist.protocol.status import ClusterStatus
from nbdist.text.ranges import format_ranges, name_ranks
from nbdist.text.table import table
from nbdist.text.units import count


@dataclass(frozen=True)
class Sheet:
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


@dataclass(frozen=True, repr=False)
class Topology:
    nodes: Sequence[NodeLayout]
    live: bool  # as the ranks report it, rather than a plan
    remark: str = ""

    def to_json(self) -> dict[str, Any]:
        return layouts_to_json(self.nodes, self.live)

    def __repr__(self) -> str:
        parts = [self._caption, *("\n".join(_lines(sheet)) for sheet in self._sheets)]
        return "\n\n".join(filter(None, [*parts, "\n".join(self._messages)]))

    def _repr_svg_(self) -> str:
        # An image keeps its colours in an untrusted notebook and on GitHub; HTML would not.
        from nbdist.display.topology_picture import draw

        return draw(self._caption, self._sheets, self._messages, escape(repr(self)))

    @property
    def _caption(self) -> str:
        what = "As the ranks report it." if self.live else "The plan: these ranks have not started."
        return self.remark or what

    @property
    def _messages(self) -> list[str]:
        warnings = [f"Warning: {text}" for node in self.nodes for text in node.warnings]
        notes = [note for sheet in self._sheets for note in sheet.layout.notes]
        return list(dict.fromkeys(warnings + notes))

    @property
    def _sheets(self) -> list[Sheet]:
        kinds: dict[object, list[NodeLayout]] = {}
        for node in self.nodes:
            gpus = tuple(replace(gpu, uuid=None) for gpu in node.machine.gpus)
            machine = replace(node.machine, name="", gpus=gpus, notes=())
            kinds.setdefault((machine, node.placements), []).append(node)
        return [Sheet(alike[0], tuple(alike)) for alike in kinds.values()]


def as_reported(
    status: ClusterStatus, reports: Sequence[Observed | None], remark: str = ""
) -> Topology:
    """From a report for each of the status's ranks. One without any is left out."""
    layouts = []
    for place, node in enumerate(status.nodes):
        ranks = [
            (rank.rank, rank.placement, report)
            for rank, report in zip(status.ranks, reports, strict=True)
            if rank.node_rank == place and report
        ]
        if ranks:
            layouts.append(observed_layout(node.host, node.machine, node.plan, ranks))
    return Topology(layouts, live=True, remark=remark)


def _lines(sheet: Sheet) -> Iterator[str]:
    yield sheet.title
    machine = sheet.layout.machine
    yield from _indented([_node_row(machine, node) for node in machine.numa if node.cpus])
    yield ""
    yield from _indented(sheet.table)
    yield from sheet.remarks


def _node_row(machine: Machine, node: NumaNode) -> list[str]:
    near = [gpu.index for gpu in machine.gpus if not machine.local_cpus(gpu).isdisjoint(node.cpus)]
    gpus = f"GPU {format_ranges(near)}" if near else "no GPU"
    return [
        f"NUMA {node.id}",
        *([gpus] if machine.gpus else []),
        f"CPUs {format_ranges(node.cpus)}",
    ]


def _indented(rows: list[list[str]]) -> list[str]:
    return [f"  {line}" for line in table(*rows)]
