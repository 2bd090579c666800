"""Fills a replaced rank: from a survivor, or with what it saved after CUDA had failed for good."""

from __future__ import annotations

import io
import os
import pickle
import sys
import tempfile
import types
from collections.abc import Callable, Sequence
from typing import IO, Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from nbdist.errors import ClusterError
from nbdist.identity import RANK_NAMES, context
from nbdist.protocol.recovery import Rescued
from nbdist.rank.c10d import torch_private
from nbdist.rank.hangs import nccl_watch
from nbdist.rank.recovery import heal, models
from nbdist.rank.shell import interpreter
from nbdist.transfer.cell_objects import CellPickler

_CHUNK = 64 * 2**20
_TAG = 2**31 - 1  # so that no open isend of the user's is taken for ours
_EVERY_RANKS_OWN = {*RANK_NAMES, "_"}


@torch_private.needed_for("refill")
def refill(
    names: Sequence[str], source: int, targets: Sequence[int]
) -> tuple[list[str], dict[str, str]] | None:
    """On the source, gives the names copied, and the reason for each that could not be."""
    if not dist.is_initialized():
        raise ClusterError("refill needs a process group, and there is none.")
    if context().rank != source:
        data = io.BytesIO(_receive(source))
        variables = torch.load(data, map_location=_to_own_device, weights_only=False)
        interpreter.current().user_ns.update(variables)
        return None

    variables, refused = _sort_out(names, lambda: _CopyCheck(targets))
    data = io.BytesIO()
    _write(variables, data)
    for target in targets:
        _send(data.getbuffer(), target)
    return list(variables), refused


def rescue() -> Rescued:
    """Save what is on the CPU into a file on this node, which only this user can read."""
    variables, refused = _sort_out([], lambda: _RescueCheck([context().rank]))
    descriptor, file = tempfile.mkstemp(prefix="nbdist-rescued-")
    try:
        with open(descriptor, "wb") as stream:
            _write(variables, stream)
    except Exception:
        os.remove(file)
        return Rescued(nccl_watch.sticky_error, lost=(*variables, *refused))
    return Rescued(nccl_watch.sticky_error, file, tuple(variables), tuple(refused))


def load_rescued(files: dict[int, str]) -> None:
    file = files[context().rank]
    try:
        interpreter.current().user_ns.update(torch.load(file, weights_only=False))
    finally:
        os.remove(file)


def _sort_out(
    names: Sequence[str], new_check: Callable[[], _CopyCheck]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The variables that can be copied, and the reason for each that cannot. No names mean all."""
    variables, refused = {}, {}
    for name, value in _chosen(names).items():
        try:
            with torch_private.needed_for("copying it"):
                new_check().dump(value)
            variables[name] = value
        except Exception as error:
            refused[name] = str(error)
    return variables, refused


def _write(variables: dict[str, Any], file: IO[bytes]) -> None:
    """One pickle, so that an optimizer still holds the very parameters of its model."""
    torch.save(variables, file, types.SimpleNamespace(__name__="refill", Pickler=_RefillPickler))


def among_variables(names: Sequence[str]) -> list[str]:
    return [name for name in names if name in interpreter.current().user_ns]


def _chosen(names: Sequence[str]) -> dict[str, Any]:
    current = interpreter.current()
    if missing := [name for name in names if name not in current.user_ns]:
        raise ClusterError(f"Rank {context().rank} has no variable {missing[0]}.")
    skipped = _EVERY_RANKS_OWN | current.user_ns_hidden.keys()
    names = names or [name for name in current.user_ns if name not in skipped and name[:2] != "__"]
    return {name: current.user_ns[name] for name in names}


class _RefillPickler(CellPickler):
    """Whatever stands for this rank becomes what stands for the receiving one."""

    brings_globals = False

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is dist.ProcessGroup:
            return _own_group, (value.group_name,)
        if kind is torch.device and value == context().device:
            return _own_device, ()
        if issubclass(kind, DistributedDataParallel):
            return _revive, (kind, torch_private.ddp_state(value))
        if issubclass(kind, DistributedSampler) and value.rank == context().rank:
            return _own_sampler, (kind, vars(value))
        return super().reducer_override(value)


class _CopyCheck(_RefillPickler):
    """Finds what cannot be copied, without reading any tensor."""

    def __init__(self, targets: Sequence[int]) -> None:
        super().__init__(_NullFile())
        self._targets = set(targets)

    def persistent_id(self, value: Any) -> int | None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if models.is_sharded(value) or (fsdp and issubclass(type(value), fsdp.FSDPModule)):
            raise pickle.PicklingError("it is sharded, and the lost shard needs a checkpoint")
        if type(value) is DeviceMesh:
            raise pickle.PicklingError("each rank's device mesh is its own")
        if type(value) is dist.ProcessGroup:
            live = value in torch_private.groups()
            if not live or not self._targets <= set(torch_private.members(value)):
                raise pickle.PicklingError("it holds a process group without the new rank")
        return 0 if issubclass(type(value), torch.Tensor) else None

    def dump(self, value: Any) -> None:
        if type(value) is int and value == dist.GroupMember.NON_GROUP_MEMBER:
            raise pickle.PicklingError("it may stand for a process group that this rank is not in")
        super().dump(value)


class _RescueCheck(_CopyCheck):
    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        has_device = issubclass(kind, (torch.Tensor, torch.UntypedStorage, torch.Generator))
        if (has_device and value.device.type != "cpu") or issubclass(kind, DistributedDataParallel):
            raise pickle.PicklingError("it is on the GPU")
        if kind is dist.ProcessGroup and heal.will_rebuild(value):
            return 0
        return super().persistent_id(value)


class _NullFile:
    def write(self, data: Any) -> None:
        pass


def _own_group(name: str) -> dist.ProcessGroup:
    return next(group for group in torch_private.groups() if group.group_name == name)


def _own_device() -> torch.device:
    return context().device


def _own_sampler(kind: type[Any], state: dict[str, Any]) -> Any:
    sampler = object.__new__(kind)
    vars(sampler).update(state, rank=context().rank)
    return sampler


def _revive(kind: type[Any], state: dict[str, Any]) -> Any:
    model = object.__new__(kind)
    vars(model).update(state)
    if model.device_ids:
        model.output_device = context().device.index
        model.device_ids = [model.output_device]
    torch_private.ddp_start_over(model)
    return model


def _to_own_device(storage: Any, location: str) -> Any:
    return storage if location == "cpu" else storage.to(device=context().device)


def _send(data: memoryview, target: int) -> None:
    dist.send(torch.tensor([len(data)], device=_transport_device()), target, tag=_TAG)
    for chunk in torch.frombuffer(data, dtype=torch.uint8).split(_CHUNK):
        dist.send(chunk.to(_transport_device()), target, tag=_TAG)


def _receive(source: int) -> bytearray:
    size = torch.zeros(1, dtype=torch.int64, device=_transport_device())
    dist.recv(size, source, tag=_TAG)
    data = bytearray(int(size))
    for chunk in torch.frombuffer(data, dtype=torch.uint8).split(_CHUNK):
        staged = chunk.to(_transport_device())
        dist.recv(staged, source, tag=_TAG)
        chunk.copy_(staged)
    return data


def _transport_device() -> torch.device:
    on_cpu = "cpu" in torch_private.backends(dist.group.WORLD)
    return torch.device("cpu") if on_cpu else context().device
