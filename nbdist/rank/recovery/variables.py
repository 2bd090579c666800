"""Finds the models and optimizers among a rank's variables."""

from __future__ import annotations

import functools
import itertools
import re
import types
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, DistributedSampler

from nbdist.protocol.replicas import KEY
from nbdist.rank.c10d import torch_private
from nbdist.rank.recovery import live
from nbdist.rank.shell import interpreter
from nbdist.rank.summaries.kinds import is_sharded, is_zero, parameters_of

_KINDS = (torch.nn.Module, torch.optim.Optimizer, LRScheduler)
_WIDEST_SEARCH = 64  # entries of a list or a dict that are looked at for models
_DEEPEST_SEARCH = 5
_LONGEST_SEARCH = 2000  # objects that are looked into, besides the variables themselves
_LEAVES = frozenset(
    {int, float, str, bytes, bool, type(None), torch.Tensor, torch.nn.Parameter, types.ModuleType}
)
_MODULES_OWN = frozenset(vars(torch.nn.Module()))

_avoided: Collection[str] = ()


def tied_to_groups() -> list[str]:
    """The variables that are of no use in a world of another size."""
    kinds = (DistributedDataParallel, dist.ProcessGroup, DeviceMesh, DistributedSampler)

    def is_tied(value: Any) -> bool:
        if issubclass(type(value), kinds) or is_sharded(value):
            return True
        if issubclass(type(value), DataLoader):
            return is_tied(value.sampler)
        is_model = issubclass(type(value), (torch.nn.Module, torch.optim.Optimizer))
        return is_model and any(map(is_sharded, parameters_of(value)))

    return [name for name, value in _variables() if is_tied(value)]


def _variables() -> list[tuple[str, Any]]:
    shell = interpreter.current()
    found = [
        (name, value)
        for name, value in list(shell.user_ns.items())
        if name.strip("_") and not name.startswith("__") and name not in shell.user_ns_hidden
    ]
    return sorted(found, key=lambda each: each[0].startswith("_"))


def named_models(also: tuple[type, ...] = ()) -> dict[str, Any]:
    """The modules, optimizers and schedulers within reach, each by its shortest expression.

    The search runs none of the user's code, and does not list a module's own layers.
    """
    return _search(_KINDS + also, _avoided)[0]


def aliases() -> list[list[str]]:
    """For each of those and each object on the way to one, all its expressions."""
    found, names = _search((*_KINDS, torch.amp.GradScaler), ())
    ways = {name[: end.start()] for name in found for end in re.finditer(r"[.\[]|$", name)}
    return [each for each in names.values() if each[0] in ways]


def avoid(names: Collection[str]) -> None:
    """Name no model by these variables, which do not mean the same on all ranks."""
    global _avoided
    _avoided = names


def _search(
    kinds: tuple[type, ...], avoided: Collection[str]
) -> tuple[dict[str, Any], dict[int, list[str]]]:
    found = {}
    waiting: deque[tuple[str, Any, int, Collection[int]]]
    waiting = deque((name, value, 1, ()) for name, value in _variables() if name not in avoided)
    names: dict[int, list[str]] = {}
    patience = len(waiting) + _LONGEST_SEARCH
    while waiting:
        name, value, depth, wrapped = waiting.popleft()
        if type(value) in _LEAVES or id(value) in wrapped:
            continue
        names.setdefault(id(value), []).append(name)
        if len(names[id(value)]) > 1:
            continue
        if issubclass(type(value), kinds) and not _is_hollow(value):
            found[name] = value
            # Other attributes lead to what it has compiled too, and in a copy by other ways.
            if issubclass(type(value), live.classes(torch_private.COMPILED)):
                wrapped = set(map(id, value.children()))
        if depth < _DEEPEST_SEARCH and len(names) < patience and not is_zero(value):
            held = (each for each in _held(value) if type(each[1]) not in _LEAVES)
            waiting += [(name + step, each, depth + 1, wrapped) for step, each in held]
    return found, names


def _is_hollow(value: Any) -> bool:
    """Accelerate and Lightning wrap an optimizer in another, which passes everything on."""
    if issubclass(type(value), torch.nn.Module):  # one that has not called super().__init__()
        return _MODULES_OWN.isdisjoint(vars(value))
    if issubclass(type(value), torch.optim.Optimizer):
        wraps = (issubclass(type(each), torch.optim.Optimizer) for each in vars(value).values())
        return not is_zero(value) and ("param_groups" not in vars(value) or any(wraps))
    return issubclass(type(value), LRScheduler) and "optimizer" not in vars(value)


def _held(value: Any) -> Iterable[tuple[str, Any]]:
    """What a value holds, each with what must be added to its expression."""
    kind = type(value)
    if issubclass(kind, list | tuple):
        entries = (list if issubclass(kind, list) else tuple).__iter__(value)
        return _entries(enumerate(entries))
    if issubclass(kind, dict):
        return _entries(dict.items(value))
    if kind is types.FunctionType:
        return _enclosed(value)
    if kind is types.MethodType:
        return [(".__self__", value.__self__)]
    if kind is functools.partial:
        return [(f".{name}", getattr(value, name)) for name in ("func", "args", "keywords")]
    if issubclass(kind, type) and type.__getattribute__(value, "__module__") != "__main__":
        return ()
    try:
        attributes = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        attributes = {}
    for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
        if type(slot) is types.MemberDescriptorType:
            with suppress(AttributeError):
                attributes[name] = slot.__get__(value)
    skipped = _MODULES_OWN if issubclass(kind, torch.nn.Module) else ()
    if issubclass(kind, torch.optim.Optimizer):
        skipped = frozenset({"state", "param_groups"})
    names = (name for name in attributes if type(name) is str and name.isidentifier())
    wanted = itertools.islice((name for name in names if name not in skipped), 4 * _WIDEST_SEARCH)
    return [(f".{name}", attributes[name]) for name in wanted]


def _entries(pairs: Iterable[tuple[Any, Any]]) -> list[tuple[str, Any]]:
    some = list(itertools.islice(pairs, _WIDEST_SEARCH + 1))
    if len(some) > _WIDEST_SEARCH:  # data, most likely, which would use up the search
        some = [pair for pair in some if issubclass(type(pair[1]), _KINDS)]
    held = (pair for pair in some if type(pair[1]) not in _LEAVES)
    return [(f"[{key!r}]", each) for key, each in held if _can_be_typed(key)]


def _enclosed(function: types.FunctionType) -> list[tuple[str, Any]]:
    held = [(".__defaults__", function.__defaults__)]
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # not assigned yet
            held.append((f".__closure__[{index}].cell_contents", cell.cell_contents))
    return held


def _can_be_typed(key: object) -> bool:
    return (type(key) is int and key >= 0) or (type(key) is str and bool(re.fullmatch(KEY, key)))
