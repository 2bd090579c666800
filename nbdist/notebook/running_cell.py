"""The text of the cell that the kernel is running, which tells a magic how it was used."""

from __future__ import annotations

from typing import Any

_running: list[str] = []  # outermost first; a magic such as %%capture runs a cell inside a cell


def source() -> str | None:
    return _running[-1] if _running else None


def is_nested() -> bool:
    return len(_running) > 1


def assigns_magic() -> bool:
    """Whether the cell has a line like `x = %nbdist …`."""
    return "=%nbdist" in (source() or "").replace(" ", "")


def enter(info: Any) -> None:
    _running.append(info.raw_cell)


def leave(result: Any) -> None:
    del _running[-1:]


def forget() -> None:
    _running.clear()
