"""Compares the parameters of a parallel model and their gradients with the reference's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from nbdist.errors import OptionError
from nbdist.identity import context
from nbdist.rank.c10d import torch_private
from nbdist.rank.compare import findings, gaps
from nbdist.rank.compare.checker import Checker
from nbdist.rank.compare.findings import HandShard, ModuleCall, Role, Spot
from nbdist.rank.saves.tiles import Tiled, Unkeyable
from nbdist.rank.saves.weights import Weight, WeightFinder
from nbdist.rank.summaries import sharing
from nbdist.text.table import group_by

_OWN_GRADIENTS = "The ranks' inputs differ, and nothing has averaged these gradients over them"


class Parameters:
    def __init__(self, parallel: Module, reference: Module, checker: Checker) -> None:
        self._checker, self._shares = checker, sharing.Shares([parallel])
        self._ours, self._theirs = _weights(parallel), _weights(reference)
        self._names = [name for name in self._theirs if name in self._ours]
        if alone := sorted(self._ours.keys() ^ self._theirs.keys()):
            checker.account.note("Not compared, because only one model has this parameter", *alone)

    def _place(self, name: str, role: Role) -> Spot:
        """It belongs to the nearest module that ran: attention never calls its `out_proj`."""
        module = name.rpartition(".")[0]
        while module and ModuleCall(module, 0) not in self._checker.spans:
            module = module.rpartition(".")[0]
        return Spot(ModuleCall(module, 0), role, name)

    def check_values(self) -> None:
        checker = self._checker
        for name in self._names:
            place, expected = self._place(name, Role.WEIGHT), self._theirs[name].owner.detach()
            # Its own, since a coarse parameter says nothing of the layers before it.
            tolerance = gaps.Allowance(checker.tolerance.given, checker.tolerance.atol)
            ours = _tiled(self._ours[name], self._ours[name].owner)
            checker.check(place, ours, [expected], gaps.scale_of(expected), tolerance)
            if (dim := gaps.cut_dim(ours, expected)) is not None:
                boxes = (gaps.box(each[0])[dim] for each in checker.matched.get(place, ()))
                ranges = tuple((each.start, each.stop) for each in boxes)
                order = findings.order_of(place, checker.spans)
                shard = HandShard(order, place, tuple(expected.shape), dim, ranges)
                checker.account.hand_shards.append(shard)

    def check_gradients(self, gradients: Mapping[int, torch.Tensor | None], group: Any) -> None:
        """`gradients` are the reference's, by the id of the parameter.

        Data parallelism averages over the ranks' inputs. So a gradient may agree with the mean of
        the references' over the ranks that torch says share the parameter, or over all.
        """
        checker = self._checker
        trained = [name for name in self._names if self._theirs[name].owner.requires_grad]
        tied = group_by(trained, lambda name: id(self._theirs[name].owner))
        for names in group_by(trained, lambda name: name.rpartition(".")[0]).values():
            candidates = {}
            for name in names:
                theirs = self._theirs[name].owner
                found = gradients[id(theirs)]
                own = torch.zeros_like(theirs) if found is None else found.to_dense()
                spread = self._shares.of(self._ours[name].owner).spread
                candidates[name] = _means(own, spread, group)
            # A layer's largest: that of a key's bias is zero but for rounding.
            scale = max(gaps.scale_of(each[0]) for each in candidates.values())
            for name, means in candidates.items():
                # A tied one's is whole only when the backward pass has left its last module.
                users = (self._place(e, Role.GRADIENT) for e in tied[id(self._theirs[name].owner)])
                last = max(users, key=lambda each: findings.order_of(each, checker.spans))
                weight, place = self._ours[name], last._replace(path=name)
                found = weight.owner.grad
                if not weight.owner.requires_grad:
                    checker.account.note("Frozen, but not in the reference", name)
                ours = _tiled(weight, torch.zeros_like(weight.owner) if found is None else found)
                if checker.check(place, ours, means, scale) == 0 and len(means) > 1:
                    apart = gaps.measure(gaps.tiled(means[0]).tiles, means[1], scale)
                    if not checker.tolerance.allows(apart, of_gradients=True):
                        checker.account.note(_OWN_GRADIENTS, name)


def _weights(model: Module) -> dict[str, Weight]:
    try:
        return WeightFinder([model]).state_of(model).parameters
    except Unkeyable as error:
        raise OptionError(f"{type(model).__name__} cannot be compared: {error}.") from None


def _tiled(weight: Weight, tensor: torch.Tensor) -> Tiled:
    """The parameter itself, or its gradient."""
    if weight.flat:
        return weight.tiled(None if tensor is weight.owner else tensor.reshape(-1))
    return gaps.tiled(tensor)


def _means(own: torch.Tensor, spread: tuple[int, ...], group: Any) -> list[torch.Tensor]:
    """Over those ranks, and over the whole group if that is another."""
    if not dist.is_initialized():
        return [own]
    everyone, whole = sharing.members_of(group), _mean(own, group)
    if len(spread) < 2 <= len(everyone):
        return [own, whole]
    groups = torch_private.groups() if set(spread) < set(everyone) else ()
    theirs = next((each for each in groups if sharing.members_of(each) == spread), None)
    return [whole] if theirs is None else [_mean(own, theirs), whole]


def _mean(own: torch.Tensor, group: Any) -> torch.Tensor:
    total = own.to(context().device, torch.promote_types(own.dtype, torch.float32), copy=True)
    dist.all_reduce(total := total.contiguous(), group=group)
    return (total / dist.get_world_size(group)).to(own.device, own.dtype)
