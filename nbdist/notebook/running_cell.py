"""The text of the cell that the kernel is running, which tells a magic how it was used."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_running: list[str] = []  # outermost first; a magic such as %%capture runs a cell inside a cell


def follow(shell: InteractiveShell) -> None:
    shell.events.register("pre_run_cell", _enter)
    shell.events.register("post_run_cell", _leave)


def unfollow(shell: InteractiveShell) -> None:
    with contextlib.suppress(ValueError):
        shell.events.unregister("pre_run_cell", _enter)
        shell.events.unregister("post_run_cell", _leave)
    _running.clear()


def starts_with(magic: str) -> bool:
    return len(_running) == 1 and _running[0].lstrip().startswith(magic)


def assigns_magic() -> bool:
    """Whether the cell has a line like `x = %nbdist …`."""
    return bool(_running) and "=%nbdist" in _running[-1].replace(" ", "")


def _enter(info: Any) -> None:
    _running.append(info.raw_cell)


def _leave(result: Any) -> None:
    del _running[-1:]
