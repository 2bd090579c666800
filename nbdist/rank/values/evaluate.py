"""The value of an expression on a rank."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from types import FrameType
from typing import Any

from nbdist.rank import call_stack
from nbdist.rank.c10d import torch_private
from nbdist.rank.image import ambient
from nbdist.rank.shell import interpreter

_FILE = "<expression>"


class evaluate:
    """Gives the value in the rank's variables, and afterwards puts the random states back.

    `guard` is entered around the expression alone.
    """

    def __init__(self, expression: str, guard: AbstractContextManager[None] | None = None) -> None:
        self._expression, self._guard = expression, guard or nullcontext()

    def __enter__(self) -> Any:
        self._before = ambient.read()
        try:
            with torch_private.default_device() or nullcontext(), self._guard:  # as in a cell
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
