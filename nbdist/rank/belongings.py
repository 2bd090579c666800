"""What a rank has that an automatic save or a release must reckon with."""

import asyncio
import contextlib
import os
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.protocol.belongings import Belongings, Surroundings
from nbdist.rank import call_stack, environment
from nbdist.rank.recovery import namespace, variables

_DEEPEST = 4
_MOST_LOOKS = 200_000

_first_folder = ""


def settle_in() -> None:
    """Before any cell."""
    global _first_folder
    _first_folder = _folder()


def sees(file: str) -> bool:
    try:
        os.close(os.open(file, os.O_RDONLY))  # NFS caches a mere `stat`
    except OSError:
        return False
    return True


def survey() -> Belongings:
    """On the side thread, between cells."""
    environ = {
        name: os.environ.get(name)
        for name in {*os.environ, *environment.started}
        if os.environ.get(name) != environment.started.get(name)
    }
    folder = _folder() if _folder() != _first_folder else ""
    around = Surroundings(folder or None, environ)
    return Belongings(
        frozenset(namespace.users()), tuple(_at_work()), dist.is_initialized(), around
    )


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
    has_ddp = any(issubclass(type(each), DistributedDataParallel) for each in level)
    total = 0
    for _ in range(_DEEPEST):
        below: list[Any] = []
        for value in level[:_MOST_LOOKS]:
            if id(value) in seen:
                continue
            seen.add(id(value))
            with contextlib.suppress(Exception):  # the cell may be changing it
                if issubclass(type(value), torch.Tensor):
                    is_common = has_ddp or variables.is_sharded(value)
                    total += value.nbytes // (world_size if is_common else 1)
                else:
                    below += _inside(value)
        level = below
    return total


def _inside(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        return [*value.parameters(), *value.buffers()]
    if issubclass(kind, torch.optim.Optimizer):
        return [each for state in list(value.state.values()) for each in list(state.values())]
    if kind in (list, tuple, dict):
        return list(value.values() if kind is dict else value)[:_MOST_LOOKS]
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


def _folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        return ""
