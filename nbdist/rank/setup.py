"""Makes a freshly forked process into one particular rank."""

import gc
import os
import random
import sys
from collections.abc import Mapping
from multiprocessing import reduction
from typing import Any

from nbdist import identity
from nbdist.placement.plan import RankPlacement
from nbdist.rank import pinning
from nbdist.rank.shell import interpreter, tracebacks
from nbdist.system.nccl_settings import HOST_ID


def import_torch() -> None:
    """In the fork server, before any module of --preload."""
    # Lightning takes a prompt to mean that it must fork ranks of its own.
    vars(sys).pop("ps1", None)
    reduction.dump = _dump_process
    import nbdist.rank.hangs.probe
    import nbdist.rank.recovery.abort  # noqa: F401


def _dump_process(*args: Any, **kwargs: Any) -> None:
    from nbdist.rank import children

    children.dump(*args, **kwargs)


def apply_placement(placement: RankPlacement, threads: int | None) -> str:
    """Give the rank its cores, its device and random numbers of its own. Names the device."""
    import torch

    device = pinning.apply(placement, threads)
    if device.type == "cuda":
        from nbdist.rank.c10d import nccl_env

        nccl_env.warn_of_late_settings()
    # A fork copies the generators' state.
    random.seed()
    torch.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    sys.argv[1:] = []  # the fork server's, which a script's argparse would refuse
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # for the rank's subprocesses
    interpreter.current().user_ns.update(torch=torch, dist=torch.distributed, device=device)
    gc.enable()
    return str(device)


def assign_rank(environ: Mapping[str, str], device: str, backend: str) -> None:
    """Tell the rank who it is, by the variables of torchrun."""
    os.environ.update(environ)
    tracebacks.shares_gpus = HOST_ID in environ
    who = identity.adopt(device, None if backend == "none" else backend)
    names = {"rank": who.rank, "local_rank": who.local_rank, "world_size": who.world_size}
    interpreter.current().user_ns.update(names)
