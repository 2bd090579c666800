"""Which cells go to the ranks: `%nbdist auto`, `%%local`, and the cell that is running."""

import itertools
import re
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbdist.options.cell import auto_sends

auto = False
_running: list[str] = []  # outermost first; a magic such as %%capture runs a cell inside a cell


def enter_cell(info: Any) -> None:
    _running.append(info.raw_cell)


def leave_cell(result: Any) -> None:
    del _running[-1:]


def forget_cells() -> None:
    _running.clear()


def whole_cell_is_for_ranks() -> bool:
    return len(_running) == 1 and is_for_ranks(_running[0])


def cell_assigns_magic() -> bool:
    """Whether the running cell has a line like `x = %nbdist …`."""
    return bool(_running) and "=%nbdist" in _running[-1].replace(" ", "")


def is_for_ranks(source: str) -> bool:
    return source.lstrip().startswith("%%distributed") or (auto and auto_sends(source))


class Router:
    """An input transformer."""

    has_side_effects = True  # so IPython leaves it out when it checks whether input is complete

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        if _running or self._is_silent():
            return lines  # not a cell: a magic's argument, or a front end's own request
        if lines and re.fullmatch(r"%%local\s*(#.*)?", lines[0].strip()):
            return list(itertools.dropwhile(str.isspace, lines[1:]))  # now it is a plain cell
        return ["%%distributed\n", *lines] if auto and auto_sends("".join(lines)) else lines

    def _is_silent(self) -> bool:
        kernel = getattr(self._shell, "kernel", None)
        return bool(kernel and kernel.get_parent().get("content", {}).get("silent"))
