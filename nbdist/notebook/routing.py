"""Which cells go to the ranks: `%nbdist auto` and `%%local`."""

from __future__ import annotations

import itertools
import re
from typing import TYPE_CHECKING

from nbdist.notebook import running_cell

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_OURS = re.compile(r"(%%?distributed|%%local|([\w\s,]+=\s*)?%nbdist|%(re|un)?load_ext\s+nbdist)\b")

auto = False


def auto_sends(source: str) -> bool:
    """Whether `auto on` sends this cell to the ranks. Our own magics must stay here."""
    lines = (line.strip() for line in source.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    return bool(first) and not _OURS.match(first)


def is_for_ranks(source: str) -> bool:
    return source.lstrip().startswith("%%distributed") or (auto and auto_sends(source))


class Router:
    """An input transformer."""

    has_side_effects = True  # so IPython leaves it out when it checks whether input is complete

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        if running_cell.source() is not None or self._is_silent():
            return lines  # not a cell: a magic's argument, or a front end's own request
        if lines and re.fullmatch(r"%%local\s*(#.*)?", lines[0].strip()):
            return list(itertools.dropwhile(str.isspace, lines[1:]))  # now it is a plain cell
        return ["%%distributed\n", *lines] if auto and auto_sends("".join(lines)) else lines

    def _is_silent(self) -> bool:
        kernel = getattr(self._shell, "kernel", None)
        return bool(kernel and kernel.get_parent().get("content", {}).get("silent"))
