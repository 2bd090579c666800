"""Fills the models, optimizers and the like that exist from a save's keys, however it was sharded.

The values wait in host memory until every rank has read and checked all of its own.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from nbdist.identity import RANK_NAMES
from nbdist.protocol.saves import FillOutcome
from nbdist.rank.c10d import torch_private
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.recovery import history, live, namespace, torn
from nbdist.rank.saves import binding, contents, holders, overlaps, states, tiles
from nbdist.rank.saves.holders import Holdership
from nbdist.rank.saves.key_source import KeySource, Misfit
from nbdist.rank.saves.loose import LooseTensors
from nbdist.rank.saves.records import RecordReader
from nbdist.rank.saves.tiles import Unkeyable
from nbdist.rank.saves.weights import Weight
from nbdist.rank.summaries import kinds
from nbdist.saves.keys import KeyEntry, KeyTable
from nbdist.saves.manifest import Holder

# How a step is computed here, and not what it computes.
_OWN_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class Filler:
    def __init__(
        self,
        table: KeyTable,
        rank: int | None,
        reader: RecordReader,
        found: Holdership,
        rebuilt: Collection[str],
        staying: Collection[str],
    ) -> None:
        """Of the `staying` variables, the tensors and plain values are filled."""
        self._table, self._rank, self._reader, self._found = table, rank, reader, found
        firsts = {key: e.get(rank or 0) or next(iter(e.values())) for key, e in table.own.items()}
        self._entries, self._staying = firsts | dict(table.common), staying
        places = (each for each in found.contents if holders.variable_of(each) in staying)
        self._unsaved = [each for each in places if holders.key_of(each) not in self._entries]
        self._buried = overlaps.buried(found.contents, self._unsaved)
        self._loose = LooseTensors(found, {*rebuilt, *staying}, self._buried)
        self._ready: dict[str, KeySource] = {}
        self._filled: dict[object, tuple[str, KeyEntry]] = {}  # by weight, from which key

    def prepare(self, saved: Mapping[str, Holder]) -> FillOutcome:
        keys, outcome = defaultdict(set), FillOutcome()
        for key, entry in self._entries.items():
            keys[entry.holder].add(key)
        # The largest first, so that a name for one of its layers finds that filled.
        for name in sorted(saved, key=lambda each: (-len(self._found.weights_of(each)), each)):
            source = KeySource(self._table, keys[name], self._rank, self._reader)
            before = dict(self._filled)
            try:
                self._prepare(source, name, saved[name])
            except (Misfit, Unkeyable, TorchIncompatible) as error:
                refuses = isinstance(error, Misfit) and not self._is_minor(name, before)
                (outcome.mismatches if refuses else outcome.left_out)[name] = str(error)
                self._filled = before
                continue
            self._accept(name, source, outcome)
            outcome.unused[name] = frozenset(source.unused)
        placed = {key: self._entries[key] for key in keys[""]}
        self._prepare_contents(
            {k: e for k, e in placed.items() if holders.variable_of(e.place) in self._staying},
            outcome,
        )
        self._reader.read()
        return outcome

    def _accept(self, name: str, source: KeySource, outcome: FillOutcome) -> None:
        while source.reads:
            source.reads.pop()()
        self._ready[name] = source
        if source.notes:
            outcome.notes[name] = ", and ".join(source.notes)

    def _prepare_contents(self, entries: Mapping[str, KeyEntry], outcome: FillOutcome) -> None:
        clashes = overlaps.clashes({e.place: e.chunks for e in entries.values()}, self._buried)
        places = {key: each.place for key, each in entries.items()}
        claims: dict[object, Any] = dict.fromkeys(self._buried)
        whole = set()  # the plain values that are set with all that they hold
        for key, place in sorted(places.items(), key=lambda each: (len(each[1]), each[1])):
            source = KeySource(self._table, {key}, self._rank, self._reader)
            before = holders.look_up(place)
            if place.rpartition("[")[0] in whole:
                whole.add(place)
                continue
            if not source.has(key) or place.rpartition(".")[2] in RANK_NAMES:
                continue
            try:
                if place in clashes:
                    raise Unkeyable(clashes[place])
                if contents.is_tensor(before):
                    self._loose.fill(source, key, place, before)
                elif source.entry(key).is_tensor:
                    raise Unkeyable("there is no tensor in its place here")
                elif setter := binding.setter(place, value := source.value(key), claims):
                    source.changes.append(setter)
                    outcome.changed.update(contents.changes(place, before, value))
                    whole.add(place)
                else:
                    raise Unkeyable("it has no place here")
            except (Misfit, Unkeyable) as error:
                outcome.left_out[place] = clashes.get(place) or str(error).replace(key, "it")
                continue
            self._accept(place, source, outcome)
            outcome.partly.add(holders.variable_of(place))
        for place in self._unsaved:
            if contents.is_tensor(self._found.contents[place]) and place not in self._found.all:
                owner = place.rpartition("[")[0] if place.endswith("]") else place
                outcome.notes[owner] = "what the save lacks of it has stayed"

    def _is_minor(self, name: str, filled: Collection[object]) -> bool:
        """What a loop or a step has left behind must not keep the models from loading."""
        value, weights = self._found.all[name], self._found.weights_of(name).values()
        if holders.kind_of(value) == "tensor" and not value.requires_grad:
            return True
        own, every = {each.identity for each in weights}, self._found.all
        others = ({w.identity for w in self._found.weights_of(each).values()} for each in every)
        return bool(own) and own <= set(filled) and any(own < each for each in others)

    def commit(self, left_out: Collection[str]) -> FillOutcome:
        """Its `left_out` has those whose own way of loading has failed."""
        outcome = FillOutcome()
        ready = {name: each for name, each in self._ready.items() if name not in left_out}
        namespace.await_gpu()
        for name, source in ready.items():
            with _noting_failure(outcome, name):
                while source.changes:
                    source.changes.pop(0)()
        for name, source in ready.items():
            with _noting_failure(outcome, name):
                if note := source.last and source.last():
                    outcome.notes[name] = note
        namespace.await_gpu()
        return outcome

    def _prepare(self, source: KeySource, name: str, saved: Holder) -> None:
        value, key = self._found.all[name], holders.key_of(name)
        if saved.kind in ("optimizer", "scheduler") and states.class_of(value) != saved.class_name:
            raise Misfit(f"it is {states.class_of(value)} here and {saved.class_name} there")
        if saved.kind == "model":
            self._prepare_model(source, key, value)
        elif saved.kind == "tensor" and not value.requires_grad:
            self._loose.fill(source, key, name, value)
        elif saved.kind == "tensor":
            self._prepare_weight(source, key, Weight(value))
            source.changes.append(partial(setattr, value, "grad", None))
        elif saved.kind == "optimizer":
            is_known = saved.over and all(each in self._found.all for each in saved.over)
            over = saved.over if is_known else self._found.models_under(value)
            _prepare_optimizer(
                source, key, value, states.weights_by_group(self._found, value, over)
            )
        elif state := {e[len(key) + 1 :]: source.value(e) for e in source.keys if source.has(e)}:
            source.changes.append(partial(value.load_state_dict, value.state_dict() | state))

    def _prepare_model(self, source: KeySource, key: str, model: Module) -> None:
        finder = self._found.finder
        state = finder.state_of(model)
        wrappers = {id(e): e for layer in model.modules() for e in finder.wrappers[id(layer)]}
        source.changes += [partial(_reshard, each) for each in wrappers.values()]
        for name, weight in (state.parameters | state.buffers).items():
            self._prepare_weight(source, f"{key}.{name}", weight)
        for name, layer in state.with_extra_state.items():
            source.changes.append(partial(layer.set_extra_state, source.value(f"{key}.{name}")))
        saved, here = (
            source.every_value(f"{key}.{states.TRAITS}"),
            states.traits(self._found, model),
        )
        if unlike := [
            name
            for name, value in here.items()
            if (theirs := [each[name] for each in saved if name in each])
            and (False if name == states.GRADIENTS else value) not in theirs
        ]:
            more = f" and {len(unlike) - 6} more" * (len(unlike) > 6)
            source.notes[f"not as saved, being in no state_dict: {', '.join(unlike[:6])}{more}"] = (
                None
            )
        source.changes += [partial(Module.zero_grad, model), partial(torn.note_filled, model)]

    def _prepare_weight(self, source: KeySource, key: str, weight: Weight) -> None:
        entry = source.entry(key)
        other, its = self._filled.setdefault(weight.identity, (key, entry))
        if other == key:
            self._loose.write(source, key, weight.tiled())
        elif its.chunks != entry.chunks:
            raise Misfit(f"{key} and {other} are one tensor here, and were two there")


@contextmanager
def _noting_failure(outcome: FillOutcome, name: str) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Exception as error:
        outcome.left_out[name] = repr(error)


def _reshard(wrapper: Any) -> None:
    """Or the next forward pass would use the weights that the last one has gathered."""
    if issubclass(type(wrapper), live.classes(live.FSDP2)):
        wrapper.reshard()
    else:
        torch_private.fsdp1_reshard(wrapper)


def _prepare_optimizer(
    source: KeySource, key: str, optimizer: Optimizer, groups: list[list[dict[str, Weight]]]
) -> None:
    parts = defaultdict(list)
    for each in sorted(filter(source.has, source.keys)):
        above, _, part = each.rpartition(".")
        parts[above].append(part)
    inner, settings, general = kinds.inner(optimizer), [], f"{key}.{states.GENERAL_STATE}"
    state: dict[Any, Any] = source.value(general) if source.has(general) else {}
    own = set(map(id, kinds.parameters_of(inner)))
    for i, members in enumerate(groups):
        group = f"{key}.param_groups.{i}"
        saved = {name for names in source.every_value(f"{group}.params") for name in names}
        here = {name for member in members for name in member}
        if surplus := here - saved:
            raise Misfit(f"its group {i} has {min(surplus)} here, and did not have it there")
        source.unused |= {f"{each} in its group {i}" for each in saved - here}
        source.unused -= {f"{group}.{each}" for each in _OWN_SETTINGS}
        wanted = (each for each in parts[group] if each not in _OWN_SETTINGS)
        settings.append({each: source.value(f"{group}.{each}") for each in wanted})
        for member in members:
            weights = {f"{key}.state.{name}": each for name, each in member.items()}
            first = next(iter(weights))
            if any(parts[each] != parts[first] for each in weights):
                raise Unkeyable("the parameters that FSDP has flattened into one had unlike states")
            source.unused -= {f"{each}.{part}" for each in weights for part in parts[each]}
            weight = weights[first]
            # Under ZeRO and FSDP1, a rank has no state for what is only on others.
            if (
                id(weight.owner) in own
                and parts[first]
                and (weight.owner.numel() or not weight.flat)
            ):
                before = inner.state.get(weight.owner, {})
                state[id(weight.owner)] = {
                    part: _prepare_state(source, weights, part, before.get(part))
                    for part in parts[first]
                }
    source.changes.append(partial(_load_optimizer, optimizer, settings, state))


def _prepare_state(source: KeySource, weights: Mapping[str, Weight], part: str, before: Any) -> Any:
    """Made here, since torch makes a blank state by a step, which counts and needs gradients."""
    first, weight = next(iter(weights.items()))
    if not (entry := source.entry(f"{first}.{part}")).is_tensor:
        return source.value(f"{first}.{part}")
    dtype, owner = getattr(torch, entry.dtype), weight.owner
    if part == "step" or entry.shape != weight.shape:
        if entry.shape and (weight.flat or kinds.is_sharded(owner)):
            raise Unkeyable(
                f"its {part} is not shaped like its parameter, so its shards are unknown"
            )
        value = torch.empty(entry.shape, dtype=dtype, device="cpu")
        source.fill(f"{first}.{part}", tiles.of_tensor(value), is_new=True)
        return value
    # What is on a GPU is used again, since that may have no room for a second state.
    is_new = not (torch.is_tensor(before) and before.shape == weight.state_shape and before.is_cuda)
    if not is_new:
        value = before
    elif weight.flat:  # with padding
        value = torch.zeros(weight.state_shape, dtype=dtype, device=weight.flat.shard.device)
    else:
        value = torch.empty_like(owner, dtype=dtype)
    for name, each in weights.items():
        source.fill(f"{name}.{part}", each.tiled(value), is_new)
    return value


def _load_optimizer(
    optimizer: Optimizer, settings: list[dict[str, Any]], state: Mapping[Any, Any]
) -> None:
    """`state` goes by the ids of the parameters."""
    inner = kinds.inner(optimizer)
    for each in {optimizer, inner}:
        for group, saved in zip(each.param_groups, settings, strict=True):
            for name, value in saved.items():
                is_alike = torch.is_tensor(value) and torch.is_tensor(group.get(name))
                group[name] = group[name].copy_(value) if is_alike else value
    numbers = {id(each): i for i, each in enumerate(kinds.parameters_of(inner))}
    groups = [{**e, "params": [numbers[id(p)] for p in e["params"]]} for e in inner.param_groups]
    numbered = {numbers.get(key, key): each for key, each in state.items()}
    before = inner.param_groups, inner.state
    inner.load_state_dict({"state": numbered, "param_groups": groups})
    # torch makes new ones, and variables may hold the old.
    for group, new in zip(before[0], inner.param_groups, strict=True):
        group.update({name: each for name, each in new.items() if name not in group})
    if before[1] is not inner.state:
        before[1].clear()
        before[1].update(inner.state)
    inner.param_groups, inner.state = before
    history.adopt_steps(inner, history.Steps())  # no rank is behind another now
    torn.note_filled(optimizer)
