"""Carries what a rank holds on the CPU into its replacement, after CUDA has failed for good."""

import os
import pickle
import tempfile
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist.identity import context
from nbdist.protocol.recovery import Rescued
from nbdist.rank.hangs import nccl_watch
from nbdist.rank.recovery import heal, refill
from nbdist.rank.shell import interpreter


class _RescueCheck(refill.CopyCheck):
    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        has_device = issubclass(kind, (torch.Tensor, torch.UntypedStorage, torch.Generator))
        if (has_device and value.device.type != "cpu") or issubclass(kind, DistributedDataParallel):
            raise pickle.PicklingError("it is on the GPU")
        if kind is torch.distributed.ProcessGroup and heal.will_rebuild(value):
            return 0
        return super().persistent_id(value)


def save() -> Rescued:
    """Into a file on this node, which only this user can read."""
    variables, refused = refill.sort_out([], lambda: _RescueCheck([context().rank]))
    descriptor, file = tempfile.mkstemp(prefix="nbdist-rescued-")
    try:
        with open(descriptor, "wb") as stream:
            refill.write(variables, stream)
    except Exception:
        os.remove(file)
        return Rescued(nccl_watch.sticky_error, lost=(*variables, *refused))
    return Rescued(nccl_watch.sticky_error, file, tuple(variables), tuple(refused))


def load(files: dict[int, str]) -> None:
    file = files[context().rank]
    try:
        interpreter.current().user_ns.update(torch.load(file, weights_only=False))
    finally:
        os.remove(file)
