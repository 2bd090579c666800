"""Which ranks hold the same values of a parameter, as far as torch's wrappers say."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.identity import context
from nbdist.protocol.replicas import Members
from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.summaries.kinds import is_sharded

_ALL_RANKS = (-1,)  # however many there are


class Share(NamedTuple):
    members: Members = ()  # the ranks with the same values; empty if nothing says so
    spread: Members = ()  # those, and the ranks with its other shards


class Shares:
    """For the parameters of these modules, as they are now."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._by_layout: dict[object, Share] = {}
        self.of_fsdp1: dict[int, Share] = {}
        self.add(modules)

    def add(self, modules: Iterable[torch.nn.Module]) -> None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        for module in modules if fsdp else ():
            for layer in module.modules():  # from the outside in, so the innermost wrapper wins
                if fsdp and isinstance(layer, fsdp.FullyShardedDataParallel):
                    flat = torch_private.fsdp1_flat_parameters(layer)
                    ids = map(id, (*layer.parameters(), *flat))
                    self.of_fsdp1.update(dict.fromkeys(ids, _of_fsdp1(layer)))

    def of(self, parameter: Any, within: Any = None) -> Share:
        """A DTensor counts as replicated along the dimensions that only the mesh `within` has."""
        if is_sharded(parameter):
            layout = id(parameter.device_mesh), parameter.placements, id(within)
            if layout not in self._by_layout:
                self._by_layout[layout] = _of_dtensor(parameter, within)
            return self._by_layout[layout]
        if (noted := counters.replicated.get(parameter, ())) not in self._by_layout:
            members = ddp_members(parameter)
            self._by_layout[noted] = Share(members, members)
        return self.of_fsdp1.get(id(parameter)) or self._by_layout[noted]


def around(shares: Iterable[Share]) -> Share:
    """Of what goes with all these parameters and is not sharded, such as a buffer or a setting."""
    spreads = {each.spread for each in {id(each): each for each in shares}.values()} - {()}
    ranks = tuple(sorted(set.intersection(*map(set, spreads)))) if spreads else ()
    return Share(ranks, ranks)


def alone() -> Share:
    return Share((context().rank,), (context().rank,))


def of_zero(optimizer: torch.optim.Optimizer) -> Share:
    """Of the state of an optimizer that keeps each parameter's on one rank."""
    return Share((context().rank,), members_of(getattr(optimizer, "process_group", None)))


def ignored_by_ddp(module: torch.nn.Module) -> set[int]:
    """The ids of the buffers that DDP has been told to leave to each rank."""
    wrappers = (each for each in module.modules() if isinstance(each, DistributedDataParallel))
    return {
        id(buffer)
        for each in wrappers
        for label, buffer in each.module.named_buffers()
        if label in each.parameters_to_ignore
    }


def ddp_members(parameter: torch.Tensor) -> Members:
    members = counters.replicated.get(parameter, ())
    return tuple(range(context().world_size) if members == _ALL_RANKS else sorted(members))


def forget_numbers() -> None:
    """Before a resize, after which the numbers of a DDP group stand for other ranks."""
    for parameter in list(counters.replicated):
        if len(ddp_members(parameter)) == context().world_size:
            counters.replicated[parameter] = _ALL_RANKS
        else:
            del counters.replicated[parameter]


def members_of(group: Any) -> Members:
    """Only this rank, if the group is no more."""
    live = group or dist.group.WORLD
    if live not in torch_private.groups():
        return (context().rank,)
    return tuple(sorted(torch_private.members(live)))


def _of_dtensor(tensor: Any, within: Any = None) -> Share:
    mesh, placements = tensor.device_mesh, tensor.placements
    is_replicated = [each.is_replicate() for each in placements]
    if within is not None:
        named = dict(zip(mesh.mesh_dim_names, is_replicated, strict=True))
        mesh, is_replicated = within, [named.get(name, True) for name in within.mesh_dim_names]
    ranks = mesh.mesh
    spread = tuple(sorted(ranks.flatten().tolist()))
    if (here := mesh.get_coordinate()) is None:
        return Share((context().rank,), spread)
    along = zip(here, is_replicated, strict=True)
    same = ranks[tuple(slice(None) if whole else at for at, whole in along)]
    return Share(tuple(sorted(same.flatten().tolist())), spread)


def _of_fsdp1(wrapper: Any) -> Share:
    group, strategy = members_of(wrapper.process_group), wrapper.sharding_strategy.name
    if strategy == "NO_SHARD":
        return Share(group, group)
    if "HYBRID" not in strategy:
        return Share((context().rank,), group)
    members = members_of(torch_private.fsdp1_replica_group(wrapper))
    # Each rank knows only its own row and column of the grid.
    grid = {row + column - context().rank for row in members for column in group}
    return Share(members, tuple(sorted(grid)))
