"""Whether a thread could still begin a collective. While one could, its rank may yet join."""

from __future__ import annotations

import concurrent.futures.thread
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType

import torch.distributed as dist

from nbdist.rank import stacks
from nbdist.rank.tracebacks import is_machinery

_PLAIN = (type(None), bool, int, float, str, bytes, threading.Event, type(threading.Lock()))
_HARMLESS_MODULES = {"datetime", "logging", "math", "os", "psutil", "random", "subprocess", "time"}
_WAYS_OUT = {"eval", "exec", "globals", "get_ipython", "__import__"}
_MOST_VALUES = 1000


def may_communicate(frames: Sequence[FrameType], asleep: bool) -> bool:
    """No for progress bars, loggers, idle pool workers, and the user's simple monitors."""
    top = frames[-1].f_code
    about_to_work = top.co_filename in (threading.__file__, concurrent.futures.thread.__file__)
    if (about_to_work and not asleep) or top is threading.Thread.run.__code__:
        return True
    for frame in frames:
        is_timer = frame.f_code is threading.Timer.run.__code__
        if is_timer or "/torch/distributed/" in frame.f_code.co_filename:
            return True
        if not stacks.is_users(frame):
            if frame.f_globals.get("dist") is dist and not is_machinery(frame.f_code.co_filename):
                return True
        elif not _is_harmless([*frame.f_locals.values()], frame.f_code, frame.f_globals):
            return True
    return False


def _is_harmless(values: list[object], code: CodeType, names: Mapping[str, object]) -> bool:
    """Whether all that this code can reach is plain data, or modules that never communicate."""
    values += _reached(code, names)
    seen: set[int] = set()
    while values:
        value = values.pop()
        if id(value) in seen or type(value) in _PLAIN:
            continue
        seen.add(id(value))
        if len(seen) > _MOST_VALUES:
            return False
        if type(value) is ModuleType:
            if value.__name__ not in _HARMLESS_MODULES:
                return False
        elif type(value) is BuiltinFunctionType:
            if value.__module__ not in _HARMLESS_MODULES:
                return False
        elif type(value) is FunctionType and not value.__closure__:
            values += [value.__defaults__, *_reached(value.__code__, value.__globals__)]
        elif type(value) is tuple:
            values += value
        elif type(value) is not list or not value or any(type(v) not in _PLAIN for v in value):
            return False  # it may be, or be handed, a job that communicates
    return True


def _reached(code: CodeType, names: Mapping[str, object]) -> Iterator[object]:
    for name in code.co_names:
        if name in _WAYS_OUT or name.startswith("torch"):
            yield dist
        elif name in names:
            yield names[name]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _reached(constant, names)
