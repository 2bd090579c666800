"""Fills a replaced rank: from a survivor, or with what it saved after CUDA had failed for good."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from nbdist.errors import ClusterError
from nbdist.identity import RANK_NAMES, context
from nbdist.protocol.recovery import Rescued
from nbdist.protocol.replicas import Delivery, Members, Variable
from nbdist.protocol.snapshots import GO_BACK
from nbdist.rank import environment
from nbdist.rank.c10d import torch_private
from nbdist.rank.hangs import nccl_watch
from nbdist.rank.image import parcel
from nbdist.rank.image.pickler import LivePickler
from nbdist.rank.image.python_objects import Unkeepable
from nbdist.rank.recovery import heal, history, replicas
from nbdist.rank.recovery.links import Link
from nbdist.rank.shell import interpreter
from nbdist.rank.summaries import sharing
from nbdist.rank.summaries.kinds import is_sharded, is_zero
from nbdist.text.table import connected
from nbdist.transfer import storages

_EVERY_RANKS_OWN = {*RANK_NAMES, "_"}
_PLAIN = frozenset({int, float, str, tuple, list, dict})
SHARDED = f"it is sharded, so it must be built again; for the lost shard, {GO_BACK}"

_given: dict[str, tuple[int, int]] = {}  # by name, the source of a refill and the id of the value


@torch_private.needed_for("refill")
def inventory(names: Sequence[str]) -> dict[str, Variable]:
    """All variables, since those not named may share parameters with those that are."""
    if not dist.is_initialized():
        raise ClusterError("refill needs a process group, and there is none.")
    found = replicas.Models()
    checks = {name: CopyCheck().of(value) for name, value in _chosen(names).items()}
    together = connected({name: check.parameters for name, check in checks.items()})
    bundles = {name: set(names) for names in together for name in names}

    def describe(name: str, check: CopyCheck) -> Variable:
        value = interpreter.current().user_ns[name]
        plain = [key for key, each in check.parameters.items() if not sharing.ddp_members(each)]
        source, given = _given.get(name, (None, None))
        return Variable(
            refusal=check.refusal_among(found),
            members=check.members(),
            groups=_in_all(check.groups),
            models=frozenset(found.owners[key] for key in plain if key in found.owners),
            bundle=frozenset(bundles[name] - {name}),
            non_member=type(value) is int and value == dist.GroupMember.NON_GROUP_MEMBER,
            given_by=source if given == id(value) else None,
        )

    return {name: describe(name, check) for name, check in checks.items()}


def _in_all(groups: Sequence[Members]) -> Members | None:
    return tuple(sorted(set.intersection(*map(set, set(groups))))) if groups else None


@torch_private.needed_for("refill")
def refill(deliveries: Sequence[Delivery]) -> None:
    """Each is one pickle, so that an optimizer still holds the very parameters of its model."""
    variables = interpreter.current().user_ns
    for source, targets, names in deliveries:
        link = Link(source, targets)
        if link.sends:
            values = {name: variables[name] for name in names}
            optimizers = CopyCheck().of(values).optimizers
            link.carry((values, [(each, history.portable_steps(each)) for each in optimizers]))
        elif link.involves_me:
            values, steps = link.carry(None)
            variables.update(values)
            _given.update({name: (source, id(value)) for name, value in values.items()})
            for optimizer, taken in steps:
                history.adopt_steps(optimizer, taken)


def rescue() -> Rescued:
    """Save what is on the CPU into a file on this node, which only this user can read."""
    chosen = _chosen([])
    refused = [name for name, value in chosen.items() if _RescueCheck().of(value).refusal]
    variables = {name: value for name, value in chosen.items() if name not in refused}
    descriptor, file = tempfile.mkstemp(
        prefix="nbdist-rescued-", dir=environment.temporary_folder()
    )
    try:
        os.fchmod(descriptor, 0o600)
        with open(descriptor, "wb") as stream:
            outline, blocks = parcel.pack(variables, _Rescuer)
            pickle.dump(outline, stream)
            stream.writelines(storages.bytes_of(each.untyped_storage()) for each in blocks)
    except Exception:
        os.remove(file)
        return Rescued(nccl_watch.sticky_error, lost=(*variables, *refused))
    return Rescued(nccl_watch.sticky_error, file, tuple(variables), tuple(refused))


def load_rescued(files: dict[int, str]) -> None:
    file = files[context().rank]
    try:
        with open(file, "rb") as stream:

            def fill(data: torch.Tensor) -> None:
                stream.readinto(storages.bytes_of(data.untyped_storage()))

            interpreter.current().user_ns.update(parcel.unpack(pickle.load(stream), fill))
    finally:
        os.remove(file)


def _chosen(also: Sequence[str]) -> dict[str, Any]:
    current = interpreter.current()
    skipped = _EVERY_RANKS_OWN | current.user_ns_hidden.keys()
    return {
        name: value
        for name, value in list(current.user_ns.items())
        if name in also or (name not in skipped and name[:2] != "__")
    }


class CopyCheck(LivePickler):
    """Finds what a value holds and whether it can be copied, without reading any tensor."""

    def __init__(self) -> None:
        super().__init__(_NullFile())
        self.refusal = ""
        self.parameters: dict[int, torch.Tensor] = {}
        self.optimizers: set[torch.optim.Optimizer] = set()
        self.groups: list[Members] = []

    def of(self, value: Any) -> CopyCheck:
        try:
            with torch_private.needed_for("copying it"):
                self.dump(value)
        except Unkeepable as what:
            self.refusal = f"it is or holds {what}"
        except Exception as error:
            self.refusal = str(error)
        return self

    def refusal_among(self, models: replicas.Models) -> str:
        """FSDP1's shards look like any parameter."""
        return SHARDED if self.parameters.keys() & models.shares.of_fsdp1.keys() else self.refusal

    def members(self) -> Members | None:
        """The ranks that hold replicas of all its DDP parameters, if it has any."""
        return _in_all(list(filter(None, map(sharing.ddp_members, self.parameters.values()))))

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind in _PLAIN:
            return None
        fsdp = sys.modules.get("torch.distributed.fsdp")
        is_fsdp = fsdp and issubclass(kind, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel))
        if is_fsdp or is_sharded(value) or is_zero(value):
            raise pickle.PicklingError(SHARDED)
        if kind is DeviceMesh:
            raise pickle.PicklingError("each rank's device mesh is its own")
        if kind is dist.ProcessGroup:
            self.groups.append(sharing.members_of(value))
        elif issubclass(kind, torch.optim.Optimizer):
            self.optimizers.add(value)
        elif issubclass(kind, torch.Tensor):
            if issubclass(kind, torch.nn.Parameter) or (value.requires_grad and value.is_leaf):
                self.parameters[id(value)] = value
            return 0
        return None


class _RescueCheck(CopyCheck):
    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        has_device = issubclass(kind, (torch.Tensor, torch.UntypedStorage, torch.Generator))
        if (has_device and value.device.type != "cpu") or issubclass(kind, DistributedDataParallel):
            raise pickle.PicklingError("it is on the GPU")
        if kind is dist.ProcessGroup:
            if not heal.will_rebuild(value):
                raise pickle.PicklingError("its process group is no more")
            return 0
        return super().persistent_id(value)


class _Rescuer(LivePickler):
    """The groups have been let go of, and come back under the same names."""

    def reduce(self, value: Any) -> Any:
        if type(value) is dist.ProcessGroup:
            return _own_group, (value.group_name,)
        return super().reduce(value)


class _NullFile:
    def write(self, data: Any) -> None:
        pass


def _own_group(name: str) -> dist.ProcessGroup:
    return next(group for group in torch_private.groups() if group.group_name == name)
