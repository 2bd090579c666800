"""Which ranks should hold the same values of any tensor, as far as the models around it tell.

It infers more than `sharing`, on whose word a sync overwrites values.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch

from nbdist.rank.c10d import counters
from nbdist.rank.summaries.kinds import is_sharded, shard_of
from nbdist.rank.summaries.sharing import Share, Shares


class Replicas:
    def __init__(self, models: Iterable[torch.nn.Module]) -> None:
        self.shares = Shares(models)
        # A DTensor, and the mesh of which its own is a slice.
        self._by_id: dict[int, tuple[Any, Any]] = {}
        self._by_address: dict[int, tuple[Any, Any]] = {}

    def add_parameters(self, parameters: Iterable[Any]) -> None:
        """Those of one model.

        FSDP2 puts a norm's weight on `dp` alone, where its neighbours are on `dp` and `tp`. It is
        then replicated along `tp`, though its placements cannot say so.
        """
        sharded = list(filter(is_sharded, parameters))
        meshes = {id(each.device_mesh): each.device_mesh for each in sharded}
        widest_first = sorted(dict.fromkeys(meshes.values()), key=lambda each: -each.ndim)
        wider = {
            mesh: next((other for other in widest_first if _is_slice(mesh, other)), None)
            for mesh in widest_first
        }
        for each in sharded:
            if (mesh := wider[each.device_mesh]) is not None:
                self._by_id[id(each)] = self._by_address[address_of(each)] = each, mesh
                self.add_follower(each.grad, each)

    def add_follower(self, value: Any, parameter: Any) -> None:
        """A gradient or an optimizer's state goes where its parameter goes."""
        if id(parameter) in self._by_id and _is_beside(value, parameter):
            self._by_id[id(value)] = value, self._by_id[id(parameter)][1]

    def of(self, tensor: Any) -> Share:
        """What `state_dict` gives in a parameter's place is known by its address."""
        if id(tensor) in self._by_id:
            return self.shares.of(tensor, self._by_id[id(tensor)][1])
        own = self.shares.of(tensor)
        if not own.members:
            return self._of_ddp.get(address_of(tensor), own) if self._of_ddp else own
        if self._by_address and (address := address_of(tensor)) in self._by_address and address:
            parameter, mesh = self._by_address[address]
            if _is_beside(tensor, parameter):  # an empty shard has no address, so keep the spread
                return Share(self.shares.of(tensor, mesh).members, own.spread)
        return own

    @cached_property
    def _of_ddp(self) -> dict[int, Share]:
        held = ((e, owner) for owner in list(counters.replicated) for e in (owner, owner.grad))
        return {at: self.shares.of(owner) for each, owner in held if (at := address_of(each))}


def _is_beside(value: Any, parameter: Any) -> bool:
    return is_sharded(value) and bool(value.device_mesh == parameter.device_mesh)


def address_of(tensor: Any) -> int:
    """Of this rank's values. 0 unless they are a plain array."""
    local = shard_of(tensor)
    is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout == torch.strided
    return local.data_ptr() if is_plain else 0


def _is_slice(mesh: Any, other: Any) -> bool:
    names, more = mesh.mesh_dim_names or (), other.mesh_dim_names or ()
    if not (names and set(names) < set(more)) or (here := other.get_coordinate()) is None:
        return False
    along = zip(here, more, strict=True)
    ranks = other.mesh[tuple(slice(None) if name in names else at for at, name in along)]
    return bool(ranks.tolist() == mesh.mesh.tolist())
