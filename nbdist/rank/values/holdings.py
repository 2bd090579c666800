"""What this rank holds of a model or an optimizer: parameters, gradients and state."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from nbdist.rank.c10d import torch_private
from nbdist.rank.recovery import live, variables
from nbdist.rank.summaries import entries
from nbdist.rank.summaries.entries import ValueEntry
from nbdist.rank.summaries.kinds import inner, is_a, is_zero, parameters_of
from nbdist.rank.summaries.sharing import ddp_members
from nbdist.text.table import group_by
from nbdist.values.look import Inventory, ParameterRow
from nbdist.values.names import MOST_UNFOLDED, Names, fold_names
from nbdist.values.show_models import spell_mesh
from nbdist.values.summary import Summary

_MOST_ROWS = 100
_MOST_LAYERS = 12
_OUTER_LAYER = re.compile(r".*?\b[0-9]+\b|[^.]*")


def entries_of(value: Any) -> list[ValueEntry] | None:
    """The tensors of a model, an optimizer, a pipeline's stages or a list of models."""
    if issubclass(type(value), live.classes(*live.SCHEDULES)):
        value = [stage.submod for stage in torch_private.stages_of(value)]
        value = value[0] if len(value) == 1 else value
    elif is_a(value, "torch.distributed.pipelining", "PipelineStage"):
        value = value.submod
    parts = value if type(value) in (list, tuple) else [value]
    if not (issubclass(type(value), Optimizer) or _are_models(parts)):
        return None
    known = list(variables.named_models().values())
    models = [each for each in known if isinstance(each, Module)]
    if isinstance(value, Optimizer):
        state = [each for each in entries.walk(value, "", models) if each.role == "state"]
        return [*_stepped_by(value, models), *state]
    found = [each for each in entries.walk(value, "", models) if each.role != "container"]
    own = {id(p) for part in parts for p in part.parameters()} | {id(e.value) for e in found}
    for optimizer in (each for each in known if isinstance(each, Optimizer)):
        if stepped := [each for each in parameters_of(optimizer) if id(each) in own]:
            kept = {
                id(v) for each in stepped for v in inner(optimizer).state.get(each, {}).values()
            }
            first, *state = entries.walk(optimizer, "", models)
            found.append(first._replace(role="state"))  # which tells no state from no optimizer
            found += [each for each in state if each.role == "state" and id(each.value) in kept]
    return found


def _are_models(parts: Sequence[Any]) -> bool:
    return bool(parts) and all(issubclass(type(each), Module) for each in parts)


def _stepped_by(optimizer: Optimizer, models: list[Module]) -> list[ValueEntry]:
    """Its parameters and their gradients, by their names in the largest model that has them."""
    parameters = parameters_of(optimizer)
    left, found = {id(each) for each in parameters}, []
    for model in sorted(models, key=lambda each: -len(list(each.modules()))):
        inside = entries.walk(model, "", models)
        # FSDP1 gives slices of what the optimizer has.
        flat = left & {id(each) for each in model.parameters()}
        own = [
            e
            for e in inside
            if e.role == "parameter" and (flat if e.whole else id(e.value) in left)
        ]
        gradients = {f"{each.path}.grad" for each in own}
        found += [*own, *(e for e in inside if e.role == "gradient" and e.path in gradients)]
        left -= flat | {id(each.value) for each in own}
    for index, each in enumerate(parameters):
        if id(each) in left:
            (entry,) = entries.walk(each, f"params[{index}]", models)
            gradient = entry._replace(path=f"{entry.path}.grad", value=each.grad, role="gradient")
            found += [entry._replace(role="parameter"), gradient]
    return found


def tally(value: Any, found: Sequence[ValueEntry], summaries: Sequence[Summary]) -> Inventory:
    pairs = list(zip(found, summaries, strict=True))
    nbytes = dict.fromkeys(["parameter", "gradient", "buffer"], 0)
    if isinstance(value, Optimizer):
        nbytes["state"] = 0
    for entry, own in pairs:
        nbytes[entry.role] = nbytes.get(entry.role, 0) + own.nbytes

    def layout(pair: tuple[ValueEntry, Summary]) -> tuple[Any, ...]:
        entry, own = pair
        return entry.whole or own.shape, own.dtype, _placement(*pair), own.local_shape, own.nbytes

    parameters = [pair for pair in pairs if pair[0].role == "parameter"]
    paths = [entry.path.lstrip(".") for entry, _ in parameters]
    order = {path: index for index, path in enumerate(paths)}
    fold = fold_names if len(paths) > MOST_UNFOLDED else _one_by_one
    rows = [
        ParameterRow(names, *alike)
        for alike, group in group_by(parameters, layout).items()
        for names in fold(entry.path.lstrip(".") for entry, _ in group)
    ]
    rows.sort(key=lambda row: order[row.names.first])
    outermost = (match[0] for path in paths if (match := _OUTER_LAYER.match(path)))
    return Inventory(
        tuple(rows[:_MOST_ROWS]),
        sum(row.names.size for row in rows[_MOST_ROWS:]),
        tuple(fold_names(outermost)[:_MOST_LAYERS]),
        nbytes,
        tuple({own.device for _, own in parameters}),
        is_zero(value) or any(entry.whole or own.mesh for entry, own in parameters),
    )


def _one_by_one(names: Iterable[str]) -> list[Names]:
    return [Names((each,)) for each in names]


def _placement(entry: ValueEntry, own: Summary) -> str:
    if own.mesh:
        mesh = spell_mesh(own, entry.value.device_mesh.mesh_dim_names or ())
        return f"{', '.join(own.placements)} on {mesh}"
    if entry.whole:
        return "flat shard (FSDP1)"
    return "replicated (DDP)" if ddp_members(entry.value) else "local"
