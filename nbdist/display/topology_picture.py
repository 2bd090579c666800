"""Draws layouts as SVG: a card for each NUMA node, a square for each core, a chip for each GPU."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from nbdist.placement.layout import NodeLayout
from nbdist.placement.machine import Cpus, Gpu, Machine, NumaNode
from nbdist.text.ranges import format_ranges

if TYPE_CHECKING:
    from nbdist.display.topology import Sheet

_WIDTH, _MARGIN, _GAP, _PAD = 864, 14, 10, 9
_CORE, _STEP, _CACHE_GAP = 20, 22, 7  # a square, the distance to the next, and more between caches
_CHIP_WIDTH, _CHIP_HEIGHT = 176, 22
_LINE, _LETTER = 17, 7.3  # of the monospaced font
_LETTERS = int((_WIDTH - 2 * _MARGIN) / _LETTER)
# Light enough for dark numbers in both themes. The numbers, not the colours, tell ranks apart.
_RANK_COLOURS = (
    "#7eb6f0", "#f5b25f", "#7ecf9a", "#f29a9a", "#c0a6ee", "#e6d661", "#72d2d8", "#eea5d3",
)  # fmt: skip
# The picture has a ground of its own, so it reads well even if the page's theme is the other one.
_STYLE = """
.nbdist-map text{font:12px ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace;fill:#1f2328}
.nbdist-map .ground{fill:#fff}.nbdist-map .card{fill:#f3f5f7;stroke:#d0d7de}
.nbdist-map .empty{fill:none;stroke:#8c959f}.nbdist-map .quiet{fill:#59636e}
.nbdist-map .warning{fill:#a04100}
@media (prefers-color-scheme:dark){
.nbdist-map text{fill:#e6edf3}.nbdist-map .ground{fill:#14171b}
.nbdist-map .card{fill:#21262d;stroke:#3d444d}.nbdist-map .quiet{fill:#9fa8b2}
.nbdist-map .warning{fill:#f0a35c}}
.nbdist-map .bold{font-weight:700}
.nbdist-map .on-rank{fill:#14171b;font-size:11px}
"""


def draw(caption: str, sheets: Sequence[Sheet], messages: Sequence[str], description: str) -> str:
    page = _Page()
    page.paragraph(caption, "quiet")
    for sheet in sheets:
        page.y += 4
        page.paragraph(sheet.title, "bold")
        page.y += 6
        _cards(page, sheet.layout)
        _legend(page, sheet.layout)
        _table(page, sheet)
        for remark in sheet.remarks:
            page.paragraph(remark, "quiet")
    for message in messages:
        page.y += 4
        page.paragraph(message, "warning" if message.startswith("Warning") else "quiet")
    height = page.y + _MARGIN
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="nbdist-map" role="img" width="{_WIDTH}" '
        f'height="{height}" viewBox="0 0 {_WIDTH} {height}"><desc>{description}</desc>'
        f'<style>{_STYLE}</style><rect class="ground" width="100%" height="100%" rx="6"/>'
        f"{''.join(page.shapes)}</svg>"
    )


class _Page:
    def __init__(self) -> None:
        self.shapes: list[str] = []
        self.y: float = _MARGIN - 4  # how far down it is filled

    def box(self, x: float, y: float, width: float, height: float, look: str) -> None:
        """`look` is a class or a colour."""
        paint = f'fill="{look}"' if look.startswith("#") else f'class="{look}"'
        self.shapes.append(
            f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="3" {paint}/>'
        )

    def text(self, x: float, y: float, text: str, look: str = "", anchor: str = "start") -> None:
        self.shapes.append(
            f'<text x="{x:g}" y="{y:g}" class="{look}" text-anchor="{anchor}">{escape(text)}</text>'
        )

    def paragraph(self, text: str, look: str) -> None:
        for line in text.splitlines():
            for part in textwrap.wrap(line, _LETTERS, break_on_hyphens=False):
                self.y += _LINE
                self.text(_MARGIN, self.y - 4, part, look)


def _cards(page: _Page, layout: NodeLayout) -> None:
    nodes = [node for node in layout.machine.numa if node.cpus]
    columns = min(len(nodes), 4 if len(nodes) != 6 else 3) or 1
    width = (_WIDTH - 2 * _MARGIN + _GAP) / columns - _GAP
    for first in range(0, len(nodes), columns):
        row = nodes[first : first + columns]
        lefts = [_MARGIN + column * (width + _GAP) for column in range(len(row))]
        contents = _Page()
        bottom = max(
            _card_contents(contents, layout, node, left + _PAD, page.y + _PAD, width - 2 * _PAD)
            for node, left in zip(row, lefts, strict=True)
        )
        for left in lefts:
            page.box(left, page.y, width, bottom + _PAD - page.y, "card")
        page.shapes += contents.shapes
        page.y = bottom + _PAD + _GAP


def _card_contents(
    page: _Page, layout: NodeLayout, node: NumaNode, left: float, top: float, width: float
) -> float:
    """Gives the bottom of what it drew."""
    name = f"NUMA {node.id}"
    page.text(left, top + 10, name, "bold")
    room = int(width / _LETTER) - len(name) - 1
    cpus = format_ranges(node.cpus)
    page.text(left + width, top + 10, _shortened(cpus, room), "quiet", "end")
    x, y = 0.0, top + 18
    for group in _by_cache(layout.machine, node):
        if x and x + len(group) * _STEP > width + 2:
            x, y = 0, y + _STEP + _CACHE_GAP
        for core in group:
            if x + _CORE > width:
                x, y = 0, y + _STEP
            _core(page, layout, core, left + x, y)
            x += _STEP
        x += _CACHE_GAP
    bottom = y + _CORE
    across = max(1, int((width + 4) // (_CHIP_WIDTH + 4)))
    gpus = [gpu for gpu in layout.machine.gpus if _card_of(layout.machine, gpu) == node.id]
    for place, gpu in enumerate(gpus):
        row, column = divmod(place, across)
        chip_top = y + _CORE + 8 + row * (_CHIP_HEIGHT + 4)
        _chip(page, layout, gpu, left + column * (_CHIP_WIDTH + 4), chip_top)
        bottom = chip_top + _CHIP_HEIGHT
    return bottom


def _core(page: _Page, layout: NodeLayout, core: Cpus, x: float, y: float) -> None:
    users = [
        place
        for place, placement in enumerate(layout.placements)
        if set(core) & set(placement.cpus)
    ]
    for stripe, place in enumerate(users):
        width = _CORE / len(users)
        page.box(x + stripe * width, y, width, _CORE, _colour(place))
    if users:
        label = str(layout.ranks[users[0]]) if len(users) == 1 else f"×{len(users)}"
        page.text(x + _CORE / 2, y + 14, label, "on-rank", "middle")
    elif set(core).isdisjoint(layout.machine.allowed_cpus):
        page.text(x + _CORE / 2, y + 14, "·", "quiet", "middle")
    else:
        page.box(x + 0.5, y + 0.5, _CORE - 1, _CORE - 1, "empty")


def _chip(page: _Page, layout: NodeLayout, gpu: Gpu, x: float, y: float) -> None:
    visible = layout.machine.visible_gpus
    device = visible.index(gpu) if gpu in visible else None
    users = [
        p
        for p, placement in enumerate(layout.placements)
        if device is not None and placement.gpu == device
    ]
    if users:
        ranks = format_ranges(layout.ranks[place] for place in users)
        look, state = _colour(users[0]), f"rank {ranks}" if len(users) == 1 else f"×{len(users)}"
    else:
        look, state = "empty", "hidden" if device is None else "unused"
    page.box(x, y, _CHIP_WIDTH, _CHIP_HEIGHT, look)
    name = f"GPU {gpu.index}" + ("" if device in (None, gpu.index) else f" (cuda:{device})")
    ink = "on-rank" if users else "quiet"
    page.text(x + 7, y + 15, name, f"{ink} bold")
    page.text(x + _CHIP_WIDTH - 7, y + 15, state, ink, "end")


def _legend(page: _Page, layout: NodeLayout) -> None:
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
    page.y -= 6
    page.paragraph("; ".join(key for key, shown in keys.items() if shown) + ".", "quiet")
    page.y += 6


def _table(page: _Page, sheet: Sheet) -> None:
    rows = sheet.table
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)][:-1]
    room = _LETTERS - sum(widths) - 3
    for place, row in enumerate(rows, -1):
        page.y += _LINE
        if place >= 0:
            page.box(_MARGIN, page.y - 14, 12, 12, _colour(place))
        for column, cell in enumerate(row):
            x = _MARGIN + (3 + sum(widths[:column])) * _LETTER
            page.text(x, page.y - 4, _shortened(cell, room), "quiet" if place < 0 else "")


def _by_cache(machine: Machine, node: NumaNode) -> list[list[Cpus]]:
    caches = {cpu: cache[0] for cache in machine.l3 for cpu in cache}
    groups: dict[int | None, list[Cpus]] = {}
    for core in machine.cores_of(node.cpus):
        groups.setdefault(caches.get(core[0]), []).append(core)
    return list(groups.values())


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
