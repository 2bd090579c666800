"""`nbdist.context()`: which rank this process is."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Context:
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    node_rank: int
    device_name: str
    backend: str | None  # None where nbdist made no process group
    source: str  # "nbdist" on a rank, else "alone"

    @property
    def device(self) -> torch.device:
        import torch

        return torch.device(self.device_name)


_adopted: Context | None = None


def adopt(device: str, backend: str | None) -> Context:
    """On a rank whose environment has just been set: remember what it says."""
    global _adopted
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    rank, local_rank, size, local_size, node_rank = (int(os.environ[name]) for name in names)
    _adopted = Context(rank, local_rank, size, local_size, node_rank, device, backend, "nbdist")
    return _adopted


def context() -> Context:
    """The rank, sizes, device and backend of the calling process."""
    return _adopted or Context(0, 0, 1, 1, 0, "cpu", None, "alone")
