"""How Python's own objects are taken apart, where pickle would refuse them or get them wrong."""

from __future__ import annotations

import functools
import inspect
import io
import marshal
import mmap
import socket
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch

from nbdist.rank import sources
from nbdist.rank.image import revive
from nbdist.transfer import storages

Reduced = tuple[Any, ...]

_FUNCTION_SLOTS = ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "annotations")
_CACHED_FUNCTION = type(functools.cache(int))
_WEAK_TABLES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_STEADY_MARSHAL = 2  # later versions give other bytes as reference counts change
_LARGE_ARRAY = 2**16  # bytes, from which one is kept beside the pickle


class Unkeepable(Exception):
    """Its text says what the object is, as in "an open file"."""


def with_state(make: Any, arguments: tuple[Any, ...], setter: Any, state: Any) -> Reduced:
    """The object exists before its state is read, so that may refer back to it."""
    return make, arguments, state, None, None, setter


def by_attributes(value: Any, state: Any, setter: Any = revive.set_attributes) -> Reduced:
    return with_state(revive.bare, (type(value),), setter, state)


def is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (isinstance(file, str) and sources.is_users(file))


def reduce_function(function: Any) -> Any:
    """It keeps its module's globals, and shares its closure's cells. None if it has no module."""
    # An optimizer's class gets its hooked `step` only when a process first makes one.
    if function.__module__ != "__main__" and not vars(function).get("hooked"):
        found: Any = sys.modules.get(function.__module__)
        for part in function.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is function:
            return NotImplemented
        for layer, each in enumerate(revive.layers_of(found)):
            if each is function:
                return revive.inside, (f"{function.__module__}:{function.__qualname__}", layer)
    module = function.__globals__.get("__name__")
    if getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
        return None
    slots = {f"__{name}__": getattr(function, f"__{name}__") for name in _FUNCTION_SLOTS}
    arguments = function.__code__, module, function.__closure__
    return with_state(
        revive.function, arguments, revive.set_slots, {**slots, "__dict__": vars(function)}
    )


def with_class_names(kind: type, reduced: Any) -> Any:
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    make, arguments, state, _, _, setter = reduced
    return with_state(make, arguments, revive.set_class, (setter, state, list(vars(kind))))


def reduce_other(value: Any) -> Reduced | None:
    """None leaves it to its own way of pickling. Raises Unkeepable."""
    kind = type(value)
    if kind is types.CodeType:  # cloudpickle would forget its file
        return revive.code, (marshal.dumps(value, _STEADY_MARSHAL),)
    if kind is types.CellType:
        try:
            contents = {"cell_contents": value.cell_contents}
        except ValueError:  # not assigned yet
            contents = {}
        return with_state(revive.cell, (), revive.set_slots, contents)
    if kind is weakref.ref or kind is weakref.WeakMethod:
        return revive.weak_reference, (kind, value())
    if kind in weakref.ProxyTypes:
        return weakref.proxy, (value.__repr__.__self__,)
    if kind in _WEAK_TABLES:
        return with_state(kind, (), revive.update, list(value.items()))
    if kind is functools.cached_property:
        return with_state(kind, (value.func,), revive.set_slots, {"attrname": value.attrname})
    if kind is _CACHED_FUNCTION and (value.__module__ == "__main__" or "<" in value.__qualname__):
        return revive.cached, (value.__wrapped__, value.cache_parameters())
    if (
        issubclass(kind, BaseException)
        and kind.__reduce__ is BaseException.__reduce__
        and is_users(kind)
    ):
        return with_state(revive.exception, (kind, value.args), revive.set_attributes, vars(value))
    if (numpy := sys.modules.get("numpy")) and kind in (numpy.ndarray, numpy.memmap):
        return _reduce_array(value, numpy)
    return _reduce_resource(value, kind)


def _reduce_resource(value: Any, kind: type) -> Reduced | None:
    """Those that are done with, as after a `with` or a loop, are no loss."""
    if issubclass(kind, io.IOBase):
        if value is sys.stdout or value is sys.stderr:
            return revive.named, ("sys:stdout" if value is sys.stdout else "sys:stderr",)
        if value.closed:
            return revive.closed_file, ()
        if kind not in (io.BytesIO, io.StringIO):
            raise Unkeepable("an open file")
        return None
    if kind is types.GeneratorType and inspect.getgeneratorstate(value) == inspect.GEN_CLOSED:
        return iter, ((),)
    if (bars := sys.modules.get("tqdm.std")) and issubclass(kind, bars.tqdm) and value.disable:
        return functools.partial(bars.tqdm, disable=True, total=value.total, initial=value.n), ()
    if issubclass(kind, threading.Thread):
        raise Unkeepable("a thread")
    if issubclass(kind, socket.socket):
        raise Unkeepable("a socket")
    # A copy would go on using what the original gives up when it ends.
    if issubclass(kind, Connection | weakref.finalize):
        raise Unkeepable(describe(value))
    return None


def mended(value: Any, reduced: Any) -> Any:
    """An object's own way, but for wrappers and attribute dicts, whose state pickle cannot set."""
    kind = type(value)
    if isinstance(reduced, str) and getattr(value, "__module__", "") == "__main__":
        raise Unkeepable(describe(value))  # it is pickled as the variable that it is
    if isinstance(reduced, str) or not 2 < len(reduced) < 6 or hasattr(kind, "__setstate__"):
        return reduced
    make, arguments, state, entries, items = (*reduced, None, None)[:5]
    if issubclass(kind, dict) and kind.__dictoffset__ and vars(value) is value:
        return make, arguments, {"__dict__": value}, entries, items, revive.set_slots
    if hasattr(kind, "__getattr__") and type(state) is dict:
        return make, arguments, state, entries, items, revive.set_attributes
    return reduced


def describe(value: Any) -> str:
    if issubclass(type(value), Iterator):
        return "a live iterator"
    name = type(value).__name__.lstrip("_")
    return f"{'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"


def _reduce_array(array: Any, numpy: Any) -> Reduced | None:
    """As a place in the memory that it shares with other arrays, and with tensors."""
    root = array
    while type(root.base) in (numpy.ndarray, numpy.memmap):
        root = root.base
    if array.dtype.hasobject or not array.size:
        return None
    memory, start = root, root.ctypes.data
    if type(root.base) is torch.Tensor:
        memory = storages.as_tensor(root.base.untyped_storage())
        start = memory.data_ptr()
    elif not (root.flags.c_contiguous or root.flags.f_contiguous):
        return None
    elif isinstance(root.base, mmap.mmap) and getattr(root, "mode", "c") != "c" and root.filename:
        if array is root:  # its file has the data, which may be far larger than the memory
            mode, order = "r" if root.mode == "r" else "r+", "C" if root.flags.c_contiguous else "F"
            return numpy.memmap, (root.filename, root.dtype, mode, root.offset, root.shape, order)
    elif root.nbytes >= _LARGE_ARRAY and root.flags.writeable:
        memory = torch.from_numpy(numpy.ndarray(root.nbytes, numpy.uint8, root))
    elif array is root or type(root) is not numpy.ndarray:
        return None
    layout = array.shape, array.dtype, array.ctypes.data - start, array.strides
    return revive.array, (memory, array.flags.writeable, *layout)


def module_variables(module: str) -> dict[int, str]:
    """By id, the names of a module's own objects, such as `os.environ` or a hidden generator."""
    found = {} if module == "__main__" else getattr(sys.modules.get(module), "__dict__", {})
    return {id(value): f"{module}:{name}" for name, value in list(found.items())}


def users_module_tables() -> Iterator[tuple[str, str, Any]]:
    """The dicts, lists and sets of the user's own modules, each with its module and its name."""
    for module_name, module in list(sys.modules.items()):
        names = vars(module) if type(module) is types.ModuleType else {}
        file = names.get("__file__")
        if isinstance(file, str) and "-packages/" not in file and sources.is_users(file):
            for name, value in list(names.items()) if module_name != "__main__" else ():
                if issubclass(type(value), dict | list | set) and not name.startswith("__"):
                    yield module_name, name, value


def reduce_module_variable(value: Any, name: str) -> Reduced:
    """A library's stays as it is. One of the user's, such as a config, gets its attributes back."""
    if is_users(type(value)) and type(getattr(value, "__dict__", None)) is dict:
        return with_state(revive.named, (name,), revive.set_in_module, vars(value))
    return revive.named, (name,)


def reduce_class_state(value: Any) -> Reduced | None:
    """For one whose attributes are a table of its class, as Accelerate's state is.

    It takes along its module's other such tables, which no variable need lead to.
    """
    kind = type(value)
    if kind.__dictoffset__ and not issubclass(kind, type | torch.Tensor):
        own = object.__getattribute__(value, "__dict__")
        for name in (name for name, each in vars(kind).items() if each is own):
            beside = getattr(sys.modules.get(kind.__module__), "__dict__", {}).values()
            classes = [kind, *(e for e in beside if issubclass(type(e), type) and name in vars(e))]
            tables = {each: dict(vars(each)[name]) for each in classes}
            return by_attributes(value, (name, tables), revive.set_class_state)
    return None
