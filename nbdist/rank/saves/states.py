"""The state of each kind of holder, under the keys that torch's `get_state_dict` would give it."""

from __future__ import annotations

import io
import pickle
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.optim import Optimizer

from nbdist.rank.image import python_objects
from nbdist.rank.saves import contents, tiles
from nbdist.rank.saves.holders import Holdership, kind_of
from nbdist.rank.saves.tiles import Tiled, Unkeyable
from nbdist.rank.saves.weights import Weight
from nbdist.rank.summaries import checksums
from nbdist.rank.summaries.entries import layers
from nbdist.rank.summaries.kinds import inner, is_sharded, parameters_of
from nbdist.saves.keys import BUILTIN, FIRST_RANKS, OBJECT
from nbdist.transfer.cell_objects import CellPickler

GENERAL_STATE = "general_state"  # an optimizer's that belongs to no parameter
TRAITS, GRADIENTS = "@traits", "its gradients"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PickledValue(NamedTuple):
    dtype: str
    content: bytes
    rule: str = ""


Keyed = Iterator[tuple[str, Tiled | PickledValue]]


def of_holder(found: Holdership, expression: str, over: Sequence[str]) -> Keyed:
    """Each key is to follow the holder's own."""
    value = found.all[expression]
    if (kind := kind_of(value)) == "tensor":
        yield "", tiles.of_tensor(value)
    elif kind == "model":
        state = found.finder.state_of(value)
        yield from ((f".{name}", each.tiled()) for name, each in state.parameters.items())
        for name, each in state.buffers.items():
            tiled = each.tiled()
            yield f".{name}", tiled._replace(rule=tiled.rule or FIRST_RANKS)
        for name, layer in state.with_extra_state.items():
            yield f".{name}", pickled(layer.get_extra_state())
        yield f".{TRAITS}", PickledValue(OBJECT, pickled(traits(found, value)).content, FIRST_RANKS)
    elif kind == "optimizer":
        yield from _of_optimizer(value, weights_by_group(found, value, over))
    else:
        for name, each in value.state_dict().items():
            if not (callable(each) or kind_of(each)):  # what is filled has its own
                yield f".{name}", pickled(each)


def class_of(value: Any) -> str:
    is_optimizer = kind_of(value) == "optimizer"
    return type(inner(value) if is_optimizer else value).__name__


def weights_by_group(
    found: Holdership, optimizer: Optimizer, over: Sequence[str]
) -> list[list[dict[str, Weight]]]:
    """For each parameter of each group, the weights that it stands for. Only FSDP1 has several."""
    names = found.names_under(over)
    if not all(id(each) in names for each in parameters_of(optimizer)):
        raise Unkeyable("it has a parameter that is in no model or variable, and so has no name")
    return [[names[id(each)] for each in group["params"]] for group in optimizer.param_groups]


def _of_optimizer(optimizer: Optimizer, groups: list[list[dict[str, Weight]]]) -> Keyed:
    states = inner(optimizer).state
    if general := {name: each for name, each in states.items() if isinstance(name, str)}:
        yield f".{GENERAL_STATE}", pickled(general)
    for i, (group, members) in enumerate(zip(optimizer.param_groups, groups, strict=True)):
        named = {name: each for member in members for name, each in member.items()}
        yield f".param_groups.{i}.params", pickled(list(named))._replace(rule=FIRST_RANKS)
        for setting in sorted(group.keys() - {"params", "param_names"}):
            yield f".param_groups.{i}.{setting}", pickled(group[setting])
        for name, weight in named.items():
            for part, value in states.get(weight.owner, {}).items():
                yield f".state.{name}.{part}", _of_state(weight, part, value)


def _of_state(weight: Weight, part: str, value: Any) -> Tiled | PickledValue:
    if not torch.is_tensor(value):
        return pickled(value)
    if part != "step" and value.shape == weight.state_shape:
        return weight.tiled(value)
    if weight.flat and value.dim():
        raise Unkeyable(f"its {part} belongs to FSDP's flat parameter as a whole")
    return tiles.of_tensor(value)


def traits(found: Holdership, model: Module) -> dict[str, object]:
    """What decides a model's results besides its `state_dict`, and so is not filled."""
    parameters = found.finder.state_of(model).parameters
    noted: dict[str, object] = {
        f"{k}.requires_grad": e.owner.requires_grad for k, e in parameters.items()
    }
    noted[GRADIENTS] = any(each.owner.grad is not None for each in parameters.values())
    noted["its train or eval mode"] = sorted({each.training for each in model.modules()})
    kept = found.finder.state_of(model).buffers.keys() | parameters.keys()
    for prefix, layer in layers(model):
        if any(map(python_objects.is_users, type(layer).__mro__)):
            own = {k: e for k, e in vars(layer).items() if k[:1] != "_" and k != "training"}
            for name, each in (own | dict(layer.named_buffers(recurse=False))).items():
                if type(each) is torch.Tensor and prefix + name not in kept:
                    noted[prefix + name] = _stored_checksum(each)
                elif contents.is_builtin(each):
                    noted[prefix + name] = repr(each)
    return noted


def _stored_checksum(tensor: torch.Tensor) -> int:
    """Saves hold this number, so it must stay as it is, and be the same on every device."""
    sums = []
    for flat in (each.reshape(-1) for each in checksums.readable([tensor])):
        whole = len(flat) // 1024 * 1024
        if whole:
            bits = flat[:whole].contiguous().view(_INTEGERS[flat.element_size()])
            for chunk in bits.view(-1, 1024).split(4096):
                sums += [chunk.sum(0), chunk.sum(1)]
        sums.append(flat[whole:])
    return checksums.digest(sums)


class _StatePickler(CellPickler):
    def reducer_override(self, value: Any) -> Any:
        if is_sharded(value) or kind_of(value) in ("model", "optimizer"):
            raise pickle.PicklingError(f"it holds a {type(value).__name__}")
        if type(value) is torch.Tensor and not value.is_cpu:  # or no two ranks would agree
            return value.cpu().__reduce_ex__(2)
        reduced = super().reducer_override(value)
        if type(value) is types.FunctionType and value.__globals__ is vars(sys.modules["__main__"]):
            _, slots = reduced[2]
            slots["__globals__"] = {}  # or reading it would set the variables that it uses
        return reduced


_PICKLING = types.SimpleNamespace(__name__="states", Pickler=_StatePickler)  # for torch.save


def pickled(value: Any) -> PickledValue:
    content = io.BytesIO()
    is_plain = contents.is_builtin(value, contents.LARGEST_VALUE)
    try:
        torch.save(value, content, pickle if is_plain else _PICKLING)
    except Exception as error:
        raise Unkeyable(f"a part of its state cannot be pickled ({error})") from None
    is_for_scripts = is_plain or type(value) is torch.Tensor
    return PickledValue(BUILTIN if is_for_scripts else OBJECT, content.getvalue())
