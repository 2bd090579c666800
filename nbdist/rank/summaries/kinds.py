"""Tells torch's kinds of tensors and optimizers apart, and imports none that a cell has not."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler


def is_a(value: object, module: str, *names: str) -> bool:
    """Whether it is of one of these classes. It runs none of the value's code."""
    found = sys.modules.get(module)
    return found is not None and issubclass(
        type(value), tuple(getattr(found, n, ()) for n in names)
    )


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(type(tensor), module.DTensor)


def shard_of(tensor: Any) -> Any:
    """A DTensor's own values, by no operator. Anything else as it is."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def parameters_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, LRScheduler):
        value = value.optimizer
    if isinstance(value, torch.optim.Optimizer):
        return [parameter for group in value.param_groups for parameter in group["params"]]
    return list(value.parameters())


def is_zero(value: object) -> bool:
    """Whether it is an optimizer that keeps a shard of the state on each rank."""
    kind = type(value)
    return issubclass(kind, torch.optim.Optimizer) and hasattr(kind, "consolidate_state_dict")


def inner(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The optimizer that holds this rank's state."""
    return getattr(optimizer, "optim", optimizer) if is_zero(optimizer) else optimizer
