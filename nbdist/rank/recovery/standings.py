"""Says how far the failed cell has trained each model, under a key that all its ranks share.

All of it runs inside `live.looking`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbdist.protocol.standing import Standing
from nbdist.rank.c10d import torch_private
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.recovery import gradients, live, stepped, trail, variables
from nbdist.rank.summaries import sharing
from nbdist.rank.summaries.kinds import is_zero, parameters_of


@dataclass
class ModelPart:
    """This rank's part of a model."""

    parameters: list[torch.Tensor] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    steps: int = 0
    cut: bool = False
    late: list[Optimizer] = field(default_factory=list)  # of a stage, in its last step


def of_cell(cell: trail.Trail) -> dict[str, Standing] | None:
    """None if the rank had no part in it."""
    if cell is not trail.latest:
        return None
    found, names = {}, _names()
    for key, part in _stepped_parts(cell).items():
        parts, spread = _layout(part)
        if spread or part.cut or not part.parameters:
            found[key] = Standing(
                parts,
                spread,
                part.steps,
                epochs_of(schedulers_of(part.optimizers)),
                part.cut,
                alive=bool(part.parameters),
                late=len(part.late),
                names=tuple(names[id(each)] for each in part.optimizers if id(each) in names),
            )
    return found


def part_of(key: str, cell: trail.Trail, known_as: Collection[str]) -> ModelPart:
    """A rank that has not stepped a model yet goes by the others' names, and then by gradients."""
    if (part := _stepped_parts(cell).get(key)) is not None:
        return part
    kind, stages = key.rpartition(" ")[0], _schedules_by_parameter()
    names = {} if kind == "stages" else _names()  # a stage has every optimizer of its own

    def rank_among_twins(optimizer: Optimizer) -> tuple[bool, ...]:
        held = parameters_of(optimizer)
        is_named = names.get(id(optimizer)) in known_as
        return is_named, gradients.were_made(held, cell), any(e.grad is not None for e in held)

    def is_twin(optimizer: Optimizer) -> bool:
        is_stage = any(id(each) in stages for each in parameters_of(optimizer))
        its_kind = "stages" if is_stage else stepped.kind_of(optimizer)
        return its_kind == kind and optimizer not in cell.by_optimizer

    twins = list(filter(is_twin, live.optimizers()))
    best = max(map(rank_among_twins, twins), default=None)
    twins = [each for each in twins if rank_among_twins(each) == best]
    return ModelPart([each for twin in twins for each in parameters_of(twin)], twins)


def left_behind(cell: trail.Trail) -> tuple[str, ...]:
    """The optimizers that usually step beside another, which has stepped without them."""
    missing = [each for each in cell.previous_turn if each not in cell.turn]
    is_usual = not cell.previous_turn or all(each in cell.previous_turn for each in cell.turn)
    if cell.has_passed_since_step or not is_usual:
        return ()
    latest = max((each.steps for each in cell.turn), default=0)
    late = [one for each in missing if each.steps == latest - 1 for one in each.optimizers]
    if not cell.previous_turn:  # then only its gradients tell
        waiting = _yet_to_step(cell)
        late = [e for e in waiting if gradients.were_made(parameters_of(e), cell)]
    return tuple(
        name for name, each in variables.named_models().items() if any(each is e for e in late)
    )


def schedulers_of(optimizers: Collection[Optimizer]) -> list[LRScheduler]:
    return [e for e in live.instances(LRScheduler) if vars(e).get("optimizer") in optimizers]


def epochs_of(schedulers: Collection[LRScheduler]) -> tuple[int, ...]:
    return tuple(sorted(vars(each).get("last_epoch", 0) for each in schedulers))


def modules_with(parameters: Iterable[torch.Tensor]) -> list[torch.nn.Module]:
    """Wrappers too, since compiled code does not call the hooks of the layers inside it."""
    ids = set(map(id, parameters))
    return [e for e in live.instances(torch.nn.Module) if not ids.isdisjoint(map(id, _held_by(e)))]


def _names() -> dict[int, str]:
    return {id(each): name for name, each in variables.named_models().items()}


def _held_by(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    with suppress(AttributeError, RecursionError):  # its __init__ has raised
        return list(module.parameters())
    return []


def _stepped_parts(cell: trail.Trail) -> dict[str, ModelPart]:
    """A pipeline's ranks need not have the same number of optimizers, so it goes by schedule."""
    schedules = _schedules_by_parameter()
    ordinals: dict[int, int] = {}
    parts: dict[str, ModelPart] = defaultdict(ModelPart)
    for record in cell.stepped:
        parameters, key = _parameters(record), f"{record.kind} {record.ordinal}"
        if schedule := next((schedules[id(e)] for e in parameters if id(e) in schedules), None):
            key = f"stages {ordinals.setdefault(id(schedule), len(ordinals))}"
        part, wrote_nothing = parts[key], record.wrote_nothing()
        part.parameters += parameters
        part.optimizers += record.optimizers
        part.steps = max(part.steps, record.steps - wrote_nothing)
        part.cut |= record.unfinished and not wrote_nothing
    for part in (each for key, each in parts.items() if key.startswith("stages")):
        _add_late_optimizers(part, cell, schedules)
    return dict(parts)


def _add_late_optimizers(part: ModelPart, cell: trail.Trail, schedules: dict[int, object]) -> None:
    own = {schedules[id(each)] for each in part.parameters if id(each) in schedules}
    if _updated_in_turn(cell).isdisjoint(map(id, part.parameters)):
        return
    for optimizer in _yet_to_step(cell):
        held = parameters_of(optimizer)
        if any(schedules.get(id(each)) in own for each in held):
            part.late.append(optimizer)
            if optimizer not in part.optimizers:
                part.optimizers.append(optimizer)
                part.parameters += held


def _yet_to_step(cell: trail.Trail) -> list[Optimizer]:
    """Those that have gradients for other weights than the steps since the last pass have had."""
    updated = _updated_in_turn(cell)
    if not updated or cell.has_passed_since_step or cell.is_between_steps:
        return []

    def is_waiting(optimizer: Optimizer) -> bool:
        held = parameters_of(optimizer)
        return updated.isdisjoint(map(id, held)) and any(each.grad is not None for each in held)

    # One that has sat out the cell's earlier turns is idle.
    in_use = (e for e in live.optimizers() if e in cell.by_optimizer or not cell.previous_turn)
    return list(filter(is_waiting, in_use))


def _updated_in_turn(cell: trail.Trail) -> set[int]:
    written = (record for record in cell.turn if not record.wrote_nothing())
    return {id(each) for record in written for each in _parameters(record)}


def _parameters(record: stepped.Stepped) -> list[torch.Tensor]:
    """An optimizer that was a function's local is gone on the ranks that have returned."""
    for optimizer in record.optimizers:
        return parameters_of(optimizer)
    anchor = record.anchor()
    held = map(_held_by, live.instances(torch.nn.Module) if anchor is not None else ())
    around = (each for each in held if any(stepped.anchor_of(one) is anchor for one in each))
    outermost: list[torch.nn.Parameter] = max(around, key=len, default=[])
    return [*outermost]


def _layout(part: ModelPart) -> tuple[str, tuple[int, ...]]:
    """A word for the ranks' parts, and those ranks, as far as torch's wrappers tell."""
    schedules = _schedules_by_parameter()
    shares = set(map(sharing.Shares(live.fsdp1_wrappers()).of, part.parameters))
    spread = {rank for each in shares for rank in each.spread}
    for schedule in {schedules[id(each)] for each in part.parameters if id(each) in schedules}:
        group = torch_private.stages_of(schedule)[0].group
        return "stages", tuple(sorted({*spread, *sharing.members_of(group)}))
    is_whole = all(each.members == each.spread for each in shares)
    is_whole &= not any(map(is_zero, part.optimizers))
    return "replicas" if is_whole else "shards", tuple(sorted(spread)) * (len(spread) > 1)


def _schedules_by_parameter() -> dict[int, object]:
    found: dict[int, object] = {}
    with suppress(TorchIncompatible):
        for schedule in live.instances(*live.SCHEDULES):
            for stage in torch_private.stages_of(schedule):
                found.update(dict.fromkeys(map(id, _held_by(stage.submod)), schedule))
    return found
