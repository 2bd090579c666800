"""Installs the hooks, makes the default group, and says why the groups cannot be watched."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from nbdist.identity import context
from nbdist.protocol.recovery import GroupPlan
from nbdist.rank import descriptors, environment, signals
from nbdist.rank.c10d import (
    counters,
    hooks,
    init_shim,
    nccl_hooks,
    new_groups,
    silence,
    stores,
    torch_private,
)
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.native import cuda_threads, gate, gloo, memory
from nbdist.system import dns

# A slow rank is not an error, and a hang is found without any timeout.
_TIMEOUT = timedelta(days=7)

unwatchable = ""  # why, on a torch whose private names have changed


@cache
def prepare() -> None:
    """Before the first group is made, by us or by the user."""
    environment.set_default("TORCH_FR_BUFFER_SIZE", "256")  # it is read whole, at 30 µs an entry
    counters.begin_generation(0)
    gloo.survive_size_mismatch(counters.keep_transfers)
    if memory.closed:
        torch_private.forward_to_successors()
    with watchable():
        init_shim.install()
        hooks.install()
        stores.install()
        hooks.wrap(*torch_private.DDP_SET_UP, counters.note_ddp_model)
        new_groups.install(on_gpu := context().device.type == "cuda")
        if on_gpu:
            nccl_hooks.install()


@contextmanager
def watchable() -> Iterator[None]:
    """A private name that has changed in here costs the watch, and nothing else."""
    global unwatchable
    try:
        yield
    except TorchIncompatible as error:
        unwatchable = str(error)


@contextmanager
def connecting() -> Iterator[None]:
    """Around the making of the cluster's groups, which nothing that a cell has set may change."""
    prepare()
    with environment.as_started(), signals.diverted(), descriptors.claiming(), silence.connecting():
        yield


def create(backend: str, generation: int) -> None:
    with connecting():
        create_default(default_plan(backend), open_store(generation))


def start_warnings() -> list[str]:
    """What the user is told once the ranks have started, with or without a default group."""
    warnings = gate.warnings()
    with watchable():
        if dist.group.WORLD is not None and (
            names := counters.unwatched_backends(dist.group.WORLD)
        ):
            warnings.append(
                f"nbdist cannot watch the backend {' or '.join(names)}: a hang there gets no "
                "verdict, and an interrupt may not free it. It watches gloo and NCCL."
            )
    if unwatchable:
        warnings.append(f"Hangs go unnoticed: {unwatchable}.")
    return warnings


def default_plan(backend: str) -> GroupPlan:
    who = context()
    return GroupPlan(
        name="0",
        members=tuple(range(who.world_size)),
        backend=backend,
        description="default_pg",
        timeout_s=_TIMEOUT.total_seconds(),
        default=True,
        bound=who.device.type == "cuda" and "nccl" in backend,
        pairs_apart=True,
    )


def open_store(generation: int) -> dist.Store:
    """Every generation has keys of its own, so no rank can find an old address."""
    counters.begin_generation(generation)
    side_store.cache_clear()
    return dist.PrefixStore(f"nbdist/{generation}", _connect_to_store())


@cache
def side_store() -> dist.Store:
    """A connection that needs no group, and lasts until the next generation."""
    return _connect_to_store()


def _connect_to_store() -> dist.Store:
    host, port = environment.store_address()

    def connect() -> dist.Store:
        with dns.short_timeout(host):
            return dist.TCPStore(host, port)

    # If the store is frozen or out of reach, torch dials again for minutes, whatever is shut.
    return cuda_threads.run_unless(lambda: counters.disconnected, connect)


def create_all(plans: Sequence[GroupPlan], store: dist.Store) -> None:
    """In their order, on members and on all other ranks."""
    who = context()
    for index, plan in enumerate(plans):
        if plan.default and who.rank in plan.members:
            create_default(plan, store)
        elif dist.is_initialized():
            device = who.device if plan.bound else None
            with new_groups.with_pairs_apart(plan.pairs_apart):
                torch_private.make_subgroup(plan, dist.PrefixStore(str(index), store), device)


def create_default(plan: GroupPlan, store: dist.Store) -> None:
    who = context()
    waking = gloo.waking_seldom() if plan.backend == "gloo" else nullcontext()
    with waking, new_groups.with_pairs_apart(plan.pairs_apart):
        dist.init_process_group(
            plan.backend,
            store=store,
            rank=who.rank,
            world_size=len(plan.members),
            timeout=timedelta(seconds=plan.timeout_s),
            pg_options=torch_private.backend_options(plan),
            device_id=who.device if plan.bound else None,
        )


def why_foreign() -> str:
    """Why the groups can be neither watched nor healed in place. Empty if they can."""
    world = dist.group.WORLD
    if world is not None and world.rank() != context().rank:
        return "your default group numbers its ranks differently from the cluster"
    return unwatchable
