"""Whether the user's code could get to torch.distributed, by all that it names and holds."""

import dis
import gc
import io
import logging
import socket
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from multiprocessing.connection import Connection
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from IPython.core.interactiveshell import InteractiveShell

from nbdist.rank import sources

_PLAIN = (type(None), bool, int, float, str, bytes, threading.Event, type(threading.Lock()))
_HARMLESS_MODULES = {"asyncio", "datetime", "logging", "math", "os", "psutil", "random"}
_HARMLESS_MODULES |= {"subprocess", "time"}
_WAYS_OUT = {"eval", "exec", "globals", "get_ipython", "__import__", "import_module"}
# Each leads to all that the process has, as every Thread does by its hook for errors.
_DEAD_ENDS = (FrameType, InteractiveShell, logging.Logger, io.IOBase)
_MOST_VALUES = 5000


def from_frame(frame: FrameType) -> bool:
    """A cell shares its objects with all the others, so any of them may be handed a job.

    A module is judged by what its objects hold now. It may be a library that no installer recorded.
    """
    values = [*frame.f_locals.values(), *_named_by(frame.f_code, frame.f_globals)]
    return _leads_there(values, looks_inside=not sources.is_cell(frame.f_code.co_filename))


def from_values(values: Iterable[object]) -> bool:
    return _leads_there(list(values), looks_inside=True)


def _named_by(code: CodeType, names: Mapping[str, object]) -> Iterator[object]:
    for name in code.co_names:
        if name in _WAYS_OUT or name.startswith("torch"):
            yield dist
        elif name in names:
            yield names[name]
    yield from (sys.modules.get(name, dist) for name in _imported_by(code))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _named_by(constant, names)


@lru_cache(maxsize=1024)
def _imported_by(code: CodeType) -> tuple[str, ...]:
    names = (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
    return tuple(each for each in names if each.partition(".")[0] not in sys.stdlib_module_names)


def _leads_there(values: list[Any], looks_inside: bool) -> bool:
    seen: dict[int, object] = {}
    while values:
        value = values.pop()
        if id(value) in seen or type(value) in _PLAIN:
            continue
        seen[id(value)] = value
        further = _held_by(value) if looks_inside else _harmless_parts(value)
        if further is None or len(seen) > _MOST_VALUES:
            return True
        values += further
    return False


def _harmless_parts(value: Any) -> Iterable[object] | None:
    """None unless it is plain data, a plain function, or a module that never communicates."""
    kind = type(value)
    if kind in (ModuleType, BuiltinFunctionType):
        name = value.__name__ if kind is ModuleType else value.__module__
        return () if name in _HARMLESS_MODULES else None
    if kind is FunctionType and not value.__closure__:
        return [value.__defaults__, *_named_by(value.__code__, value.__globals__)]
    if kind is tuple or (kind is list and value and all(type(each) in _PLAIN for each in value)):
        return list(value)
    return None


def _held_by(value: Any) -> Iterable[object] | None:
    """None for whatever is torch's, or belongs to a library that uses torch. Not for a tensor."""
    kind = type(value)
    if kind is torch.Tensor or issubclass(kind, _DEAD_ENDS):
        return ()
    if issubclass(kind, (socket.socket, Connection)):  # another process may send a job
        return None
    if kind is FunctionType:
        own = [value.__defaults__, value.__kwdefaults__, value.__closure__]
        if sources.is_users(value.__code__.co_filename):
            return [*own, *_named_by(value.__code__, value.__globals__)]
        return None if _uses_torch(value.__globals__) else own
    if issubclass(kind, ModuleType):
        if _is_users(names := vars(value)):
            return [each for name, each in list(names.items()) if not name.startswith("__")]
        return None if _uses_torch(names) else ()
    if issubclass(kind, type) or kind is BuiltinFunctionType:
        names = getattr(sys.modules.get(str(value.__module__)), "__dict__", {})
        if kind is BuiltinFunctionType:
            return None if _uses_torch(names) else [value.__self__]
        if _is_users(names):
            return [*vars(value).values(), *value.__bases__]
        return None if _uses_torch(names) else ()
    return [kind, *gc.get_referents(value)]


def _is_users(module: Mapping[str, Any]) -> bool:
    return module.get("__name__") == "__main__" or sources.is_users(module.get("__file__") or "<")


def _uses_torch(module: Mapping[str, Any]) -> bool:
    if str(module.get("__name__")).partition(".")[0] == "torch":
        return True
    return any(each is torch or each is dist for each in list(module.values()))
