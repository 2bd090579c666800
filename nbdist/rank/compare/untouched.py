"""Lets a model run forward and backward, and leaves it as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbdist.errors import Error
from nbdist.rank.c10d import torch_private
from nbdist.rank.image import ambient
from nbdist.rank.recovery import gradients, live

_SWITCHES = ("training", "require_forward_param_sync")  # the second is DDP's


@contextlib.contextmanager
def untouched(model: Module) -> Iterator[None]:
    """Inside, its gradients start from nothing. Its buffers and the random states come back too."""
    states = ambient.read()
    sharded = [each for each in model.modules() if isinstance(each, live.classes(live.FSDP2))]
    roots = list(filter(torch_private.fsdp_is_root, sharded))
    if any(map(torch_private.fsdp_is_accumulating, roots)):
        raise Error(
            "FSDP holds gradients of this model that it has not reduced yet, and a comparison "
            "would add to them.\nCompare between two steps."
        )
    _reshard(sharded)
    stale = gradients.stale_ids()  # any backward pass drops a failed cell's gradients
    # By value, since DDP may keep them in its buckets.
    kept = [
        (each, *((None, None) if each.grad is None or id(each) in stale else _with_copy(each.grad)))
        for each in model.parameters()
        if each.is_leaf
    ]
    buffers = [
        (layer, name, *_with_copy(buffer))
        for layer in model.modules()
        for name, buffer in _changed_by_forward(layer)
    ]
    switches = [(e, n, vars(e)[n]) for e in model.modules() for n in _SWITCHES if n in vars(e)]
    try:
        for parameter, _, _ in kept:
            parameter.grad = None
        with register_optimizer_step_pre_hook(_refuse_step):
            yield
    finally:
        _reshard(sharded)
        for parameter, gradient, copy in kept:
            parameter.grad = None if gradient is None else _put_back(gradient, copy)
        for layer, name, buffer, copy in buffers:
            setattr(layer, name, _put_back(buffer, copy))
        for layer, name, value in switches:
            setattr(layer, name, value)
        ambient.restore(states)


def _changed_by_forward(layer: Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from layer.named_buffers(recurse=False)
    if getattr(layer, "max_norm", None):  # an embedding then shortens its rows in place
        yield from layer.named_parameters(recurse=False)


def _with_copy(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor, tensor.detach().clone()


def _put_back(tensor: torch.Tensor, copy: Any) -> torch.Tensor:
    """Unseen by autograd, since a graph of the user's may hold it."""
    if tensor.layout == torch.strided and 0 not in tensor.stride():  # else nothing wrote into it
        torch_private.local(tensor).data.copy_(torch_private.local(copy))
    return tensor


def _reshard(modules: list[Any]) -> None:
    for each in modules:
        each.reshard()


def _refuse_step(*_: object) -> None:
    raise Error(
        "This model steps its optimizer during the backward pass, so a comparison would change "
        "its weights.\nPass backward=False."
    )
