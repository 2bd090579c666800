"""What a result shows, before it is put as text or as HTML."""

import base64
import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from typing import Any

from nbdist.text.table import table

MOST_RANKS_IN_A_MATRIX = 10  # as text

_TEXT_WIDTH = 100


@dataclass(frozen=True)
class Table:
    title: str
    heading: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1  # how many leading columns are words; the rest are figures

    def text(self) -> str:
        return "\n".join([self.title, *table(self.heading, *self.rows, labels=self.labels)])

    def html(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            left = ' style="text-align:left"'
            return "".join(
                f"<{tag}{left * (column < self.labels)}>{escape(cell)}</{tag}>"
                for column, cell in enumerate(cells)
            )

        body = "".join(f"<tr>{line(row, 'td')}</tr>" for row in self.rows)
        return (
            f'<p><b>{escape(self.title)}</b></p><table style="margin-left:0">'
            f"<thead><tr>{line(self.heading, 'th')}</tr></thead><tbody>{body}</tbody></table>"
        )


def matrix(
    title: str, ranks: Sequence[int], cells: Mapping[tuple[int, int], str], pad: str = ""
) -> Table:
    """A cell for each source and destination. `pad` stands where a cell may have a mark."""
    rows = [[str(src), *(cells.get((src, dst), f"-{pad}") for dst in ranks)] for src in ranks]
    return Table(title, ["from \\ to", *(f"{rank}{pad}" for rank in ranks)], rows)


@dataclass(frozen=True)
class Document:
    title: str
    findings: Sequence[str]
    tables: Sequence[Table]
    notes: Sequence[str] = ()
    drawn_tables: Sequence[Table] = ()  # for text alone: elsewhere a picture shows the same

    def text(self) -> str:
        tables = (each.text() for each in (*self.tables, *self.drawn_tables))
        parts = [_wrapped([self.title, *self.findings]), *tables, _wrapped(self.notes)]
        return "\n\n".join(filter(None, parts))

    def html(self, figure: str = "") -> str:
        """Only tags that stay in a notebook that is not trusted."""
        findings = "".join(f"<p>{escape(each)}</p>" for each in self.findings)
        tables = "".join(each.html() for each in self.tables)
        notes = "".join(f"<p><small>{escape(each)}</small></p>" for each in self.notes)
        # The class keeps MathJax away from a dollar sign in a user's line.
        return (
            f'<div class="mathjax_ignore tex2jax_ignore"><p><b>{escape(self.title)}</b></p>'
            f"{findings}{figure}{tables}{notes}</div>"
        )


def _wrapped(paragraphs: Sequence[str]) -> str:
    return "\n".join(
        textwrap.fill(each, _TEXT_WIDTH, break_on_hyphens=False) for each in paragraphs
    )


def as_figure(svg: str, exploration: Mapping[str, Any] | None = None) -> str:
    """A picture for a notebook's HTML: an image, which needs no trust and no kernel.

    Where scripts may run, explorer.js puts the SVG itself in the image's place, so that it follows
    the notebook's theme and answers the pointer.
    """
    if not svg:
        return ""
    source = base64.b64encode(svg.encode()).decode()
    data = json.dumps(exploration, separators=(",", ":")).replace("<", "\\u003c")
    script = (resources.files("nbdist.timings") / "explorer.js").read_text("utf-8")
    return (
        '<div class="nbdist-figure">'
        f'<img alt="A chart of the figures below" src="data:image/svg+xml;base64,{source}">'
        f'<script type="application/json">{data}</script></div><script>{script}</script>'
    )


class Presentable:
    """Something that prints as text, and displays as HTML with a picture."""

    def document(self) -> Document:
        raise NotImplementedError

    def svg(self) -> str:
        """The picture, or nothing if there is none."""
        return ""

    def html(self) -> str:
        return self.document().html(as_figure(self.svg()))

    def __repr__(self) -> str:
        return self.document().text()

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        return self.bundle()

    def bundle(self) -> dict[str, str]:
        """What a notebook shows, by MIME type."""
        bundle = {"text/plain": repr(self), "text/html": self.html(), "image/svg+xml": self.svg()}
        return {kind: data for kind, data in bundle.items() if data}
