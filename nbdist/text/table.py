"""Rows as text, in columns."""

from __future__ import annotations

from collections.abc import Sequence


def table(*rows: Sequence[object]) -> list[str]:
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
