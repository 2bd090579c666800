"""A model's tensors by the names that they have without DDP, FSDP or another wrapper."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from nbdist.rank.c10d import torch_private
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.recovery import live
from nbdist.rank.saves import tiles
from nbdist.rank.saves.tiles import Tiled, Unkeyable
from nbdist.rank.summaries.entries import layers
from nbdist.saves.keys import Sizes

EXTRA_STATE = "_extra_state"


class FlatRange(NamedTuple):
    """This rank's part of a parameter that FSDP1 has flattened."""

    shard: torch.Tensor
    shape: Sizes
    start: int  # in the shard
    first: int  # in the parameter
    length: int
    is_original: bool  # the optimizer has the parameter, and not the flat one


class Weight(NamedTuple):
    owner: torch.Tensor  # as an optimizer has it
    flat: FlatRange | None = None

    @property
    def identity(self) -> tuple[int, int]:
        return id(self.owner), id(self.flat)

    @property
    def shape(self) -> Sizes:
        return self.flat.shape if self.flat else tuple(self.owner.shape)

    @property
    def state_shape(self) -> Sizes:
        """Of a tensor in which an optimizer keeps a number for each of the owner's."""
        if flat := self.flat:
            return (flat.length if flat.is_original else len(flat.shard),)
        return self.shape

    def tiled(self, state: torch.Tensor | None = None) -> Tiled:
        """Itself, or such a tensor."""
        if not (flat := self.flat):
            return tiles.of_tensor(self.owner if state is None else state)
        values = flat.shard if state is None else state.detach()
        start = 0 if state is not None and flat.is_original else flat.start
        return tiles.of_range(values[start : start + flat.length], flat.shape, flat.first)


class ModelState(NamedTuple):
    parameters: dict[str, Weight]
    buffers: dict[str, Weight]
    with_extra_state: dict[str, Module]


class WeightFinder:
    """FSDP's wrappers are looked for in all of these models, since `net` may lie inside `model`."""

    def __init__(self, models: Iterable[Module]) -> None:
        self._sharded: dict[int, dict[str, Weight]] = defaultdict(dict)  # by layer
        self._flat: set[int] = set()
        self._unknown: dict[int, str] = {}  # by layer, why its shards cannot be found
        self._states: dict[int, ModelState] = {}
        self.wrappers: dict[int, list[Any]] = defaultdict(list)  # by the layers that they shard
        for each in {id(each): each for model in models for each in model.modules()}.values():
            try:
                for layer, name, weight in self._sharded_by(each):
                    self._sharded[id(layer)][name] = weight
                    self.wrappers[id(layer)].append(each)
            except TorchIncompatible as error:
                self._unknown |= dict.fromkeys(map(id, each.modules()), str(error))

    def _sharded_by(self, wrapper: Module) -> Iterator[tuple[Module, str, Weight]]:
        if isinstance(wrapper, live.classes(live.FSDP2)):
            for layer, name, shard in torch_private.fsdp_shard_places(wrapper):
                yield layer, name, Weight(shard)
        elif isinstance(wrapper, live.classes(live.FSDP1)):
            for flat in torch_private.fsdp1_flat_parameters(wrapper):
                self._flat.add(id(flat))
                shard = torch_private.fsdp1_shard(flat)
                for places, shape, original, start, first, n in torch_private.fsdp1_contents(flat):
                    part = FlatRange(shard, tuple(shape), start, first, n, original is not None)
                    weight = Weight(flat if original is None else original, part)
                    yield from ((layer, name, weight) for layer, name in places)

    def state_of(self, model: Module) -> ModelState:
        if id(model) not in self._states:
            self._states[id(model)] = self._read(model)
        return self._states[id(model)]

    def _read(self, model: Module) -> ModelState:
        state = ModelState({}, {}, {})
        for prefix, layer in layers(model):
            if id(layer) in self._unknown:
                raise Unkeyable(self._unknown[id(layer)])
            parameters = dict(layer.named_parameters(recurse=False, remove_duplicate=False))
            buffers = dict(layer.named_buffers(recurse=False, remove_duplicate=False))
            sharded = self._sharded.get(id(layer), {})
            for name, value in _own_state(layer).items():
                if name in sharded or id(value) in self._flat:
                    continue
                if name == EXTRA_STATE:
                    state.with_extra_state[prefix + name] = layer
                elif name in parameters and not torch_private.is_fsdp1s(parameters[name]):
                    state.parameters[prefix + name] = Weight(parameters[name])
                elif name in buffers:
                    state.buffers[prefix + name] = Weight(buffers[name])
                else:
                    raise Unkeyable(f"its {prefix}{name} is no plain parameter or buffer")
            state.parameters.update({prefix + name: each for name, each in sharded.items()})
        return state


def _own_state(layer: Module) -> dict[str, Any]:
    try:
        return torch_private.own_state(layer)
    except Exception as error:  # the user's code may run in it
        raise Unkeyable(f"its state cannot be read ({error})") from None
