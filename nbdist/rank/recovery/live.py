"""Finds objects wherever the user keeps them: in a Trainer, a closure or a library's table."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from nbdist.rank.c10d import torch_private

FSDP1 = "torch.distributed.fsdp.FullyShardedDataParallel"
FSDP2 = "torch.distributed.fsdp.FSDPModule"
SCHEDULES = (
    "torch.distributed.pipelining.schedules.PipelineScheduleSingle",
    "torch.distributed.pipelining.schedules.PipelineScheduleMulti",
)
ZERO = "torch.distributed.optim.ZeroRedundancyOptimizer"

_by_type: dict[type, list[Any]] = {}


@contextmanager
def looking() -> Iterator[None]:
    """One pass over all objects serves every search inside."""
    for each in gc.get_objects():
        _by_type.setdefault(type(each), []).append(each)
    # torch 2.9 warns when it frees one that was found this way and is still held.
    for kind in [kind for kind in _by_type if _is(kind, (Tensor, UntypedStorage))]:
        del _by_type[kind]
    try:
        yield
    finally:
        _by_type.clear()


def instances(*kinds: type | str) -> list[Any]:
    """Inside `looking`. A class is named by a string if its module may not have been imported."""
    wanted = classes(*kinds)
    found = (each for kind, each in _by_type.items() if _is(kind, wanted))
    return [value for each in found for value in each]


def optimizers() -> list[Optimizer]:
    """Without those that only pass a step on, as Accelerate's, and those inside ZeRO."""
    found = [each for each in instances(Optimizer) if "param_groups" in vars(each)]
    inner = {id(vars(each).get("optim")) for each in instances(ZERO)}
    return [each for each in found if id(each) not in inner]


def fsdp1_wrappers() -> list[Any]:
    """Without those whose constructor has raised, where every missing attribute recurses."""
    return [each for each in instances(FSDP1) if next(each.children(), None) is not None]


def stages() -> list[Any]:
    """Those of all pipeline schedules."""
    return [stage for each in instances(*SCHEDULES) for stage in torch_private.stages_of(each)]


def classes(*kinds: type | str) -> tuple[type, ...]:
    return tuple(filter(None, (_imported(e) if isinstance(e, str) else e for e in kinds)))


def _is(kind: type, wanted: tuple[type, ...]) -> bool:
    return any(base in wanted for base in kind.__mro__)


def _imported(name: str) -> type | None:
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), attribute, None)
