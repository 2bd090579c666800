"""What `topology` shows: a picture for each kind of node, and the same as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from nbdist.display.node_groups import NodeGroup, group_nodes
from nbdist.display.topology_picture import draw
from nbdist.placement.layout import NodeLayout, layouts_to_json, observed_layout
from nbdist.placement.machine import Machine, NumaNode
from nbdist.placement.observed import Observed
from nbdist.protocol.status import ClusterStatus
from nbdist.text.ranges import format_ranges
from nbdist.text.table import table


@dataclass(frozen=True, repr=False)
class Topology:
    nodes: Sequence[NodeLayout]
    live: bool  # as the ranks report it, rather than a plan
    remark: str = ""

    def to_json(self) -> dict[str, Any]:
        return layouts_to_json(self.nodes, self.live)

    def __repr__(self) -> str:
        groups = group_nodes(self.nodes)
        parts = [self._caption, *("\n".join(_lines(group)) for group in groups)]
        return "\n\n".join(filter(None, [*parts, "\n".join(self._warnings + _notes(groups))]))

    def _repr_svg_(self) -> str:
        # An image keeps its colours in an untrusted notebook and on GitHub; HTML would not.
        groups = group_nodes(self.nodes)
        return draw(self._caption, groups, self._warnings, _notes(groups), repr(self))

    @property
    def _caption(self) -> str:
        what = "As the ranks report it." if self.live else "The plan: these ranks have not started."
        return self.remark or what

    @property
    def _warnings(self) -> list[str]:
        warnings = (f"Warning: {text}" for node in self.nodes for text in node.warnings)
        return list(dict.fromkeys(warnings))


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


def _notes(groups: Sequence[NodeGroup]) -> list[str]:
    return list(dict.fromkeys(note for group in groups for note in group.layout.notes))


def _lines(group: NodeGroup) -> Iterator[str]:
    yield group.title
    machine = group.layout.machine
    yield from _indented([_node_row(machine, node) for node in machine.numa if node.cpus])
    yield ""
    yield from _indented(group.table)
    yield from group.remarks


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
