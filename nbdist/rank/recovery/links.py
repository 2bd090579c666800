"""Carries tensors and objects from one rank to some others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbdist.identity import context
from nbdist.rank.c10d import torch_private
from nbdist.rank.image import parcel

_CHUNK = 64 * 2**20
_TAG = 2**31 - 1  # so that no open isend of the user's is taken for ours


class Link:
    """The source and each target make the same calls on it. Other ranks make none."""

    def __init__(self, source: int, targets: Sequence[int]) -> None:
        self.source, self.targets = source, targets
        self.sends = context().rank == source
        self.involves_me = self.sends or context().rank in targets
        everyone = {source, *targets}
        same = [g for g in torch_private.groups() if set(torch_private.members(g)) == everyone]
        # Where no group has just these ranks, the source sends to one after the other.
        self._group = min(
            same, key=lambda each: (each is not dist.group.WORLD, each.group_name), default=None
        )
        on_gpu = "cuda" in torch_private.backends(self._group or dist.group.WORLD)
        if self._group is None:  # gloo cannot send from a GPU
            on_gpu = "cpu" not in torch_private.backends(dist.group.WORLD)
        self._device = context().device if on_gpu else torch.device("cpu")

    def copy(self, tensor: torch.Tensor) -> None:
        """In place on the targets."""
        if not tensor.numel():
            return
        carried = tensor.to(self._device).contiguous()
        data = carried.reshape(-1).view(torch.uint8)  # no backend knows every dtype
        if self._group is not None:
            dist.broadcast(data, self.source, self._group)
        elif self.sends:
            for target in self.targets:
                dist.send(data, target, tag=_TAG)
        else:
            dist.recv(data, self.source, tag=_TAG)
        if carried is not tensor and not self.sends:
            tensor.copy_(carried)

    def carry(self, value: Any) -> Any:
        """Gives the source's value. What was on its GPU arrives on the receiver's."""
        outline, blocks = parcel.pack(value) if self.sends else (b"", [])
        self.copy(size := torch.tensor([len(outline)], device="cpu"))
        data = bytearray(outline if self.sends else int(size))
        for each in (torch.frombuffer(data, dtype=torch.uint8), *blocks):
            self._copy_in_chunks(each)
        return value if self.sends else parcel.unpack(bytes(data), self._copy_in_chunks)

    def _copy_in_chunks(self, data: torch.Tensor) -> None:
        for chunk in data.split(_CHUNK):
            self.copy(chunk)
