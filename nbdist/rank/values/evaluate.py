"""The value of an expression on a rank."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from nbdist.rank.image import ambient
from nbdist.rank.shell import interpreter


@contextlib.contextmanager
def evaluate(expression: str) -> Iterator[Any]:
    """In the rank's variables. Afterwards the random states are as they were before it."""
    before = ambient.read()
    try:
        yield value_of(expression, interpreter.current().user_ns)
    finally:
        ambient.restore(before)


def value_of(expression: str, names: Mapping[str, Any]) -> Any:
    """The names are globals, so that comprehensions see them, and a copy, which `:=` binds in."""
    return eval(compile(expression, "<expression>", "eval", dont_inherit=True), dict(names))
