"""Rows in groups, and as text in columns."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

_Row = TypeVar("_Row")
_Key = TypeVar("_Key")


def group_by(rows: Iterable[_Row], key: Callable[[_Row], _Key]) -> dict[_Key, list[_Row]]:
    groups: dict[_Key, list[_Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def table(*rows: Sequence[object], labels: int | None = None) -> list[str]:
    """The first `labels` columns, by default all, are aligned left, and the others right."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    specs = [f"{'<' if labels is None or i < labels else '>'}{n}" for i, n in enumerate(widths)]
    return ["  ".join(map(format, row, specs)).rstrip() for row in cells]


def connected(holdings: Mapping[str, Iterable[Hashable]]) -> list[list[str]]:
    """Groups the names that hold anything in common, directly or through others, in their order."""
    together = {name: [name] for name in holdings}
    holders: dict[Hashable, str] = {}
    for name, held in holdings.items():
        for holder in {holders.setdefault(each, name) for each in held}:
            if (theirs := together[holder]) is not (ours := together[name]):
                theirs += ours
                together.update(dict.fromkeys(ours, theirs))
    return list(group_by(holdings, lambda name: id(together[name])).values())
