"""The cells and the bounds of show's tables."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from nbdist.text.table import group_by
from nbdist.values.names import brief_ranges

T = TypeVar("T")

MOST_ROWS = 64


def plain(text: str, most: int = 1000) -> str:
    """On one line, and with nothing that a terminal would act on."""
    cut = text if len(text) <= most else f"{text[: most - 1]}…"
    return "".join(c if c.isprintable() else " " if c == "\n" else repr(c)[1:-1] for c in cut)


def bounded(rows: Sequence[T], urgent: Sequence[bool], most: int) -> tuple[list[T], list[T]]:
    """Those to show, in their order, and the rest. The urgent ones are left out last."""
    order = sorted(range(len(rows)), key=lambda i: not urgent[i])
    return [rows[i] for i in sorted(order[:most])], [rows[i] for i in order[most:]]


def devices(names: Iterable[str]) -> str:
    """As in `cuda:0-3`."""
    by_type = group_by((name.partition(":") for name in set(names)), lambda parts: parts[0])
    return ", ".join(
        f"{kind}:{brief_ranges(int(index) for *_, index in parts if index)}".rstrip(":")
        for kind, parts in sorted(by_type.items())
    )


def spell_shape(shape: Sequence[int] | None) -> str:
    return "-" if shape is None else str(tuple(shape))
