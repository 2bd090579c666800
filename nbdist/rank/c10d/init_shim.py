"""Lets a pasted torchrun script make and destroy "its" default group, when the cluster has one.

The cluster's group is only put out of sight, so models from earlier cells keep working and the
next cell has a group without any rank waiting for another.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlparse

import torch.distributed as dist
from torch.distributed import distributed_c10d

from nbdist.errors import Error
from nbdist.identity import context
from nbdist.rank import environment
from nbdist.rank.c10d import hooks, new_groups, torch_private
from nbdist.rank.incompatible import TorchIncompatible

_hidden: dist.ProcessGroup | None = None
_older: list[dist.ProcessGroup] = []  # the groups from before this cell


def install() -> None:
    hooks.wrap(dist, "init_process_group", _init, alias=distributed_c10d)
    hooks.wrap(dist, "destroy_process_group", _destroy, alias=distributed_c10d)
    hooks.wrap(dist, "rendezvous", _rendezvous, alias=distributed_c10d)


def begin_cell() -> None:
    _older[:] = torch_private.groups()


def end_cell() -> None:
    _older.clear()
    _reveal()


def _reveal() -> None:
    global _hidden
    if _hidden is not None:
        torch_private.set_default_group(_hidden)
        _hidden = None


def _init(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    backend = context().backend
    if backend is None or not (_hidden or dist.is_initialized()):
        return _init_users_own(partial(original, *args, **kwargs))
    asked = inspect.signature(original).bind(*args, **kwargs).arguments
    _refuse_conflicts(asked, backend)
    if unused := _not_applied(asked):
        print(
            f"init_process_group uses the cluster's group, without its {', '.join(unused)}. "
            "To make the group yourself: %nbdist restart --backend none",
            file=sys.stderr,
        )
    _reveal()
    if asked.get("device_id") is not None and dist.group.WORLD is not None:
        new_groups.follow_device_id(dist.group.WORLD)
    return None


def _init_users_own(init: Callable[[], None]) -> None:
    try:
        init()
    finally:
        if not dist.is_initialized():  # the attempt has used up a name, on these ranks only
            with suppress(TorchIncompatible):
                torch_private.set_group_count(0)


@torch_private.needed_for("destroy_process_group")
def _destroy(original: Callable[..., None], /, group: dist.ProcessGroup | None = None) -> None:
    global _hidden
    world = dist.group.WORLD
    if context().backend is None or world is None or group not in (None, world):
        return original(group)
    for each in reversed(torch_private.groups()):
        if each is not world and each not in _older:
            original(each)
    torch_private.set_default_group(None)
    _hidden = world
    return None


def _rendezvous(original: Any, /, url: str, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Under torchrun's variables no rank serves the store, even on a port of the user's choice."""
    stores = original(url, *args, **kwargs)

    def meet() -> Iterator[Any]:
        parts = urlparse(url)
        port = parts.port if parts.scheme == "tcp" else os.environ.get("MASTER_PORT")
        is_ours = str(port) == environment.started["MASTER_PORT"]
        with environment.holding({"TORCHELASTIC_USE_AGENT_STORE": str(is_ours)}):
            first = next(stores)
        yield first
        yield from stores

    return meet()


def _refuse_conflicts(asked: dict[str, Any], backend: str) -> None:
    who = context()
    own = "or make the group yourself after %nbdist restart --backend none."
    if (wanted := asked.get("backend")) and not _names(wanted) <= _names(backend):
        raise Error(
            f"init_process_group asks for the backend {wanted}, but the cluster's group has "
            f"{backend}.\nRun %nbdist restart --backend {wanted}, {own}"
        )
    if (size := asked.get("world_size", -1)) not in (-1, who.world_size):
        raise Error(
            f"init_process_group asks for {size} ranks, but the cluster has {who.world_size}.\n"
            f"Leave world_size out, restart with another --nproc, {own}"
        )
    if asked.get("rank", -1) not in (-1, who.rank):
        raise Error(
            f"init_process_group asks to be rank {asked['rank']}, which is another process here.\n"
            f"Leave rank out, {own}"
        )


def _not_applied(asked: dict[str, Any]) -> list[str]:
    device = context().device
    already: dict[str, list[Any]] = {"init_method": ["env://"], "device_id": [device, device.index]}
    names = ("init_method", "store", "timeout", "pg_options", "device_id")
    return [name for name in names if asked.get(name) not in (None, *already.get(name, ()))]


def _names(backend: str) -> set[str]:
    """The backends in a string such as `cpu:gloo,cuda:nccl`."""
    return {part.rpartition(":")[2] for part in str(backend).lower().split(",")} - {"undefined"}
