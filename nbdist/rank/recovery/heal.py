"""Heals a rank's process groups in place.

Every rank makes all its groups anew, exactly as a replaced rank must. A survivor then moves each
new group's connections into the handle that its models, meshes and variables already hold.
"""

from __future__ import annotations

import inspect
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist

from nbdist.errors import ClusterError
from nbdist.identity import context
from nbdist.protocol.recovery import GroupPlan, ReleasedGroups
from nbdist.rank.c10d import (
    counters,
    groups,
    nccl_hooks,
    nccl_queue,
    nccl_setup,
    new_groups,
    silence,
    torch_private,
)
from nbdist.rank.hangs import nccl_watch
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.native import gloo
from nbdist.rank.recovery import abort, abort_nccl

_DRAIN_S = 2.0

# Kept from the first attempt at a heal until one has come through.
_handles: dict[tuple[str, tuple[int, ...]], dist.ProcessGroup] = {}
_retired: list[object] = []
_lingering: list[object] = []


def release() -> ReleasedGroups:
    """Close all connections and forget the groups. Says what there was."""
    try:
        return _release()
    except TorchIncompatible as error:
        abort.disconnect()
        if dist.is_initialized():
            inspect.unwrap(dist.destroy_process_group)()  # past the wrapper that only hides it
        return ReleasedGroups((), 0, str(error))
    finally:
        if nccl_watch.sticky_error:  # to free a tensor that two streams have used ends the rank
            gloo.kept_forever.extend([*nccl_queue.unfinished(), *nccl_queue.suspects])
        for module in (counters, nccl_queue, new_groups):
            module.reset()
        silence.unmute()


def _release() -> ReleasedGroups:
    held = {new_groups.plan_of(group): group for group in torch_private.groups()}
    released = ReleasedGroups(tuple(held), torch_private.group_count(), groups.why_foreign())
    backends: list[object] = []
    for plan, group in held.items():
        _handles.setdefault((plan.name, plan.members), group)
        backends += torch_private.backends(group).values()
        backends += counters.of(group).pairs.values()
    drained, aborted = _drain(), abort_nccl.await_aborts()
    if drained and aborted:
        _retired.extend(backends)
    else:
        gloo.abandon(backends)
    torch_private.forget_groups()
    return replace(
        released,
        suspect=abort_nccl.suspect(),
        aborting=not aborted,
        gpu_error=nccl_watch.sticky_error,
    )


@groups.connecting()
def rebuild(
    plans: Sequence[GroupPlan],
    group_count: int,
    generation: int,
    backend: str,
    in_place: bool = True,
) -> str:
    """Make the groups, the default one first. If old handles stay dead, says why."""
    store = groups.open_store(generation)
    if not (plans and plans[0].default):  # the user has destroyed it, or no rank has survived
        plans = [] if backend == "none" else [groups.default_plan(backend)]
    groups.create_all(plans, store)
    try:
        return _adopt(group_count, _handles if in_place else {})
    except TorchIncompatible as error:
        return str(error)


def _adopt(group_count: int, handles: dict[tuple[str, tuple[int, ...]], dist.ProcessGroup]) -> str:
    skip_group_names(group_count)
    reason = ""
    for group in torch_private.groups():
        if (old := handles.get((group.group_name, torch_private.members(group)))) is not None:
            try:
                torch_private.transplant(group, old)
            except TorchIncompatible as error:
                reason = str(error)
    for group in sorted(torch_private.groups(), key=lambda group: group.group_name):
        if not confirm_nccl(group):
            raise ClusterError(f"The new NCCL group {group.group_name} gave a wrong sum.")
    new_groups.unconnected.clear()
    return reason


def confirm_nccl(group: dist.ProcessGroup) -> bool:
    """Whether a group's new communicator gives the right sum."""
    backend = counters.watched_backends(group).get("nccl")
    if backend is None or not nccl_hooks.installed:
        return True

    def count_members() -> int:
        # Straight to the backend and on a new stream: it is not the user's, nor held up by theirs.
        with torch.cuda.stream(torch.cuda.Stream(device := context().device)):
            backend.allreduce([ones := torch.ones(1, dtype=torch.float32, device=device)]).wait()
            return int(ones.item())

    return nccl_setup.abandonable(count_members) == group.size()


def will_rebuild(group: dist.ProcessGroup) -> bool:
    return group in _handles.values()


def skip_group_names(count: int) -> None:
    """Have the next group get the name that it gets on the rank that has made the most."""
    if dist.is_initialized():
        torch_private.set_group_count(max(count, torch_private.group_count()))


def drop_handles() -> None:
    """Once every rank has its groups, or before a change of the world's size."""
    _handles.clear()
    if context().device.type == "cuda":
        _destroy_nccl2()
    # A backend's destructor waits for its threads, and NCCL's watchdog can sleep for a minute.
    threading.Thread(
        target=_destroy, args=(_retired.copy(),), name="nbdist-retire", daemon=True
    ).start()
    _retired.clear()


def _destroy_nccl2() -> None:
    """It warns of a leak when it ends after an abort. So it ends unheard, in some heal."""
    _lingering.extend(each for each in _retired if torch_private.backend_name(each) == "nccl2")
    _retired[:] = [each for each in _retired if each not in _lingering]
    silence.mute()
    for _ in range(len(_lingering)):
        alive = weakref.ref(_lingering.pop(0))
        _lingering.extend(filter(None, [alive()]))
    silence.unmute()


def _destroy(backends: list[object]) -> None:
    while backends:
        backends.pop()


def _drain() -> bool:
    """Disconnect, and wait until no old collective can write to a tensor any more."""
    deadline = time.monotonic() + _DRAIN_S
    while True:
        abort.disconnect()
        if gloo.stopped_by or time.monotonic() > deadline:
            return False
        if gloo.is_idle():
            return True
        time.sleep(0.002)
