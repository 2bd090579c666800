"""The value of an expression on a rank."""

import contextlib
from collections.abc import Mapping
from types import FrameType
from typing import Any

from nbdist.rank import call_stack
from nbdist.rank.image import ambient
from nbdist.rank.shell import interpreter
from nbdist.rank.values.alone import alone

_FILE = "<expression>"


class evaluate:
    """Gives the value in the rank's variables, and afterwards puts the random states back.

    `by_itself` raises Refused before anything that the other ranks would have to take part in.
    """

    def __init__(self, expression: str, by_itself: bool = False) -> None:
        self._expression, self._by_itself = expression, by_itself

    def __enter__(self) -> Any:
        self._before = ambient.read()
        try:
            with alone() if self._by_itself else contextlib.nullcontext():
                return value_of(self._expression, interpreter.current().user_ns)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        ambient.restore(self._before)


def is_users(frame: FrameType) -> bool:
    return frame.f_code.co_filename == _FILE or call_stack.is_users(frame)


def value_of(expression: str, names: Mapping[str, Any]) -> Any:
    """The names are globals, so that comprehensions see them, and a copy, which `:=` binds in."""
    return eval(compile(expression, _FILE, "eval", dont_inherit=True), dict(names))
