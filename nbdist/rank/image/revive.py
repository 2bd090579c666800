"""The functions that put live objects together again, as the pickles of `pickler` name them.

Saves hold those pickles. So no function here may be renamed, moved or given other parameters.
"""

from __future__ import annotations

import functools
import importlib
import io
import marshal
import pickle
import pkgutil
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbdist.identity import context
from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.image import transformers_private

# The groups that were made in place of those of a name and members.
stand_in_groups: weakref.WeakValueDictionary[tuple[str, tuple[int, ...]], dist.ProcessGroup]
stand_in_groups = weakref.WeakValueDictionary()


# The unpickler puts its own in place of these two.


def held(number: int) -> Any:
    """An object that has stayed in its process."""
    raise pickle.UnpicklingError("a part of it has stayed in another process")


def code(data: bytes) -> types.CodeType:
    return marshal.loads(data)  # type: ignore[no-any-return]


# Python's objects


def named(name: str) -> Any:
    return pkgutil.resolve_name(name)


def layers_of(function: Any) -> list[Any]:
    """From the innermost out, since another process may have more wrappers around it, or fewer."""
    layers = [function]
    while isinstance(layers[0], types.FunctionType) and "__wrapped__" in vars(layers[0]):
        layers.insert(0, vars(layers[0])["__wrapped__"])
    return layers


def inside(name: str, layer: int) -> Any:
    return layers_of(named(name))[layer]


def bare(kind: type) -> Any:
    return object.__new__(kind)


def set_attributes(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


def function(its_code: types.CodeType, module: str, closure: Any) -> Any:
    return types.FunctionType(its_code, vars(importlib.import_module(module)), closure=closure)


def set_slots(value: Any, slots: dict[str, Any]) -> None:
    for name, each in slots.items():
        setattr(value, name, each)


def set_class_state(value: Any, state: tuple[str, dict[type, dict[str, Any]]]) -> None:
    name, tables = state
    for kind, attributes in tables.items():
        getattr(kind, name).clear()
        getattr(kind, name).update(attributes)
    object.__setattr__(value, "__dict__", getattr(type(value), name))


def set_class(kind: type, state: tuple[Any, Any, list[str]]) -> None:
    """In the process that has defined it, it is the same class, and may have got more since."""
    setter, attributes, names = state
    for name in vars(kind).keys() - set(names):
        if not name.startswith("__"):
            delattr(kind, name)
    setter(kind, attributes)


def exception(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *arguments)


def set_in_module(value: Any, attributes: dict[str, Any]) -> None:
    """For a module of the user's, or one of its objects."""
    vars(value).update(attributes)


def register_model(model: Any) -> None:
    transformers_private.register(model)


def renew_ids(table: Any, objects: dict[int, Any]) -> None:
    """In a dict, a set or a list that holds the ids which these objects had."""
    new = {old: id(each) for old, each in objects.items()}
    keys = [new.get(key, key) if type(key) is int else key for key in table]
    contents = list(zip(keys, table.values(), strict=True)) if isinstance(table, dict) else keys
    table.clear()
    (table.extend if isinstance(table, list) else table.update)(contents)


def cached(its_function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(its_function)


def cell() -> types.CellType:
    return types.CellType()


def weak_reference(kind: Any, target: Any) -> Any:
    """A dead one, if it has no target."""
    return weakref.ref(set()) if target is None else kind(target)


def update(table: Any, items: Iterable[Any]) -> None:
    table.update(items)


def closed_file() -> io.IOBase:
    with io.StringIO() as file:
        return file


def array(memory: Any, writeable: bool, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    import numpy

    buffer = memory.numpy() if isinstance(memory, torch.Tensor) else memory
    kind = numpy.memmap if isinstance(memory, numpy.memmap) else numpy.ndarray
    made = numpy.ndarray.__new__(kind, shape, dtype, buffer, offset, strides)
    if isinstance(made, numpy.memmap):
        made.__array_finalize__(memory)
    made.flags.writeable = writeable
    return made


# torch's objects


def tensor(kind: type, data: torch.Tensor, requires_grad: bool) -> Any:
    if kind is torch.Tensor:
        return data.requires_grad_(requires_grad)
    return torch_private.make_subclass(kind, data, requires_grad)


def dtensor(kind: Any, local: torch.Tensor, spec: Any, requires_grad: bool) -> Any:
    return kind(local, spec, requires_grad=requires_grad)


def set_tensor(value: Any, state: tuple[dict[str, Any], dict[str, Any], Any]) -> None:
    attributes, slots, hooks = state
    vars(value).update(attributes)
    set_slots(value, slots)
    torch_private.set_gradient_hooks(value, hooks)


def note_replicated(parameter: torch.Tensor, members: tuple[int, ...]) -> None:
    counters.replicated[parameter] = members


def key_of(its_group: dist.ProcessGroup) -> tuple[str, tuple[int, ...], str]:
    """The default group has no name here."""
    name = "" if its_group is dist.group.WORLD else its_group.group_name
    return name, torch_private.members(its_group), str(dist.get_backend(its_group))


def view(base: torch.Tensor, shape: Any, stride: Any, offset: int) -> torch.Tensor:
    with torch.enable_grad():
        return base.as_strided(shape, stride, offset)


def find_group(name: str, members: tuple[int, ...], backend: str) -> dist.ProcessGroup | None:
    if not name:
        world = dist.group.WORLD
        return world if world and torch_private.members(world) == members else None
    live = torch_private.groups()
    if (stand_in := stand_in_groups.get((name, members))) in live:
        live = [stand_in]
    else:
        live = [each for each in live if each.group_name == name]
    alike = (each for each in live if torch_private.members(each) == members)
    return next((each for each in alike if dist.get_backend(each) == backend), None)


def group(name: str, members: tuple[int, ...], backend: str) -> dist.ProcessGroup:
    if (found := find_group(name, members, backend)) is None:
        raise pickle.UnpicklingError("its process group is not on this rank")
    return found


def own_device() -> torch.device:
    return context().device


def set_own_sampler(sampler: Any, attributes: dict[str, Any]) -> None:
    vars(sampler).update(attributes, rank=context().rank)


def set_mesh(mesh: Any, state: tuple[dict[str, Any], list[dist.ProcessGroup]]) -> None:
    torch_private.set_mesh_state(mesh, *state)


def set_composed(module: Any, state: tuple[dict[str, Any], Sequence[Any], Any]) -> None:
    attributes, *composable = state
    vars(module).update(attributes)
    torch_private.set_composable_state(module, *composable)


def set_optimizer(optimizer: Any, attributes: dict[str, Any]) -> None:
    """In a new process, this also lets the class's `step` run its hooks."""
    torch.optim.Optimizer.__setstate__(optimizer, attributes)


def start_ddp(model: Any, buckets: Sequence[Sequence[int]], apart: Sequence[Any]) -> None:
    """With the same buckets, its sums are taken in the same order.

    The gradients of the parameters `apart` stay outside the buckets, where they round differently.
    """
    gradients = [(parameter, parameter.grad) for parameter in apart]
    if model.device_ids:
        model.output_device = context().device.index
        model.device_ids = [model.output_device]
    syncs_buffers = model.require_forward_param_sync
    torch_private.ddp_start_over(model, buckets)
    model.require_forward_param_sync = syncs_buffers
    for parameter, gradient in gradients:
        parameter.grad = gradient


def stream(priority: int | None) -> Any:
    device = context().device
    if priority is None:
        return torch.cuda.default_stream(device)
    return torch.cuda.Stream(device, priority)


def event() -> Any:
    """One that nothing has to wait for, and that refuses to give a time."""
    return torch.cuda.Event(enable_timing=True)


def finished_work() -> Any:
    return torch_private.finished_work()


def compiled(compiler: Any, inner: Any) -> Any:
    return compiler(inner)
