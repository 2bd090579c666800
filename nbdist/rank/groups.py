"""The rank's process group."""

from __future__ import annotations

import os

import torch.distributed as dist

from nbdist.identity import context


def create(backend: str, generation: int) -> None:
    """Join the default group. Every generation has keys of its own in the store."""
    who = context()
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    on_gpu = who.device.type == "cuda" and "nccl" in backend
    dist.init_process_group(
        backend,
        store=dist.PrefixStore(f"nbdist/{generation}", store),
        rank=who.rank,
        world_size=who.world_size,
        device_id=who.device if on_gpu else None,
    )
