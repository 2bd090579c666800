"""Finds what has state under keys among the variables: models, optimizers, tensors and the like."""

from __future__ import annotations

import re
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch.amp import GradScaler
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.recovery import variables
from nbdist.rank.saves import contents
from nbdist.rank.saves.tiles import Unkeyable
from nbdist.rank.saves.weights import Weight, WeightFinder
from nbdist.rank.shell import interpreter
from nbdist.rank.summaries.kinds import inner, is_sharded, is_zero, parameters_of

_KINDS = {"model": Module, "optimizer": Optimizer, "scheduler": LRScheduler, "scaler": GradScaler}
_WITH_WEIGHTS = ("model", "tensor")


def kind_of(value: object) -> str:
    """Empty for what is no holder. A tensor is one if a copy could not take its place."""
    if contents.is_tensor(value):
        tensor: Any = value
        is_live = tensor.is_leaf and (tensor.requires_grad or is_sharded(tensor))
        return "tensor" if is_live else ""
    kind = next((name for name, kind in _KINDS.items() if issubclass(type(value), kind)), "")
    if kind == "optimizer" and any(issubclass(type(e), Optimizer) for e in vars(value).values()):
        return kind  # a wrapper
    needed = {"model": "_modules", "optimizer": "param_groups", "scheduler": "optimizer"}.get(kind)
    return "" if needed and needed not in vars(value) else kind  # its base was never set up


def variable_of(expression: str) -> str:
    return re.split(r"[.\[]", expression)[0]


def key_of(expression: str) -> str:
    """`nets['a'][0]` has its keys under `nets.a.0`."""
    return re.sub(r"\['?(.*?)'?\]", r".\1", expression)


def look_up(expression: str) -> Any:
    """None if there is no such thing. A wrapper of Accelerate's gives the optimizer in it."""
    try:
        value = eval(expression, interpreter.current().user_ns)
    except Exception:
        return None
    return _unwrapped(value)


def _unwrapped(value: Any) -> Any:
    while kind_of(value) == "optimizer" and not is_zero(value):
        held = [each for each in vars(value).values() if kind_of(each) == "optimizer"]
        if not held or vars(value).get("state", held[0].state) is not held[0].state:
            break
        value = held[0]
    return value


class Holdership:
    """The holders that the variables lead to now, and any others that are given."""

    def __init__(self, also: Mapping[str, Any] = types.MappingProxyType({})) -> None:
        shell = interpreter.current()
        named = {
            name: value
            for name, value in list(shell.user_ns.items())
            if name.strip("_") and name[:2] != "__" and name not in shell.user_ns_hidden
        }
        self.contents = dict(pair for each in named.items() for pair in contents.walk(*each))
        tensors = {k: e for k, e in self.contents.items() if contents.is_tensor(e)}
        found: dict[str, Any] = variables.named_models(also=(GradScaler,)) | tensors
        found |= {name: _unwrapped(value) for name, value in named.items()} | dict(also)
        self.all = {name: found[name] for name in sorted(found) if kind_of(found[name])}
        models = {name: e for name, e in self.all.items() if kind_of(e) == "model"}
        self.finder = WeightFinder(models.values())
        self._drop_needless(models, also)

    def _drop_needless(self, models: Mapping[str, Module], kept: Mapping[str, Any]) -> None:
        """A loss has no state. A library's attributes lead to layers that have a better name."""
        seen: set[int] = set()
        for name in sorted(models, key=lambda each: (not each.isidentifier(), len(each))):
            is_needless = id(models[name]) in seen and not name.isidentifier()
            seen.update(map(id, models[name].modules()))
            with suppress(Unkeyable, TorchIncompatible):
                is_needless |= not any(self.finder.state_of(models[name]))
            if is_needless and name not in kept:
                del self.all[name]
        named = {id(value) for name, value in self.all.items() if name.isidentifier()}
        for name in [e for e, value in self.all.items() if id(value) in named and e not in kept]:
            if not name.isidentifier() and kind_of(self.all[name]) == "optimizer":
                del self.all[name]

    def weights_of(self, expression: str) -> dict[str, Weight]:
        value = self.all[expression]
        with suppress(Unkeyable, TorchIncompatible):
            if kind_of(value) == "model":
                return self.finder.state_of(value).parameters
        return {"": Weight(value)} if kind_of(value) == "tensor" else {}

    def owners_of(self, expression: str) -> set[int]:
        """The ids of the parameters that it has or trains."""
        value = self.all[expression]
        if kind_of(value) in ("optimizer", "scheduler"):
            return set(map(id, parameters_of(value)))
        return {id(each.owner) for each in self.weights_of(expression).values()}

    @cached_property
    def storages(self) -> dict[object, str]:
        """By identity, those of the models, the optimizers and the tensors that are trained."""
        found: dict[object, str] = {}
        for name in reversed(self.all):
            with suppress(AttributeError):  # a wrapper need not pass everything on
                tensors = filter(contents.is_tensor, self._held_by(name))
                found |= dict.fromkeys(map(contents.identity, tensors), name)
        return found

    def _held_by(self, expression: str) -> Iterator[Any]:
        if (kind := kind_of(value := self.all[expression])) == "model":
            shards = (each.owner for each in self.weights_of(expression).values())
            yield from (*value.parameters(), *value.buffers(), *shards)
        elif kind == "optimizer":
            yield from parameters_of(value)
            for table in (*value.param_groups, *inner(value).state.values()):
                yield from table.values() if isinstance(table, dict) else ()
        elif kind == "tensor" and value.requires_grad:
            yield value

    def models_under(self, optimizer: Optimizer) -> list[str]:
        """The few holders that have its parameters, the outermost first."""
        left, chosen = set(map(id, parameters_of(optimizer))), []
        owners = {e: self.owners_of(e) for e, v in self.all.items() if kind_of(v) == "model"}
        owners |= {e: {id(v)} for e, v in self.all.items() if kind_of(v) == "tensor"}
        for name in sorted(owners, key=lambda each: (-len(owners[each]), len(each))):
            if owners[name] & left:
                left -= owners[name]
                chosen.append(name)
        return chosen

    def names_under(self, over: Sequence[str]) -> dict[int, dict[str, Weight]]:
        """By the id of each owner, its weights. With one model, they have torch's own names."""
        found: dict[int, dict[str, Weight]] = defaultdict(dict)
        seen = set()
        for model in over:
            for name, weight in self.weights_of(model).items():
                if weight.identity not in seen:
                    seen.add(weight.identity)
                    whole = f"{key_of(model)}.{name}".rstrip(".")
                    found[id(weight.owner)][name if name and len(over) == 1 else whole] = weight
        return found

    def variables_by_holder(self) -> dict[str, set[str]]:
        """Those that lead to each, by whatever way."""
        ways = {each: set(map(variable_of, same)) for same in variables.aliases() for each in same}
        return {each: ways.get(each, set()) | {variable_of(each)} for each in self.all}

    def parts(self) -> set[str]:
        """Those that are only a layer or a weight of a model."""
        owners = {e: self.owners_of(e) for e, v in self.all.items() if kind_of(v) in _WITH_WEIGHTS}
        models = [own for each, own in owners.items() if kind_of(self.all[each]) == "model"]
        return {each for each, own in owners.items() if own and any(own < m for m in models)}

    def anchors(self) -> dict[str, frozenset[str]]:
        """See `Presence`. A name for one layer or weight, as a loop leaves it, is no anchor."""
        owners = {each: self.owners_of(each) or {id(self.all[each])} for each in self.all}
        leading, found = self.variables_by_holder(), defaultdict[str, set[str]](set)
        using = defaultdict[int, set[str]](set)
        for each in owners.keys() - self.parts():
            for owner in owners[each]:
                using[owner] |= leading[each]
        for each, own in owners.items():
            held = set().union(*(using[owner] for owner in own))
            for name in leading[each]:
                found[name] |= held
        for name, others in self._links(leading).items():
            found[name] |= others
        return {name: frozenset(others - {name}) for name, others in found.items()}

    def _links(self, leading: Mapping[str, set[str]]) -> dict[str, set[str]]:
        """For a config, a buffer or the like, the variables with models that hold it too."""
        users, with_models = defaultdict[object, set[str]](set), set().union(*leading.values())
        for each in self.all.keys() - self.parts():
            for identity in contents.held_by(self.all[each]):
                users[identity] |= leading[each]
        pairs = [(variable_of(each), contents.identity(e)) for each, e in self.contents.items()]
        for name, identity in pairs:
            if name in with_models and identity:
                users[identity].add(name)
        links = defaultdict[str, set[str]](set)
        for name, identity in pairs:
            if name not in with_models and identity in users:
                links[name] |= users[identity]
        return links
