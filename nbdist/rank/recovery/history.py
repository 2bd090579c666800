"""Notes how each model stood before a cell, and what its optimizers have done since.

Where no wrapper of torch says that two modules are replicas, this is the only evidence.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbdist.protocol.replicas import History, Mark, Marks
from nbdist.rank.c10d import counters, nccl_queue, torch_private
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.recovery.variables import avoid, named_models
from nbdist.rank.shell import interpreter
from nbdist.rank.summaries import checksums, summary
from nbdist.rank.summaries.kinds import inner, is_sharded, parameters_of

_SMALL = 2**24  # values, up to which a full comparison takes too little time to avoid
_MOST_SAMPLED = 16  # parameters of a model, among those whose replicas torch names


@dataclass
class Steps:
    """An optimizer's."""

    total: int = 0
    in_cell: int = 0
    distrusted: bool = False
    first: tuple[list[torch.Tensor], list[torch.Tensor]] | None = None  # gradients and weights


@dataclass
class TrackedModel:
    """A module that is not part of another, or an optimizer of parameters that no module has."""

    value: Any
    parameters: list[torch.Tensor]
    optimizers: list[Optimizer] = field(default_factory=list)


class _Before(NamedTuple):
    mark: Mark
    writes: list[int]


_steps: weakref.WeakKeyDictionary[Optimizer, Steps] = weakref.WeakKeyDictionary()
_before: Any = torch.utils.weak.WeakIdKeyDictionary()  # by each model's value


def find_models(named: Mapping[str, Any]) -> dict[str, TrackedModel]:
    held = {name: parameters_of(value) for name, value in named.items()}

    def order(name: str) -> tuple[bool, int, bool]:
        """Wrappers first, so that the modules inside them are not named again."""
        is_ddp = isinstance(named[name], DistributedDataParallel)
        return not isinstance(named[name], torch.nn.Module), -len(held[name]), not is_ddp

    models: dict[str, TrackedModel] = {}
    owners: dict[int, str] = {}
    for name in sorted(named, key=order):
        value = named[name]
        own = [each for each in held[name] if id(each) not in owners]
        if own and not isinstance(value, LRScheduler):
            models[name] = TrackedModel(value, own)
            owners.update(dict.fromkeys(map(id, own), name))
        if isinstance(value, Optimizer):
            for owner in {owners[id(each)] for each in held[name]}:
                models[owner].optimizers.append(value)
    return models


def mark() -> Marks:
    """Between cells. It reads a bounded sample of each model, however large that is."""
    _count_steps()
    for steps in _steps.values():
        steps.in_cell, steps.first = 0, None
    _before.clear()
    avoid(())
    marks = {}
    # Behind an open transfer, a kernel's first launch might never return.
    for name, model in find_models(named_models()).items() if nccl_queue.is_empty() else ():
        sample = [each.cpu() for each in _sample(model)]
        varied = any(bool(((each != 0) & (each != 1)).any()) for each in sample)
        trained = any(each.state or steps_of(each).total for each in model.optimizers)
        marks[name] = Mark(checksums.digest(sample), varied, trained)
        _before[model.value] = _Before(marks[name], _writes(model))
    variables = list(interpreter.current().user_ns.items())
    return Marks(marks, frozenset(n for n, value in variables if type(value) is dist.ProcessGroup))


def worth_comparing() -> bool:
    """False if there is no model, or only large ones that the cell has left alone."""
    models = find_models(named_models()).values()
    if sum(_size(model) for model in models) <= _SMALL:
        return bool(models)
    return not all(map(_was_left_alone, models))


def _size(model: TrackedModel) -> int:
    """The same on all ranks that have the model."""
    return sum(each.numel() for each in model.parameters if not torch.nn.parameter.is_lazy(each))


def _was_left_alone(model: TrackedModel) -> bool:
    before = _before.get(model.value)
    return (
        before is not None
        and not any(steps_of(each).in_cell for each in model.optimizers)
        and before.writes == _writes(model)
        and before.mark.sample == checksums.digest(_sample(model))
    )


def histories() -> dict[str, History]:
    named = named_models()
    return histories_of(find_models(named), named)


def histories_of(
    models: Mapping[str, TrackedModel], named: Mapping[str, Any]
) -> dict[str, History]:
    schedulers = [each for each in named.values() if isinstance(each, LRScheduler)]
    return {name: _history(model, schedulers) for name, model in models.items()}


def _history(model: TrackedModel, schedulers: Sequence[LRScheduler]) -> History:
    before = _before.get(model.value)
    stepping = [inner(each) for each in model.optimizers]
    counted = [steps_of(each) for each in stepping]
    # An optimizer's own count comes first, since a checkpoint sets that too.
    states = ([s for s in each.state.values() if isinstance(s, dict)] for each in stepping)
    own = [{int(each["step"]) for each in some if "step" in each} for some in states]
    steps = sum(max(some, default=ours.total) for some, ours in zip(own, counted, strict=True))
    in_cell = sum(each.in_cell for each in counted)
    if before and not stepping:  # an update written by hand
        writes = zip(_writes(model), before.writes, model.parameters, strict=False)
        steps = in_cell = min((n - was for n, was, each in writes if each.requires_grad), default=0)
    first = next((each.first for each in counted if each.first), None)
    trained = parameters_of(stepping[0]) if stepping else model.parameters
    gradients = first[0] if first else _sample_gradients(trained)
    telling = any(map(torch.any, gradients)) and summary.count_nonfinite(gradients) == (0, 0)
    return History(
        before=before.mark if before else None,
        sample=checksums.digest(_sample(model)),
        gradients=checksums.digest(gradients) if telling else None,
        first_step=checksums.digest(first[1]) if first else None,
        optimized=bool(stepping),
        steps=steps,
        steps_in_cell=in_cell,
        turns=frozenset(each.in_cell for each in counted),
        epoch=sum(
            getattr(each, "last_epoch", 0)
            for each in schedulers
            if each.optimizer in model.optimizers
        ),
        distrusted=any(each.distrusted for each in counted),
        uneven=any(len(some) > 1 for some in own),
        torn=any(
            steps_of(each).in_cell < steps_of(inner(each)).in_cell for each in model.optimizers
        ),
    )


def steps_of(optimizer: Optimizer) -> Steps:
    return _steps.setdefault(optimizer, Steps())


def portable_steps(optimizer: Optimizer) -> Steps:
    return replace(steps_of(optimizer), first=None)


def adopt_steps(optimizer: Optimizer, steps: Steps) -> None:
    """Once it is a copy of another rank's."""
    _steps[optimizer] = replace(steps, first=steps_of(optimizer).first)


def distrust() -> None:
    """Until their next step, this rank's weights are copied only if no other's can be."""
    for each in named_models().values():  # also one that has never finished a step
        if isinstance(each, Optimizer):
            steps_of(inner(each)).distrusted = True


def _sample(model: TrackedModel) -> list[torch.Tensor]:
    """Of every parameter that it may have to be evidence for, and of a few others."""
    stride = len(model.parameters) // _MOST_SAMPLED + 1
    every = enumerate(model.parameters)
    return checksums.sample([each for i, each in every if not (i % stride and _is_wrapped(each))])


def _is_wrapped(parameter: torch.Tensor) -> bool:
    return is_sharded(parameter) or parameter in counters.replicated


def _writes(model: TrackedModel) -> list[int]:
    with suppress(TorchIncompatible, RuntimeError, ValueError):  # an inference or a lazy tensor
        return [torch_private.times_written(each) for each in model.parameters]
    return []


def _sample_gradients(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return checksums.sample([each.grad for each in parameters if each.grad is not None])


@cache
def _count_steps() -> None:
    register_optimizer_step_post_hook(torch_private.never_compiled(_after_step))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    steps = steps_of(optimizer)
    steps.total, steps.in_cell, steps.distrusted = steps.total + 1, steps.in_cell + 1, False
    if steps.in_cell > 1:
        return
    parameters = parameters_of(optimizer)
    if all(map(_is_wrapped, parameters)):
        return
    if not (parameters[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        with suppress(RuntimeError):  # out of memory: the user's step must not fail for this
            steps.first = _sample_gradients(parameters), checksums.sample(parameters)
