"""One rank's part of a torn model, and what has been done to it since the failure."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn import Module
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbdist.errors import Error
from nbdist.protocol.standing import Standing
from nbdist.rank.recovery import standings, variables
from nbdist.rank.summaries import checksums
from nbdist.rank.summaries.kinds import inner, parameters_of

_Place = tuple[weakref.ref[Module], str]
_Checksums = tuple[list[list[int]], dict[int, int]]  # of each optimizer's weights; of its state


@dataclass(eq=False)
class Tear:
    """It holds nothing of the user's alive."""

    message: str  # with a place for the model's name
    modules: weakref.WeakSet[Module]
    optimizers: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)
    standing: Standing = field(default_factory=lambda: Standing("", ()))
    places: list[list[_Place]] = field(default_factory=list)  # of each optimizer's weights
    owed: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)  # a step
    late: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)  # as left
    reloaded: weakref.WeakSet[Optimizer] = field(default_factory=weakref.WeakSet)  # their state
    may_finish: bool = False  # this rank was told to run the rest of a step
    as_left: _Checksums | None = None
    loaded: set[int] = field(default_factory=set)  # the ids of weights
    schedulers: weakref.WeakSet[LRScheduler] = field(default_factory=weakref.WeakSet)  # as left
    had_schedulers: bool = False
    holders: tuple[int, ...] = ()  # the ranks that have it
    load_problems: tuple[list[str], ...] = ()  # torch's lists, of the latest load
    is_whole: bool = False  # the head has found its weights in order
    hooks: ExitStack = field(default_factory=ExitStack)

    def weights_by_optimizer(self) -> list[list[torch.Tensor]]:
        if not self.modules:
            return list(map(parameters_of, self.optimizers))
        return [[e for e in map(_weight_at, places) if e is not None] for places in self.places]

    def checksums(self) -> _Checksums:
        by_optimizer = self.weights_by_optimizer()
        of_weights = [[checksums.checksum([each]) for each in one] for one in by_optimizer]
        return of_weights, {id(each): checksums.of_state(each) for each in self.optimizers}

    def look(self) -> Standing:
        """Notes what has been written since the failure, other than by a step.

        What is written for one optimizer says nothing of another, which may be the one behind.
        """
        now, its = self.checksums(), self.standing
        before = self.as_left or now
        trained = filter(None, map(self._written, self.weights_by_optimizer(), now[0], before[0]))
        # One layer is not the model, but a checkpoint leaves an unused layer as it is.
        are_written = [2 * sum(each) > len(each) for each in trained]
        rewritten = its.rewritten or (any(are_written) and all(are_written))
        self.standing = its = replace(its, rewritten=rewritten)
        self.reloaded.update(e for e in self.optimizers if now[1][id(e)] != before[1][id(e)])
        if rewritten or any(are_written):  # the missed step was for other weights
            self.owed.clear()
        if its.parts == "replicas" and its.spread:
            of_states = frozenset(map(_with_weights, self.optimizers)) or frozenset([0])
            its = replace(its, checksums=(frozenset(map(sum, now[0])), of_states))
        return self._with_state(its)

    def note_owed_step(self, optimizer: Optimizer) -> None:
        """A spare optimizer for the same weights then owes none."""
        updated, its = _weight_ids([optimizer]), self.standing
        self.owed = weakref.WeakSet(e for e in self.owed if updated.isdisjoint(_weight_ids([e])))
        if its.parts == "stages":
            self.standing = replace(its, steps=its.steps + (not its.late), late=len(self.owed))
        else:
            self.standing = replace(its, steps=its.steps + (not self.owed))
        self.as_left = None

    def _with_state(self, its: Standing) -> Standing:
        """It goes by weights, so that a spare optimizer need not be loaded."""
        keeping = list(filter(_keeps_state, self.optimizers))
        is_blank = not any(map(_has_state, self.optimizers))
        is_all_loaded = bool(self.reloaded) and _weight_ids(keeping) <= _weight_ids(self.reloaded)
        renewed = is_all_loaded or not self.optimizers or (its.rewritten and is_blank)
        lacks_state = is_blank or any(e in self.late and not _has_state(e) for e in keeping)
        return replace(
            its,
            renewed=renewed,
            partly_renewed=bool(self.reloaded) and not renewed,
            has_state=None if is_blank and not keeping else not lacks_state,
        )

    def _written(
        self, weights: list[torch.Tensor], now: list[int], before: list[int]
    ) -> list[bool]:
        """For each weight that is trained and of which this rank can tell."""
        return [
            sum_now != sum_before or id(each) in self.loaded
            for each, sum_now, sum_before in zip(weights, now, before, strict=False)
            if each.requires_grad and (id(each) in self.loaded or checksums.local(each).numel())
        ]

    def report(self) -> Standing:
        """Inside `live.looking`. A scheduler that was made since stands for the old ones."""
        its, found = self.look(), standings.schedulers_of(self.optimizers)
        new = [each for each in found if each not in self.schedulers]
        are_gone = self.had_schedulers and (new or not found)
        if are_gone and not (its.parts == "stages" and its.renewed):  # their rates may differ
            rates = (tuple(float(e["lr"]) for e in one.param_groups) for one in self.optimizers)
            its = replace(its, rates=frozenset(rates))
        return replace(
            its,
            names=(self.is_whole and names_of([*self.optimizers])) or self.names(),
            epochs=standings.epochs_of(new or found),
            may_step=any(map(has_gradients, self.owed)),
        )

    def names(self) -> tuple[str, ...]:
        return names_of([*self.modules, *self.optimizers])

    def error(self, message: str = "", of: Collection[object] = ()) -> Error:
        name = next(iter(names_of(of) or self.names()), "This model")
        return Error((message or self.message).replace("{name}", name))


def _weight_at(place: _Place) -> torch.Tensor | None:
    module, name = place[0](), place[1]
    return None if module is None else dict(module.named_parameters(recurse=False)).get(name)


def _with_weights(optimizer: Optimizer) -> int:
    """The checksum of its state, which cannot pass for a twin's equal state."""
    return checksums.of_state(optimizer) + checksums.checksum(parameters_of(optimizer))


def _weight_ids(optimizers: Iterable[Optimizer]) -> set[int]:
    return {id(each) for one in optimizers for each in parameters_of(one)}


def _has_state(optimizer: Optimizer) -> bool:
    return bool(inner(optimizer).state)


def _keeps_state(optimizer: Optimizer) -> bool:
    trained = (e for e in optimizer.param_groups if any(p.requires_grad for p in e["params"]))
    return any(not isinstance(optimizer, SGD) or each["momentum"] for each in trained)


def has_gradients(optimizer: Optimizer) -> bool:
    """`zero_grad` may have run since. A rank's shard of every parameter can also be empty."""
    found = [each.grad for each in parameters_of(optimizer) if each.grad is not None]
    values = checksums.readable(found)
    return bool(found) and (not values or any(map(torch.any, values)))


def names_of(values: Collection[Any]) -> tuple[str, ...]:
    """Those of the outermost modules, and then of the optimizers."""
    ids = set(map(id, values))
    named = {name: each for name, each in variables.named_models().items() if id(each) in ids}
    modules = (each for each in named.values() if isinstance(each, Module))
    inner = {id(layer) for module in modules for layer in module.modules() if layer is not module}
    outermost = (name for name, each in named.items() if id(each) not in inner)
    return tuple(sorted(outermost, key=lambda name: isinstance(named[name], Optimizer)))
