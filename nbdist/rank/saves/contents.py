"""The tensors and plain values in a user's containers and objects."""

from __future__ import annotations

import enum
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Sampler

from nbdist.rank.c10d import torch_private
from nbdist.rank.image import python_objects

LARGEST_VALUE = 2**20  # items
_DEEPEST, _WIDEST = 4, 4096
_WIDEST_OF_ANYTHING = 128  # more entries are data, of which only tensors are looked at
_LONGEST_SETTING = 8  # items; a longer list is a history
_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS: tuple[Any, ...] = (list, tuple, dict, set, frozenset, deque)
_CONTAINERS += (OrderedDict, defaultdict, Counter)
_OPAQUE: tuple[type, ...] = (
    Module,
    Optimizer,
    LRScheduler,
    torch.amp.GradScaler,
    enum.Enum,
    type,
    types.FunctionType,
)
_OPAQUE += (Sampler, DataLoader)  # their numbers are for one number of ranks


def is_builtin(value: Any, most: int = 1000, depth: int = 4) -> bool:
    """Whether it is small, and any Python can unpickle it."""
    return _is_made_of(value, (list, tuple, dict), _ATOMS, most, depth)


def is_plain(value: Any, most: int) -> bool:
    """Whether it is a builtin one, but for NumPy's numbers and Python's other containers."""
    numbers = getattr(sys.modules.get("numpy"), "ScalarType", ())
    return _is_made_of(value, _CONTAINERS, {*_ATOMS, *numbers} - {memoryview}, most, _DEEPEST)


def _is_made_of(
    value: Any, containers: Collection[type], atoms: Collection[type], most: int, depth: int
) -> bool:
    if type(value) in containers and depth and len(value) <= most:
        if getattr(value, "default_factory", None) not in (None, int, float, *_CONTAINERS):
            return False
        held = [*value, *value.values()] if isinstance(value, dict) else value
        return all(_is_made_of(e, containers, atoms, most // len(value), depth - 1) for e in held)
    return type(value) in atoms and not (isinstance(value, str | bytes) and len(value) > 2**16)


def is_tensor(value: Any) -> bool:
    """`isinstance` would ask a proxy, which may raise."""
    return issubclass(type(value), torch.Tensor)


def is_atom(value: Any) -> bool:
    return type(value) in _ATOMS


def walk(expression: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """It, and what a user has put into it. It runs no code of theirs, and enters no model."""
    yield expression, value
    held = {} if depth == _DEEPEST or is_builtin(value) else inside(value)
    for step, each in held.items():
        if len(held) <= _WIDEST_OF_ANYTHING or is_tensor(each):
            yield from walk(expression + step, each, depth + 1)


def inside(value: Any) -> dict[str, Any]:
    """Each by what must be added to the expression."""
    kind = type(value)
    if issubclass(kind, (torch.Tensor, *_OPAQUE)):
        return {}
    if issubclass(kind, list | tuple) and len(value) <= _WIDEST:
        return {f"[{i}]": each for i, each in enumerate(value)}
    if issubclass(kind, dict) and len(value) <= _WIDEST:
        return {f"[{key!r}]": each for key, each in dict.items(value) if type(key) in (int, str)}
    if _is_users(kind):
        with suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            return {f".{key}": e for key, e in attributes.items() if str(key).isidentifier()}
    return {}


def has_more(expression: str, value: Any, walked: Collection[str]) -> bool:
    """Whether it has data or a random state that a walk has not come to."""
    kind, held = type(value), inside(value)
    if issubclass(kind, enum.Enum) or (vars(kind).get("__slots__") and _is_users(kind)):
        return True
    if base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
        size = base.__len__(value)
    else:
        size = len(held) + (kind.__name__ in ("ndarray", "Generator", "Random", "RandomState"))
    return bool(sum(expression + step in walked for step in held) < size)


def _is_users(kind: type) -> bool:
    """Or a library's that has state, as a scheduler or an average of weights may."""
    is_bag = kind.__name__ in ("SimpleNamespace", "Namespace")
    return is_bag or hasattr(kind, "load_state_dict") or python_objects.is_users(kind)


def identity(value: Any) -> object:
    """Equal for two if a change to one is a change to the other. None if it cannot change."""
    if is_tensor(value):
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


def changes(expression: str, before: Any, after: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    """The numbers and words that differ, which may have been computed for these ranks."""
    if all(type(e) in (bool, int, float, str) and len(repr(e)) < 30 for e in (before, after)):
        if before != after:
            yield expression, f"{before!r} → {after!r}"
    elif depth < _DEEPEST and (old := inside(before)):
        most = _LONGEST_SETTING if issubclass(type(after), list | tuple) else _WIDEST_OF_ANYTHING
        if len(new := inside(after)) <= most:
            for step in (each for each in new if each in old):
                yield from changes(expression + step, old[step], new[step], depth + 1)
