"""What the notebook's editor wants to know about a rank's names."""

from typing import Any

from IPython.core.completer import provisionalcompleter, rectify_completions
from IPython.utils.tokenutil import token_at_cursor

from nbdist.rank.shell import interpreter

_MOST_MATCHES = 500


def complete(code: str, cursor: int) -> tuple[int, int, list[tuple[str, str]]]:
    """The start and end of what is replaced, and each match with its type."""
    completer = interpreter.current().Completer
    completer.use_jedi = False  # the objects are live, and jedi takes seconds to read torch
    with provisionalcompleter():
        found = list(rectify_completions(code, completer.completions(code, cursor)))
    start, end = (found[0].start, found[0].end) if found else (cursor, cursor)
    return start, end, [(each.text, each.type or "") for each in found[:_MOST_MATCHES]]


def inspect(code: str, cursor: int, detail_level: int) -> dict[str, Any]:
    """The help on the name at the cursor, by MIME type; empty if there is no such name."""
    try:
        bundle = interpreter.current().object_inspect_mime(
            token_at_cursor(code, cursor), detail_level
        )
    except KeyError:
        return {}
    return {"text/plain": bundle["text/plain"]}


def has(name: str) -> bool:
    return name in interpreter.current().user_ns
