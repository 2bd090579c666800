"""Makes a freshly forked process into one particular rank."""

from __future__ import annotations

import gc
import os
import random
import sys
from collections.abc import Mapping

from nbdist import identity
from nbdist.placement.plan import Seat
from nbdist.rank import pinning, shell


def import_torch() -> None:
    import nbdist.rank.witness  # noqa: F401


def take_seat(seat: Seat, threads: int | None) -> str:
    """Give the rank its cores, its device and random numbers of its own. Names the device."""
    import torch

    device = pinning.take_seat(seat, threads)
    # A fork copies the generators' state.
    random.seed()
    torch.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # for the rank's subprocesses
    shell.current().user_ns.update(torch=torch, dist=torch.distributed, device=device)
    gc.enable()
    return str(device)


def take_number(environ: Mapping[str, str], device: str, backend: str) -> None:
    """Tell the rank who it is, by the variables of torchrun."""
    os.environ.update(environ)
    who = identity.adopt(device, None if backend == "none" else backend)
    names = {"rank": who.rank, "local_rank": who.local_rank, "world_size": who.world_size}
    shell.current().user_ns.update(names)
