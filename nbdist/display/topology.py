"""What `topology` shows of each kind of node, as text and as a picture."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nbdist.placement.layout import NodeLayout, Observed, layouts_to_json, observed_layout
from nbdist.placement.machine import NO_NODE, Cpus, Gpu, Machine, NumaNode
from nbdist.protocol.status import ClusterStatus
from nbdist.text.ranges import format_ranges, name_ranks
from nbdist.text.svg import COLOURS, DARK_INK, GREY, LETTER, MARGIN, WIDTH, Canvas, blend
from nbdist.text.table import group_by, table
from nbdist.text.units import count

_GAP, _PAD = 10, 9
_CORE, _STEP, _CACHE_GAP = 20, 22, 7  # a square, the distance to the next, and more between caches
_CHIP_WIDTH, _CHIP_HEIGHT = 176, 22
_LINE = 17
_LETTERS = int((WIDTH - 2 * MARGIN) / LETTER)
# Light enough for dark numbers in both themes. The numbers, not the colours, tell ranks apart.
_RANK_COLOURS = [blend(colour, "#ffffff", 0.35) for colour in COLOURS]


@dataclass(frozen=True, repr=False)
class Topology:
    nodes: Sequence[NodeLayout]
    live: bool  # as the ranks report it, rather than a plan
    remark: str = ""

    def to_json(self) -> dict[str, Any]:
        return layouts_to_json(self.nodes, self.live)

    def __repr__(self) -> str:
        groups = _group_nodes(self.nodes)
        parts = [self._caption, *(group.text for group in groups)]
        return "\n\n".join(filter(None, [*parts, "\n".join(self._warnings + _notes(groups))]))

    def _repr_svg_(self) -> str:
        # An image keeps its colours in an untrusted notebook and on GitHub; HTML would not.
        canvas, groups = Canvas(), _group_nodes(self.nodes)
        y = _paragraph(canvas, MARGIN - 4, self._caption)
        for group in groups:
            y = _paragraph(canvas, y + 4, group.title, "ink bold")
            y = _cards(canvas, y + 6, group.layout)
            y = _paragraph(canvas, y - 6, _legend(group.layout))
            y = _table(canvas, y + 6, group.table)
            y = _paragraph(canvas, y, "\n".join(group.remarks))
        for messages, paint in ((self._warnings, "warning"), (_notes(groups), "quiet")):
            for message in messages:
                y = _paragraph(canvas, y + 4, message, paint)
        return canvas.svg(y, repr(self))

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


@dataclass(frozen=True)
class NodeGroup:
    """One layout, standing for all the nodes that have it."""

    layout: NodeLayout
    others: Sequence[NodeLayout]

    @property
    def title(self) -> str:
        machine = self.layout.machine
        nodes = sum(bool(node.cpus) for node in machine.numa)
        cores = count(len(machine.cores), "core")
        if (allowed := len(machine.cores_of(machine.allowed_cpus))) < len(machine.cores):
            cores = f"{allowed} of {cores}"
        hosts = self.layout.host
        if self.others:
            hosts += f" and {len(self.others)} more like it"
        gpus = count(len(machine.gpus), "GPU") if machine.gpus else "no GPU"
        return f"{hosts}: {count(nodes, 'NUMA node')}, {cores}, {gpus}"

    @property
    def text(self) -> str:
        machine = self.layout.machine
        numa = table(*(_numa_row(machine, node) for node in machine.numa if node.cpus))
        indented = textwrap.indent("\n".join([*numa, "", *table(*self.table)]), "  ")
        return "\n".join([self.title, indented, *self.remarks])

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
        if self.others:
            others = (f"{node.host} ({name_ranks(node.ranks)})" for node in self.others)
            yield f"The same on {', '.join(others)}."


def _group_nodes(nodes: Sequence[NodeLayout]) -> list[NodeGroup]:
    def kind(node: NodeLayout) -> object:
        gpus = tuple(replace(gpu, uuid=None) for gpu in node.machine.gpus)
        return replace(node.machine, name="", gpus=gpus, notes=()), node.placements

    return [NodeGroup(first, others) for first, *others in group_by(nodes, kind).values()]


def _numa_row(machine: Machine, node: NumaNode) -> list[str]:
    near = [gpu.index for gpu in machine.gpus if not machine.local_cpus(gpu).isdisjoint(node.cpus)]
    gpus = f"GPU {format_ranges(near)}" if near else "no GPU"
    return [f"NUMA {node.id}", *[gpus] * bool(machine.gpus), f"CPUs {format_ranges(node.cpus)}"]


def _paragraph(canvas: Canvas, y: float, text: str, paint: str = "quiet") -> float:
    """Like the others that draw below `y`, it gives the bottom."""
    for line in text.splitlines():
        for part in textwrap.wrap(line, _LETTERS, break_on_hyphens=False):
            y += _LINE
            canvas.text(MARGIN, y - 4, part, paint)
    return y


def _cards(canvas: Canvas, y: float, layout: NodeLayout) -> float:
    """A card for each NUMA node, with a square for each core and a chip for each GPU."""
    nodes = [node for node in layout.machine.numa if node.cpus]
    columns = min(len(nodes), 4 if len(nodes) != 6 else 3) or 1
    width = (WIDTH - 2 * MARGIN + _GAP) / columns - _GAP
    for first in range(0, len(nodes), columns):
        row = nodes[first : first + columns]
        lefts = [MARGIN + column * (width + _GAP) for column in range(len(row))]
        contents = Canvas()
        bottom = max(
            _card_contents(contents, layout, node, left + _PAD, y + _PAD, width - 2 * _PAD)
            for node, left in zip(row, lefts, strict=True)
        )
        for left in lefts:
            canvas.box(left, y, width, bottom + _PAD - y, "card rule", rx=3)
        canvas.shapes += contents.shapes
        y = bottom + _PAD + _GAP
    return y


def _card_contents(
    canvas: Canvas, layout: NodeLayout, node: NumaNode, left: float, top: float, width: float
) -> float:
    name = f"NUMA {node.id}"
    canvas.text(left, top + 10, name, "ink bold")
    room = int(width / LETTER) - len(name) - 1
    cpus = format_ranges(node.cpus)
    canvas.text(left + width, top + 10, _shortened(cpus, room), "quiet", "end")
    x, y = 0.0, top + 18
    for group in _by_cache(layout.machine, node):
        if x and x + len(group) * _STEP > width + 2:
            x, y = 0, y + _STEP + _CACHE_GAP
        for core in group:
            if x + _CORE > width:
                x, y = 0, y + _STEP
            _core(canvas, layout, core, left + x, y)
            x += _STEP
        x += _CACHE_GAP
    bottom = y + _CORE
    across = max(1, int((width + 4) // (_CHIP_WIDTH + 4)))
    gpus = [gpu for gpu in layout.machine.gpus if _card_of(layout.machine, gpu) == node.id]
    for place, gpu in enumerate(gpus):
        row, column = divmod(place, across)
        chip_top = y + _CORE + 8 + row * (_CHIP_HEIGHT + 4)
        _chip(canvas, layout, gpu, left + column * (_CHIP_WIDTH + 4), chip_top)
        bottom = chip_top + _CHIP_HEIGHT
    return bottom


def _core(canvas: Canvas, layout: NodeLayout, core: Cpus, x: float, y: float) -> None:
    users = [i for i, own in enumerate(layout.placements) if set(core) & set(own.cpus)]
    for stripe, place in enumerate(users):
        width = _CORE / len(users)
        canvas.box(x + stripe * width, y, width, _CORE, _colour(place), rx=3)
    if users:
        label = str(layout.ranks[users[0]]) if len(users) == 1 else f"×{len(users)}"
        canvas.text(x + _CORE / 2, y + 14, label, DARK_INK, "middle")
    elif set(core).isdisjoint(layout.machine.allowed_cpus):
        canvas.text(x + _CORE / 2, y + 14, "·", "quiet", "middle")
    else:
        canvas.box(x + 0.5, y + 0.5, _CORE - 1, _CORE - 1, "none", rx=3, stroke=GREY)


def _chip(canvas: Canvas, layout: NodeLayout, gpu: Gpu, x: float, y: float) -> None:
    visible = layout.machine.visible_gpus
    device = visible.index(gpu) if gpu in visible else None
    users = [i for i, own in enumerate(layout.placements) if gpu in visible and own.gpu == device]
    if users:
        state = f"rank {layout.ranks[users[0]]}" if len(users) == 1 else f"×{len(users)}"
    else:
        state = "hidden" if device is None else "unused"
    fill, edge, ink = (_colour(users[0]), "none", DARK_INK) if users else ("none", GREY, "quiet")
    canvas.box(x, y, _CHIP_WIDTH, _CHIP_HEIGHT, fill, rx=3, stroke=edge)
    name = f"GPU {gpu.index}" + ("" if device in (None, gpu.index) else f" (cuda:{device})")
    canvas.text(x + 7, y + 15, name, ink, style="font-weight:700")
    canvas.text(x + _CHIP_WIDTH - 7, y + 15, state, ink, "end")


def _legend(layout: NodeLayout) -> str:
    machine = layout.machine
    used = [core for placement in layout.placements for core in machine.cores_of(placement.cpus)]
    keys = {
        "Each square is a core, with its rank": True,
        "×n: shared by n ranks": len(used) > len(set(used))
        or any(placement.sharing for placement in layout.placements),
        "empty: idle": bool(layout.idle_cores),
        "dot: not this job's": len(machine.cores_of(machine.allowed_cpus)) < len(machine.cores),
        "gaps separate L3 caches": any(len(_by_cache(machine, node)) > 1 for node in machine.numa),
    }
    return "; ".join(key for key, shown in keys.items() if shown) + "."


def _table(canvas: Canvas, y: float, rows: Sequence[Sequence[str]]) -> float:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)][:-1]
    room = _LETTERS - sum(widths) - 3
    for place, row in enumerate(rows, -1):
        y += _LINE
        if place >= 0:
            canvas.box(MARGIN, y - 14, 12, 12, _colour(place), rx=3)
        for column, cell in enumerate(row):
            x = MARGIN + (3 + sum(widths[:column])) * LETTER
            canvas.text(x, y - 4, _shortened(cell, room), "quiet" if place < 0 else "ink")
    return y


def _by_cache(machine: Machine, node: NumaNode) -> list[list[Cpus]]:
    caches = {cpu: cache[0] for cache in machine.l3 for cpu in cache}
    return list(group_by(machine.cores_of(node.cpus), lambda core: caches.get(core[0])).values())


def _card_of(machine: Machine, gpu: Gpu) -> int | None:
    nodes = machine.nodes_of(machine.local_cpus(gpu))
    return gpu.numa if gpu.numa in nodes else next(iter(nodes), None)


def _shortened(text: str, room: int) -> str:
    """Cut the middle out of a long CPU list."""
    if len(text) <= room:
        return text
    last = text.rpartition(",")[2]
    return f"{text[: max(0, room - len(last) - 2)].rpartition(',')[0]},…,{last}".lstrip(",")


def _colour(local_rank: int) -> str:
    return _RANK_COLOURS[local_rank % len(_RANK_COLOURS)]
