"""Rows as text, in columns."""

from __future__ import annotations

from collections.abc import Sequence


def table(*rows: Sequence[object], labels: int | None = None) -> list[str]:
    """The first `labels` columns, by default all, are aligned left, and the others right."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    specs = [f"{'<' if labels is None or i < labels else '>'}{n}" for i, n in enumerate(widths)]
    return ["  ".join(map(format, row, specs)).rstrip() for row in cells]
