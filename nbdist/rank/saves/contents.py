"""The tensors and plain values in a user's containers and objects, and setting them in place."""

from __future__ import annotations

import ast
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Sampler

from nbdist.rank.c10d import torch_private
from nbdist.rank.image import python_objects
from nbdist.rank.shell import interpreter

LARGEST_VALUE = 2**20  # items
_DEEPEST, _WIDEST = 4, 4096
_WIDEST_OF_ANYTHING = 128  # more entries are data, of which only tensors are looked at
_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_OPAQUE: tuple[type, ...] = (
    Module,
    Optimizer,
    LRScheduler,
    torch.amp.GradScaler,
    type,
    types.FunctionType,
)
_OPAQUE += (Sampler, DataLoader)  # their numbers are for one number of ranks


def is_builtin(value: Any, most: int = 1000, depth: int = 4) -> bool:
    """Whether it is small, and any Python can unpickle it."""
    if type(value) in (list, tuple, dict) and depth and len(value) <= most:
        held = [*value, *value.values()] if type(value) is dict else value
        return all(is_builtin(each, most // len(value), depth - 1) for each in held)
    return type(value) in _ATOMS and not (isinstance(value, str | bytes) and len(value) > 2**16)


def walk(expression: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """It, and what a user has put into it. It runs no code of theirs, and enters no model."""
    yield expression, value
    kind, held = type(value), {}
    if depth == _DEEPEST or issubclass(kind, (torch.Tensor, *_OPAQUE)) or is_builtin(value):
        return
    if issubclass(kind, list | tuple) and len(value) <= _WIDEST:
        held = {f"[{i}]": each for i, each in enumerate(value)}
    elif issubclass(kind, dict) and len(value) <= _WIDEST:
        held = {f"[{key!r}]": each for key, each in dict.items(value) if type(key) in (int, str)}
    elif _is_users(kind):
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            held = {f".{key}": e for key, e in attributes.items() if str(key).isidentifier()}
    for step, each in held.items():
        if len(held) <= _WIDEST_OF_ANYTHING or issubclass(type(each), torch.Tensor):
            yield from walk(expression + step, each, depth + 1)


def _is_users(kind: type) -> bool:
    """Or a library's that has state, as a scheduler or an average of weights may."""
    is_bag = kind.__name__ in ("SimpleNamespace", "Namespace")
    return is_bag or hasattr(kind, "load_state_dict") or python_objects.is_users(kind)


def identity(value: Any) -> object:
    """Equal for two if a change to one is a change to the other. None if it cannot change."""
    if issubclass(type(value), torch.Tensor):
        with suppress(Exception):  # not every tensor has a storage
            storage = torch_private.local(value).untyped_storage()
            return (storage.device, storage.data_ptr()) if storage.nbytes() else id(value)
    is_mutable = issubclass(type(value), list | dict) or _is_users(type(value))
    return id(value) if is_mutable and not issubclass(type(value), _OPAQUE) else None


def held_by(holder: Any) -> set[object]:
    """The identities of what a model, an optimizer or a scheduler refers to."""
    held: list[Any]
    if isinstance(holder, Module):
        held = [*holder.parameters(), *holder.buffers()]
        owners = [*holder.modules()]
    else:
        held, owners = [*getattr(holder, "param_groups", ())], [holder]
        held += [value for group in held for value in group.values()]
    held += [e for owner in owners for name, e in vars(owner).items() if name[:1] != "_"]
    return {identity(each) for each in held if type(each) not in _ATOMS} - {None}


def setter(expression: str, value: Any) -> Callable[[], object] | None:
    """What gives it this value, if anything can. A list or a dict stays the one that it is."""
    names, node = interpreter.current().user_ns, ast.parse(expression, mode="eval").body
    with suppress(Exception):
        if not is_builtin(before := eval(expression, names), LARGEST_VALUE):
            return None
        if type(before) is type(value) is list:
            return partial(before.__setitem__, slice(None), value)
        if type(before) is type(value) is dict:
            return partial(_refill, before, value)
        if type(before) is type(value) and before == value:
            return lambda: None
    with suppress(Exception):
        if isinstance(node, ast.Attribute):
            return partial(vars(eval(ast.unparse(node.value), names)).__setitem__, node.attr, value)
        if isinstance(node, ast.Subscript):
            owner, key = eval(ast.unparse(node.value), names), ast.literal_eval(node.slice)
            if isinstance(owner, dict) or (isinstance(owner, list) and key < len(owner)):
                return partial(owner.__setitem__, key, value)
    return None


def _refill(before: dict[Any, Any], value: dict[Any, Any]) -> None:
    before.clear()
    before.update(value)


def describe_change(before: Any, after: Any) -> str:
    """Of a number or a word, which may have been computed for these ranks."""
    are_short = all(
        type(e) in (bool, int, float, str) and len(repr(e)) < 30 for e in (before, after)
    )
    return f"{before!r} → {after!r}" if are_short and before != after else ""
