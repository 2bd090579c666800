"""Makes process groups as torchrun's scripts get them, in a way that can be watched and freed.

With a device bound, torch would split each subgroup off the default group, which takes every rank:
a group that only its members make would hang. So no subgroup is split off unless the user asks.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from nbdist.identity import context
from nbdist.protocol.hang_state import CommOp
from nbdist.protocol.recovery import GroupPlan
from nbdist.rank import descriptors, environment
from nbdist.rank.c10d import counters, hooks, nccl_env, nccl_setup, stores, torch_private
from nbdist.rank.c10d.counters import PendingGroup
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.native import cuda_threads, gloo

# By the key of a group's counters.
pairs_apart: set[str] = set()  # unbatched transfers go through `pair_backend`
unconnected: set[str] = set()  # its communicator will be made at its first use

_hidden_device: torch.device | None = None
_planned_apart: bool | None = None


def install(on_gpu: bool) -> None:
    hooks.wrap(*torch_private.GROUP_MAKER, _make_group)
    if on_gpu:
        hooks.wrap(DeviceMesh, "__init__", _make_mesh)
        hooks.wrap(dist.ProcessGroup, "split_group", _split_group)


@contextmanager
def with_pairs_apart(apart: bool) -> Iterator[None]:
    """Around the making of a group of ours. Otherwise `device_id` decides, as it does in torch."""
    global _planned_apart
    _planned_apart = apart
    try:
        yield
    finally:
        _planned_apart = None


def plan_of(group: Any) -> GroupPlan:
    return replace(torch_private.plan_of(group), pairs_apart=counters.of(group).key in pairs_apart)


def follow_device_id(group: dist.ProcessGroup) -> None:
    """Give the cluster's group the one communicator that a script's `device_id=` asks for."""
    pairs_apart.discard(counters.of(group).key)


def pair_backend(group: dist.ProcessGroup, pair: tuple[int, ...], device: torch.device) -> Any:
    """A communicator for two members, so that their transfers wait for no other call.

    Without `device_id` the old backend makes such ones itself. But it aborts them one after the
    other, and the first waits for ever if its kernel is queued behind the second's.
    """
    counts, (low, high) = counters.of(group), sorted(pair)
    if (low, high) not in counts.pairs:
        store = dist.PrefixStore(f"{counts.key}/{low}:{high}", torch_private.group_store(group))
        timeout = timedelta(seconds=torch_private.plan_of(group).timeout_s)
        with environment.as_started(), torch_private.needed_for("A communicator between two ranks"):
            backend = torch_private.loose_nccl(store, int(pair[0] == high), 2, timeout, device)
            counts.pairs[low, high] = backend
            nccl_setup.abandonable(partial(backend.eager_connect_single_device, device))
    return counts.pairs[low, high]


def reset() -> None:
    pairs_apart.clear()
    unconnected.clear()


@contextmanager
def _unbound() -> Iterator[None]:
    global _hidden_device
    world: Any = dist.group.WORLD
    device = getattr(world, "bound_device_id", None)
    if device is None:
        yield
        return
    try:
        _hidden_device, world.bound_device_id = device, None
        yield
    finally:
        _hidden_device, world.bound_device_id = None, device


@contextmanager
def _pending(operation: CommOp, store: dist.Store) -> Iterator[None]:
    thread = threading.get_ident()
    try:
        with descriptors.claiming():
            counters.pending_groups[thread] = PendingGroup(operation, store)
            yield
    finally:
        counters.pending_groups.pop(thread, None)


def _make_group(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 6:  # another torch, whose new_group then gets no verdict
        return original(*args, **kwargs)
    size, rank, ranks, backend, store, name = args[:6]
    operation = counters.count_group(name, tuple(ranks or range(size)))
    if not ranks:
        store = counters.fresh_prefix(store, operation)
    names = dist.BackendConfig(dist.Backend(backend)).get_device_backend_map()
    make = partial(original, *args[:4], store, *args[5:])
    on_nccl = names.get("cuda") in ("nccl", "nccl2") and torch.cuda.is_available()
    with _unbound():
        if rank is None:
            return make(**kwargs)
        with _pending(operation, store):
            if on_nccl:
                with nccl_env.harmless_watchdog():
                    return _make_on_nccl(make, kwargs, operation, store, dict(names))
            if _hidden_device and "gloo" in names.values():
                kwargs["device_id"] = None
            make = partial(_make_threads_adopted, make, kwargs, operation)
            if _planned_apart is None and not stores.is_local(store):
                return make()
            if _planned_apart is None and not ranks:
                stores.meet_in_file(store, size, kwargs.get("timeout"))
            # Nothing ends gloo's wait for a peer that has given its address and then died.
            return cuda_threads.run_unless(lambda: counters.disconnected, make)


def _make_threads_adopted(make: Any, kwargs: dict[str, Any], operation: CommOp) -> Any:
    with gloo.adopting_threads():
        made = make(**kwargs)
    with suppress(TorchIncompatible):
        torch_private.name_members(made[0], operation.members)
    return made


def _make_on_nccl(
    make: Any, kwargs: dict[str, Any], operation: CommOp, store: dist.Store, names: dict[str, str]
) -> Any:
    key = f"{operation.channel}#{operation.number}"
    device = kwargs.pop("device_id", None) or _hidden_device
    is_old = torch_private.is_old_nccl(names["cuda"])
    if not (device or is_old):  # nccl2 would take LOCAL_RANK for the GPU's number
        device = context().device
    is_lazy = getattr(kwargs.get("backend_options"), "lazy_init", False) or (is_old and not device)
    apart = _planned_apart
    if apart is None:
        world = dist.group.WORLD
        apart = not device or (world is not None and counters.of(world).key in pairs_apart)
    if apart and is_old:
        pairs_apart.add(key)
    make = partial(_make_threads_adopted, make, {**kwargs, "device_id": device}, operation)
    if is_lazy:
        unconnected.add(key)
        return make()
    nccl_setup.rendezvous(store, key, len(operation.members), kwargs.get("timeout"))
    return nccl_setup.abandonable(make)


@_unbound()
def _make_mesh(original: Any, /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)


def _split_group(original: Any, /, parent: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    counts = counters.of(parent)
    if not counts.members or "nccl" not in counters.watched_backends(parent):
        return original(parent, *args, **kwargs)
    # A split holds the lock that an abort of the parent needs.
    operation = counters.count_group(f"{counts.key}/split", counts.members)
    store = torch_private.group_store(parent)
    with _pending(operation, store), nccl_env.harmless_watchdog():
        nccl_setup.rendezvous(store, f"{operation.channel}#{operation.number}", len(counts.members))
        return nccl_setup.abandonable(
            gloo.adopting_threads()(partial(original, parent, *args, **kwargs))
        )
