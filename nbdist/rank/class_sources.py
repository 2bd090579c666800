"""Lets `inspect.getsource` find a class that was defined in a cell, as it would in a script."""

from __future__ import annotations

import functools
import inspect
import linecache
import re
from typing import Any

from nbdist.rank.tracebacks import is_cell


def install() -> None:
    plain = inspect.getfile

    @functools.wraps(plain)
    def getfile(object: Any) -> str:
        in_a_cell = isinstance(object, type) and object.__module__ == "__main__"
        return (in_a_cell and _cell_of(object)) or plain(object)

    inspect.getfile = getfile


def _cell_of(cls: type) -> str | None:
    """The cell of one of its methods, or else the latest that defines a class of its name."""
    definition = re.compile(rf"\s*class\s+{re.escape(cls.__name__)}\b")
    methods = [each.__code__.co_filename for each in vars(cls).values() if inspect.isfunction(each)]
    for cell in filter(is_cell, [*methods, *reversed(linecache.cache)]):
        if any(map(definition.match, linecache.getlines(cell))):
            return cell
    return None
