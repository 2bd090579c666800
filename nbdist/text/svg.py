"""The canvas, the theme and the palette of every picture."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any

WIDTH, MARGIN, COLUMN = 864, 14, 410
COLUMNS = (MARGIN, WIDTH - MARGIN - COLUMN)  # where each of two charts in a row begins
LETTER = 6.7  # the width of one, in the monospaced font
# Each shows on both grounds, and they differ for the colour-blind.
COLOURS = (
    "#3b8ad9", "#e08a1e", "#22a07c", "#c76bb0", "#8b7be0", "#a39a1c", "#2aa9bd", "#b0745a",
)  # fmt: skip
ALARM = "#f0303c"
GREY = "#8c959f"
DARK_INK = "#14171b"  # on a light colour, in both themes

_FINE = 4  # a trace's units in a pixel
_LIGHT = "--ink:#1f2328;--quiet:#59636e;--warn:#a04100;--ground:#fff;--card:#f3f5f7;--rule:#d0d7de"
_DARK = (
    "--ink:#e6edf3;--quiet:#9fa8b2;--warn:#f0a35c;--ground:#14171b;--card:#21262d;--rule:#3d444d"
)
# The picture has a ground of its own, so it reads well even if the page's theme is the other one.
# The colour before each var() is for programs that know no variables.
_STYLE = f"""
.nbdist-chart{{{_LIGHT}}}@media (prefers-color-scheme:dark){{.nbdist-chart{{{_DARK}}}}}
[data-jp-theme-light=true] .nbdist-chart,.vscode-light .nbdist-chart{{{_LIGHT}}}
[data-jp-theme-light=false] .nbdist-chart,.vscode-dark .nbdist-chart{{{_DARK}}}
.nbdist-chart text{{font:11px ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace}}
.nbdist-chart .ink{{fill:#1f2328;fill:var(--ink)}}.nbdist-chart .bold{{font-weight:700}}
.nbdist-chart .quiet{{fill:#59636e;fill:var(--quiet)}}
.nbdist-chart .warning{{fill:#a04100;fill:var(--warn)}}
.nbdist-chart .ground{{fill:#fff;fill:var(--ground)}}
.nbdist-chart .card{{fill:#f3f5f7;fill:var(--card)}}
.nbdist-chart .rule{{stroke:#d0d7de;stroke:var(--rule)}}
.nbdist-chart .edge{{stroke:#59636e;stroke:var(--quiet)}}
.nbdist-chart .frame{{stroke:#1f2328;stroke:var(--ink);stroke-width:1.5}}
.nbdist-chart [data-cell]{{shape-rendering:crispEdges}}
"""
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Canvas:
    """A `paint` is a colour, or classes of the style above."""

    def __init__(self) -> None:
        self.shapes: list[str] = []

    def add(self, tag: str, content: str = "", /, **attributes: object) -> None:
        spelled = "".join(
            f' {name.strip("_").replace("_", "-")}="{_attribute(value)}"'
            for name, value in attributes.items()
        )
        end = f">{_escaped(content)}</{tag}>" if content else "/>"
        self.shapes.append(f"<{tag}{spelled}{end}")

    @contextlib.contextmanager
    def group(self, opacity: float = 1.0, title: str = "") -> Iterator[None]:
        """Its shapes do not darken each other. The title shows under the pointer."""
        self.shapes.append(f'<g opacity="{opacity}">')
        if title:
            self.add("title", title)
        yield
        self.shapes.append("</g>")

    def box(
        self, x: float, y: float, width: float, height: float, paint: str, /, **more: object
    ) -> None:
        self.add("rect", x=x, y=y, width=width, height=height, **_paint(paint, "fill"), **more)

    def dot(self, x: float, y: float, radius: float, paint: str, **more: object) -> None:
        self.add("circle", cx=x, cy=y, r=radius, **_paint(paint, "fill"), **more)

    def line(self, points: Iterable[tuple[float, float]], paint: str, **more: object) -> None:
        self.add("polyline", points=_points(points), fill="none", **_paint(paint, "stroke"), **more)

    def trace(
        self, parts: Iterable[Sequence[tuple[float, float]]], colour: str, **more: object
    ) -> None:
        """Lines of very many points, in few bytes. A part of one point is a dot."""
        path = ""
        for part in parts:
            points = [(round(x * _FINE), round(y * _FINE)) for x, y in part]
            moves = (f"{c - a} {d - b}" for (a, b), (c, d) in itertools.pairwise(points))
            path += f"M{points[0][0]} {points[0][1]}l{' '.join(moves) or '0 0'}".replace(" -", "-")
        style: dict[str, Any] = {"fill": "none", "stroke_width": 1, **more}
        style["stroke_width"] *= _FINE
        style.update(stroke_linecap="round", stroke_linejoin="round")
        self.add("path", d=path, stroke=colour, transform=f"scale({1 / _FINE})", **style)

    def area(self, points: Iterable[tuple[float, float]], colour: str) -> None:
        self.add("polygon", points=_points(points), fill=colour, opacity=0.15)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        paint: str = "ink",
        anchor: str = "start",
        **more: object,
    ) -> None:
        self.add("text", text or " ", x=x, y=y, text_anchor=anchor, **_paint(paint, "fill"), **more)

    def note(self, y: float, text: str) -> float:
        """A quiet line below `y`. Gives the bottom."""
        self.text(MARGIN, y + 14, text, "quiet")
        return y + 14

    def legend(self, y: float, entries: Sequence[tuple[str, str]]) -> float:
        """Colours and their names, across the picture. Gives the bottom."""
        x: float = MARGIN
        for colour, name in entries:
            width = 16 + len(name) * LETTER
            if x > MARGIN and x + width > WIDTH - MARGIN:
                x, y = MARGIN, y + 16
            self.box(x, y + 2, 11, 11, colour, rx=2)
            self.text(x + 16, y + 12, name)
            x += width + 16
        return y + 16

    def svg(self, bottom: float, description: str) -> str:
        height = round(bottom + MARGIN)
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" class="nbdist-chart" role="img" '
            f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">'
            f"<desc>{_escaped(description)}</desc><style>{_STYLE}</style>"
            f'<rect class="ground" width="100%" height="100%" rx="6"/>{"".join(self.shapes)}</svg>'
        )


def blend(first: str, second: str, share: float) -> str:
    """The colour that lies this share of the way between two, each as #rrggbb."""
    channels = zip(bytes.fromhex(first[1:]), bytes.fromhex(second[1:]), strict=True)
    return "#" + bytes(round(a + (b - a) * share) for a, b in channels).hex()


def _escaped(text: str) -> str:
    return escape(_NOT_IN_XML.sub("\ufffd", text), quote=False)


def _paint(paint: str, part: str) -> dict[str, str]:
    return {part if paint.startswith("#") or paint == "none" else "class": paint}


def _points(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)


def _attribute(value: object) -> str:
    return f"{round(value, 2):g}" if isinstance(value, float) else escape(str(value))
