"""Hooks that show what goes into and out of each module of a model, forward and backward."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from nbdist.rank.compare.findings import CallSpan, ModuleCall, Role, Spot
from nbdist.rank.summaries.entries import layers, walk
from nbdist.rank.summaries.kinds import is_sharded


def tensors_by_path(value: Any) -> list[tuple[str, torch.Tensor]]:
    """Without those of a module that is passed along. A batch may be long lists of numbers."""
    found = (each for each in walk(value, "", most=sys.maxsize - 1) if each.role == "value")
    return [(each.path, each.value) for each in found if isinstance(each.value, torch.Tensor)]


def named_layers(model: Module) -> dict[str, Module]:
    """Each by its first name. Of wrappers and what they wrap, only the innermost."""
    innermost = {prefix.removesuffix("."): layer for prefix, layer in layers(model)}
    first = {id(layer): name for name, layer in reversed(innermost.items())}
    return {name: layer for name, layer in innermost.items() if first[id(layer)] == name}


class ModuleWatch:
    def __init__(self, see: Callable[[Spot, torch.Tensor], None]) -> None:
        self.spans: dict[ModuleCall, CallSpan] = {}
        self.meshes: dict[ModuleCall, Any] = {}  # of the calls that computed a DTensor
        self.awaited: set[Spot] = set()  # the inputs whose gradient a backward pass would show
        self._aliases: dict[ModuleCall, list[tuple[str, torch.Tensor, Any]]] = {}  # with grad_fn
        self._see = see
        self._open: list[tuple[ModuleCall, int]] = []
        self._calls: Counter[str] = Counter()
        self._clock = itertools.count()

    @contextlib.contextmanager
    def forward_of(self, model: Module) -> Iterator[None]:
        """Only that long, so that checkpointing's second forward pass is not seen."""
        with contextlib.ExitStack() as hooks:
            for name, layer in named_layers(model).items():
                enter = partial(self._enter, name)
                for handle in (
                    layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True),
                    # Before tensor parallelism's own hook has taken the DTensor's shard out.
                    layer.register_forward_hook(self._note_mesh, prepend=True),
                    layer.register_forward_hook(self._leave, always_call=True),
                ):
                    hooks.enter_context(handle)
            yield

    def _enter(self, name: str, _: Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        call = ModuleCall(name, self._calls[name])
        self._calls[name] += 1
        self._open.append((call, next(self._clock)))
        aliases: dict[int, torch.Tensor] = {}  # attention asks whether `query is key`

        def watched(key: int | str, value: Any) -> Any:
            """An alias gets this module's part of the gradient, and not all users' sum."""
            if isinstance(value, torch.Tensor) and id(value) not in aliases:
                can_alias = _has_gradient(value) and value.layout == torch.strided
                alias = aliases[id(value)] = value.view_as(value) if can_alias else value
                self._show(Spot(call, Role.INPUT, str(key)), alias)
                if can_alias:
                    self._aliases.setdefault(call, []).append((str(key), alias, alias.grad_fn))
            return aliases.get(id(value), value)

        args = tuple(itertools.starmap(watched, enumerate(args)))
        return args, {key: watched(key, value) for key, value in kwargs.items()}

    def _note_mesh(self, _: Module, __: Any, output: Any) -> None:
        if is_sharded(output):
            self.meshes[self._open[-1][0]] = output.device_mesh

    def _leave(self, _: Module, __: Any, output: Any) -> None:
        call, start = self._open.pop()
        self.spans[call] = CallSpan(
            start, next(self._clock), self._open[-1][0] if self._open else None
        )
        for key, alias, node in self._aliases.pop(call, ()):
            if alias.grad_fn is node:  # a change in place leads the gradient past the hook
                self.awaited.add(Spot(call, Role.INPUT_GRADIENT, key))
        for path, tensor in tensors_by_path(output):
            self._show(Spot(call, Role.OUTPUT, path), tensor)

    def _show(self, place: Spot, tensor: torch.Tensor) -> None:
        self._see(place, tensor)
        if _has_gradient(tensor) and not tensor.is_leaf:  # a hook would stay on a parameter
            role = Role.INPUT_GRADIENT if place.role is Role.INPUT else Role.OUTPUT_GRADIENT
            there = place._replace(role=role)
            tensor.register_hook(lambda found: None if found is None else self._see(there, found))


def _has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
