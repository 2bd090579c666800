"""Holds a request against its function's annotations, so that a bad one has changed nothing."""

import dataclasses
import functools
import inspect
import pkgutil
import types
import typing
from collections.abc import Sequence
from typing import Any

from nbdist.errors import ClusterError
from nbdist.protocol.rpc import Call


def check(call: Call[Any], *first: object) -> None:
    """`first` are the arguments that the head supplies."""
    try:
        signature = _signature(call.function)
        for name, value in signature.bind(*first, *call.args, **call.kwargs).arguments.items():
            if not fits(value, signature.parameters[name].annotation):
                raise TypeError(f"{name} cannot be this {type(value).__name__}")
    except (AttributeError, ImportError, NameError, TypeError, ValueError) as error:
        raise ClusterError(f"The head has refused a call of {call.function}: {error}.") from None


@functools.lru_cache
def _signature(name: str) -> inspect.Signature:
    function = pkgutil.resolve_name(name)
    if not inspect.iscoroutinefunction(function):
        raise TypeError("it is not an async function")
    return inspect.signature(function, eval_str=True)


@functools.cache
def _parts(hint: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Its class, the hints in its brackets, and those of a dataclass's fields."""
    kind: Any = typing.get_origin(hint) or hint or types.NoneType
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    hints = typing.get_type_hints(kind) if fields else {}
    return kind, typing.get_args(hint), {each.name: hints[each.name] for each in fields}


def fits(value: Any, hint: Any) -> bool:
    kind, inner, fields = _parts(hint)
    if kind in (Any, inspect.Parameter.empty):
        return True
    if kind in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in inner)
    if kind in (list, tuple, Sequence):
        return isinstance(value, list | tuple) and all(
            any(fits(item, each) for each in inner if each is not ...) for item in value
        )
    if not isinstance(value, (int, float) if kind is float else kind):
        return False
    return not fields or all(fits(getattr(value, name), each) for name, each in fields.items())
