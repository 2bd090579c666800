"""Gives a place among the user's variables a value, by its expression."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from nbdist.rank.saves import contents
from nbdist.rank.shell import interpreter


def setter(expression: str, value: Any, claims: dict[object, Any]) -> Callable[[], object] | None:
    """What gives it this plain value, if anything can. A container stays the one that it is.

    So do those inside it, unless `claims` has another value under their id.
    """
    with suppress(Exception):
        if not contents.is_plain(before := _evaluate(expression), contents.LARGEST_VALUE):
            return None
        if _is_refillable(before, value):
            claims[id(before)] = value
            return partial(_refill, before, value, claims)
        if type(before) is type(value) and before == value:
            return lambda: None
    with suppress(Exception):
        return partial(_binder(expression), value)
    return None


def _is_refillable(before: Any, value: Any) -> bool:
    return before is not value and type(before) is type(value) and hasattr(before, "clear")


def _refill(before: Any, value: Any, claims: dict[object, Any]) -> Any:
    old = dict(before if isinstance(before, dict) else enumerate(before))

    def kept(key: Any, new: Any) -> Any:
        if _is_refillable(each := old.get(key), new) and claims.setdefault(id(each), new) == new:
            return _refill(each, new, claims)
        return new

    before.clear()
    if isinstance(before, dict):
        before.update({key: kept(key, each) for key, each in value.items()})
    elif isinstance(before, list | deque):
        before.extend(kept(*each) for each in enumerate(value))
    else:
        before.update(value)
    return before


def bind(expression: str, value: Any) -> None:
    _binder(expression)(value)


def _binder(expression: str) -> Callable[[Any], object]:
    """Raises if there is no such place."""
    node: Any = ast.parse(expression, mode="eval").body
    if isinstance(node, ast.Name):
        return partial(interpreter.current().user_ns.__setitem__, node.id)
    owner = _evaluate(above := ast.unparse(node.value))
    if isinstance(node, ast.Attribute):
        return partial(vars(owner).__setitem__, node.attr)
    key = ast.literal_eval(node.slice)
    if not (isinstance(owner, dict) or (isinstance(owner, list | tuple) and key < len(owner))):
        raise LookupError(expression)
    if isinstance(owner, tuple):
        return partial(_bind_in_tuple, above, key)
    return partial(owner.__setitem__, key)


def _bind_in_tuple(expression: str, index: int, value: Any) -> None:
    items = list(before := _evaluate(expression))
    items[index] = value
    bind(expression, getattr(before, "_make", type(before))(items))


def _evaluate(expression: str) -> Any:
    return eval(expression, interpreter.current().user_ns)
