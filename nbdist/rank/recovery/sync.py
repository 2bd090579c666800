"""Makes replicas equal to one rank's, in place, so that whatever holds them keeps working."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from nbdist.errors import ClusterError
from nbdist.identity import context
from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.recovery import models
from nbdist.rank.shell import interpreter


@torch_private.needed_for("sync")
def sync(names: Sequence[str], source: int) -> None:
    """Copy within the group of the first DDP model named, or else to every rank."""
    if not dist.is_initialized():
        raise ClusterError("sync needs a process group, and there is none.")
    values = {name: _look_up(name) for name in names}
    group = _group_of(values.values())
    if source not in torch_private.members(group):
        return
    for name, value in values.items():
        if isinstance(value, torch.optim.Optimizer):
            _sync_optimizer(value, source, group)
        elif isinstance(value, torch.nn.Module):
            _sync_tensors(name, [*value.parameters(), *value.buffers()], source, group)
            value.zero_grad()  # the stopped step's gradients may be half reduced
        elif isinstance(value, torch.Tensor):
            _sync_tensors(name, [value], source, group)
        elif hasattr(value, "load_state_dict"):
            value.load_state_dict(_from_source(value.state_dict(), source, group))
        elif name.isidentifier():
            interpreter.current().user_ns[name] = _from_source(value, source, group)
        else:
            raise ClusterError(f"{name} cannot be changed in place.\nGive it a plain name first.")


def _group_of(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, DistributedDataParallel):
            return value.process_group
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer | LRScheduler):
            first = models.parameters_of(value)[:1]
            members = counters.replicated.get(first[0]) if first else None
            same = [g for g in torch_private.groups() if torch_private.members(g) == members]
            if same:
                return min(same, key=lambda group: group.group_name)
    return dist.group.WORLD


def _look_up(name: str) -> Any:
    try:
        value = eval(name, interpreter.current().user_ns)
    except (NameError, AttributeError, LookupError) as error:
        raise ClusterError(f"Cannot sync {name}: {error}.") from None
    tensors = [value]
    if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        tensors = models.parameters_of(value)
    if any(map(models.is_sharded, tensors)):
        raise ClusterError(f"Cannot sync {name}: it is sharded, so each rank's part is its own.")
    return value


def _sync_tensors(name: str, tensors: Sequence[torch.Tensor], source: int, group: Any) -> None:
    layout = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
    if _from_source(layout, source, group) != layout:
        raise ClusterError(f"Cannot sync {name}: its shapes differ from those on rank {source}.")
    for tensor in tensors:
        _broadcast(tensor.detach(), source, group)


def _sync_optimizer(optimizer: torch.optim.Optimizer, source: int, group: Any) -> None:
    def outline(value: Any) -> Any:
        return torch.empty_like(value, device="meta") if torch.is_tensor(value) else value

    # A rank that is a step behind may have no state yet, so the outline goes first.
    own = optimizer.state_dict()
    outlines = {i: {key: outline(v) for key, v in each.items()} for i, each in own["state"].items()}
    state = _from_source({**own, "state": outlines}, source, group)
    for index, entries in state["state"].items():
        for key, value in entries.items():
            if torch.is_tensor(value):
                is_source = context().rank == source
                entries[key] = (
                    own["state"][index][key] if is_source else torch.empty_like(value, device="cpu")
                )
                _broadcast(entries[key], source, group)
    if context().rank != source:
        optimizer.load_state_dict(state)


def _broadcast(tensor: torch.Tensor, source: int, group: Any) -> None:
    # The device is the same on every rank, wherever each keeps the tensor.
    on_gpu = "cuda" in torch_private.backends(group) and context().device.type == "cuda"
    carried = tensor.to(context().device if on_gpu else "cpu").contiguous()
    dist.broadcast(carried, source, group)
    if carried is not tensor:
        tensor.copy_(carried)


def _from_source(value: Any, source: int, group: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, source, group)
    return box[0]
