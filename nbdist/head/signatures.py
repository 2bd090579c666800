"""Holds a request against its function's annotations, so that a bad one has changed nothing."""

from __future__ import annotations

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
            if not _fits(value, signature.parameters[name].annotation):
                raise TypeError(f"{name} cannot be this {type(value).__name__}")
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        raise ClusterError(f"The head has refused a call of {call.function}: {error}.") from None


@functools.lru_cache
def _signature(name: str) -> inspect.Signature:
    function = pkgutil.resolve_name(name)
    if not inspect.iscoroutinefunction(function):
        raise TypeError("it is not an async function")
    return inspect.signature(function, eval_str=True)


def _fits(value: object, hint: Any) -> bool:
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (typing.Union, types.UnionType):
        return any(_fits(value, each) for each in inner)
    if kind in (list, Sequence):
        return isinstance(value, list | tuple) and all(_fits(each, inner[0]) for each in value)
    if kind in (Any, inspect.Parameter.empty):
        return True
    return isinstance(value, (int, float) if kind is float else kind or types.NoneType)
