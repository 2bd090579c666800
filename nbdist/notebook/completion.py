"""Tab and Shift-Tab: our options on a magic's line, and the ranks' names in a distributed cell."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Concatenate

from nbdist.cluster import session
from nbdist.errors import Error
from nbdist.notebook import routing
from nbdist.options.cell import CELL_OPTIONS
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import Option
from nbdist.protocol.rpc import P, R, bind
from nbdist.rank.api import on_rank

Matches = tuple[int, int, list[tuple[str, str]]]  # start, end, and each match with its type

_WRAPPED = ("do_complete", "do_inspect")


def install(kernel: Any) -> None:
    plain_complete, plain_inspect = (getattr(kernel, name) for name in _WRAPPED)

    def do_complete(code: str, cursor_pos: int | None) -> Any:
        cursor = len(code) if cursor_pos is None else cursor_pos
        found = _complete_option(code, cursor) or _complete_code(code, cursor)
        if not found:
            return plain_complete(code, cursor_pos)
        start, end, matches = found
        types = [{"start": start, "end": end, "text": t, "type": kind} for t, kind in matches]
        return {
            "status": "ok",
            "matches": [text for text, _ in matches],
            "cursor_start": start,
            "cursor_end": end,
            "metadata": {"_jupyter_types_experimental": types},
        }

    def do_inspect(code: str, cursor_pos: int, detail_level: int = 0, *more: Any, **kw: Any) -> Any:
        data = _ask_rank(on_rank.shell.introspection.inspect, code, cursor_pos, detail_level)
        if data is None:
            return plain_inspect(code, cursor_pos, detail_level, *more, **kw)
        return {"status": "ok", "found": bool(data), "data": data, "metadata": {}}

    kernel.do_complete, kernel.do_inspect = do_complete, do_inspect


def uninstall(kernel: Any) -> None:
    for name in _WRAPPED:
        vars(kernel).pop(name, None)


def _ask_rank(
    function: Callable[Concatenate[str, int, P], R],
    code: str,
    cursor: int,
    *args: P.args,
    **kwargs: P.kwargs,
) -> R | None:
    """Rank 0's answer, or None if the cursor is not in code for the ranks or none can answer."""
    cluster = session.current()
    if not cluster or not routing.is_for_ranks(code):
        return None
    if header := re.match(r"\s*%%distributed.*", code):
        if cursor <= header.end():
            return None
        code = "#" * header.end() + code[header.end() :]  # the positions stay as they are
    try:
        return cluster.connection.ask_ranks(bind(function, code, cursor, *args, **kwargs), [0])[0]
    except Error:
        return None


def _complete_code(code: str, cursor: int) -> Matches | None:
    return _ask_rank(on_rank.shell.introspection.complete, code, cursor)


def _complete_option(code: str, cursor: int) -> Matches | None:
    line = code[:cursor].rpartition("\n")[2]
    if not (magic := re.match(r"\s*(%%distributed|%nbdist)\s", line)):
        return None
    from nbdist.notebook.commands import NOTEBOOK

    *before, word = re.split(r"\s+", line[magic.end() :].lstrip())
    if magic[1] == "%%distributed":
        known = _options_after(before, (*CELL_OPTIONS, *CLUSTER_OPTIONS))
    elif not before:
        known = list(NOTEBOOK.commands)
    elif before[0] in ("push", "pull") and not word.startswith("-"):
        return _complete_on_rank(word, cursor) if before[0] == "pull" else None
    elif command := NOTEBOOK.commands.get(before[0]):
        if command.expression and not (word.startswith("--") or before[-1].startswith("--")):
            return _complete_on_rank(word, cursor)
        known = _options_after(before, command.options)
    else:
        known = []
    matches = [(each, "keyword") for each in known if each.startswith(word)]
    return (cursor - len(word), cursor, matches) if matches else None


def _options_after(before: Sequence[str], options: Sequence[Option]) -> list[str]:
    """The choices of the option just typed, or else all options."""
    for each in options:
        if before and before[-1] == each.flag and each.metavar and each.bare is None:
            return [choice for choice in each.metavar.split("|") if choice.islower()]
    return [each.flag for each in options]


def _complete_on_rank(word: str, cursor: int) -> Matches | None:
    cell = f"%%distributed\n{word}"
    found = _complete_code(cell, len(cell))
    return (cursor - len(cell) + found[0], cursor, found[2]) if found else None
