"""What a rank has that an automatic save or a release must reckon with."""

import asyncio
import contextlib
import os
import sys
import threading
import types
import uuid
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from nbdist.protocol.belongings import Belongings, Surroundings
from nbdist.rank import call_stack, environment
from nbdist.rank.recovery import namespace, variables
from nbdist.rank.summaries.kinds import is_sharded

_HELPERS = ("from multiprocessing.", ".resource_tracker ", os.path.dirname(torch.__file__) + os.sep)
_DEEPEST = 4
_MOST_LOOKS = 100_000  # in all, since the walk takes its time from the running cell
_SHARES = 4

_first_folder = ""
_tokens: Any = WeakIdKeyDictionary()  # by model


def settle_in() -> None:
    """Before any cell."""
    global _first_folder
    _first_folder = _folder()


def survey() -> Belongings:
    """On the side thread, between cells."""
    environ = {
        name: os.environ.get(name)
        for name in {*os.environ, *environment.started}
        if os.environ.get(name) != environment.started.get(name)
    }
    folder = _folder() if _folder() != _first_folder else ""
    around = Surroundings(folder or None, environ)
    at_work = (*_at_work(), *_programs())
    return Belongings(namespace.names(), _models(), at_work, dist.is_initialized(), around)


def _models() -> dict[str, str]:
    found = variables.named_models() | namespace.users()
    modules = {name: e for name, e in found.items() if issubclass(type(e), torch.nn.Module)}
    parts: set[int] = set()
    for module in modules.values():
        with contextlib.suppress(Exception):  # one whose __init__ has failed
            parts.update(id(each) for each in module.modules() if each is not module)
    whole, origins = {n for n, e in modules.items() if id(e) not in parts}, namespace.origins()
    bound = {name: origins.get(name, "") for name in whole if name.isidentifier()}
    # No cell binds `trainer.model`, so only the object itself tells whether it is a new one.
    held = (same for same in variables.aliases() if not all(map(str.isidentifier, same)))
    models = (modules[name] for same in held for name in whole.intersection(same))
    return bound | {_tokens.setdefault(each, uuid.uuid4().hex): "" for each in models}


def move_into(around: Surroundings) -> str:
    """Gives what could not be done."""
    for name, value in around.environ.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    try:
        os.chdir(around.folder or ".")
    except OSError as error:
        return f"Cannot go back to the working folder {around.folder}: {error.strerror}."
    return ""


def rough_size(world_size: int) -> int:
    """On the side thread, during a cell too: this rank's share of the tensors in plain sight."""
    level, seen = list(namespace.users().values()), set()
    arrays = getattr(sys.modules.get("numpy"), "ndarray", ())
    has_ddp = any(issubclass(type(each), DistributedDataParallel) for each in level)
    total, looks = 0, _MOST_LOOKS
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for value in sorted(level, key=lambda each: type(each) in (list, tuple)):
            if id(value) in seen:
                continue
            seen.add(id(value))
            with contextlib.suppress(Exception):  # the cell may be changing it
                if issubclass(type(value), torch.Tensor):
                    is_common = has_ddp or is_sharded(value)
                    total += value.nbytes // (world_size if is_common else 1)
                elif issubclass(type(value), arrays):
                    total += value.nbytes
                elif issubclass(type(value), torch.nn.Module | torch.optim.Optimizer):
                    below += _inside(value)
                else:  # only a share, so that a long list does not hide the model after it
                    inside = list(islice(_inside(value), looks // _SHARES))
                    below += inside
                    looks -= len(inside)
        level = below
    return total


def _inside(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return [*value.parameters(), *value.buffers()]
    if issubclass(kind, torch.optim.Optimizer):
        return [each for state in list(value.state.values()) for each in list(state.values())]
    if kind in (list, tuple, dict):
        items: Iterable[Any] = value.values() if kind is dict else value
        return items
    is_plain = not (issubclass(kind, types.ModuleType | types.FunctionType | type))
    return list(object.__getattribute__(value, "__dict__").values()) if is_plain else []


def _at_work() -> Iterator[str]:
    tops = call_stack.top_frames()
    for thread in threading.enumerate():
        frames = call_stack.frames_of(tops[thread.ident]) if thread.ident in tops else []
        if any(map(call_stack.is_users, frames)):
            yield f"the thread {thread.name}"
        elif thread is threading.main_thread():
            loops = (
                each.f_locals["self"] for each in frames if each.f_code.co_name == "run_forever"
            )
            for task in (task for loop in loops for task in asyncio.all_tasks(loop)):
                if any(map(call_stack.is_users, task.get_stack())):
                    yield f"the task {task.get_name()}"


def _programs() -> Iterator[str]:
    """Those that cells have started, which would end with the rank. Idle workers do not count."""
    import psutil

    own = psutil.Process()
    for child in own.children():
        with contextlib.suppress(psutil.Error):
            command = child.cmdline()  # empty, once it has ended
            is_helper = any(each in " ".join(command) for each in _HELPERS)
            if command and command != own.cmdline() and not is_helper:
                yield f"the process {child.name()} (pid {child.pid})"


def _folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
