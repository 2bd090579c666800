"""One set of parameters that a cell has stepped. The record outlasts their optimizer.

It refers to no tensor, even weakly: `Module.to` cannot swap one that has a weak reference.
"""

from __future__ import annotations

import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdRef

from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.summaries.kinds import is_sharded, parameters_of


@dataclass(eq=False)
class Stepped:
    kind: str  # what its twins have too, on every rank
    ordinal: int  # among those, by their first steps in the cell
    anchor: WeakIdRef
    first: int  # the id of its first parameter, since parameters can share a storage
    earlier: int  # steps of the cell that went to other models
    optimizers: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)
    steps: int = 0  # that have begun
    unfinished: bool = False
    writes: int | None = None  # at the beginning of the latest

    def wrote_nothing(self) -> bool:
        """Whether a step has raised before it changed anything."""
        return (
            self.unfinished
            and self.writes is not None
            and any(first_writes(each) == self.writes for each in self.optimizers)
        )


def anchor_of(parameter: torch.Tensor) -> Any:
    """What lives as long as a parameter. FSDP1 exchanges the storage of its own at every pass."""
    if not torch_private.is_fsdp1s(parameter):
        with suppress(RuntimeError, ValueError, TorchIncompatible):  # sparse or lazy
            return torch_private.local(parameter).untyped_storage()
    return parameter


def kind_of(optimizer: Optimizer) -> str:
    parameters = parameters_of(optimizer)
    is_joint = any(
        is_sharded(each) or torch_private.is_fsdp1s(each) or each in counters.replicated
        for each in parameters
    )
    return f"{'joint' if is_joint else 'own'}/{len(parameters)}"


def first_writes(optimizer: Optimizer) -> int | None:
    """A number that changes as soon as a step has changed anything. None if there is none."""
    if type(optimizer).__module__.startswith("torch.optim."):  # others may write through `.data`
        with suppress(TorchIncompatible, RuntimeError):
            for parameter in (each for group in optimizer.param_groups for each in group["params"]):
                if parameter.grad is not None:
                    held = optimizer.state.get(parameter, {})
                    # A DTensor does not count an optimizer's writes, but the step's number does.
                    if is_sharded(parameter) and "step" not in held:
                        return None
                    state = filter(torch.is_tensor, held.values())
                    return sum(map(torch_private.times_written, (parameter, *state)))
    return None
