"""Makes a freshly forked process into one particular rank."""

import gc
import importlib
import os
import pkgutil
import random
import sys
from collections.abc import Mapping
from multiprocessing import reduction

from nbdist import identity
from nbdist.placement.plan import RankPlacement
from nbdist.rank import children, descriptors, environment, pinning
from nbdist.rank.shell import interpreter, tracebacks
from nbdist.system.nccl_settings import HOST_ID


def import_torch() -> None:
    """In the fork server, before any module of --preload."""
    # Lightning takes a prompt to mean that it must fork ranks of its own.
    vars(sys).pop("ps1", None)
    reduction.dump = children.dump
    # All of ours now: later, sys.path is the user's.
    for module in pkgutil.walk_packages([os.path.dirname(__file__)], f"{__package__}."):
        importlib.import_module(module.name)


def apply_placement(placement: RankPlacement, threads: int | None) -> str:
    """Give the rank its cores, its device and random numbers of its own. Names the device."""
    import torch

    from nbdist.rank.recovery.variables import named_models
    from nbdist.rank.summaries import checksums, fingerprints

    with descriptors.claiming():  # the GPU's
        device = pinning.apply(placement, threads)
    if device.type == "cuda":
        from nbdist.rank.c10d import nccl_env

        nccl_env.warn_of_late_settings()
        checksums.beside_gpu = True
    # A fork copies the generators' state.
    random.seed()
    torch.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    sys.argv[1:] = []  # the fork server's, which a script's argparse would refuse
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # for the rank's subprocesses
    environment.remember()
    modules = {"torch": torch, "dist": torch.distributed, "nbdist": sys.modules["nbdist"]}
    interpreter.current().user_ns.update(modules, device=device)
    interpreter.current().fingerprint = lambda value: fingerprints.of_shown(
        value, lambda: named_models().values()
    )
    gc.enable()
    return str(device)


def assign_rank(environ: Mapping[str, str], device: str, backend: str) -> None:
    """Tell the rank who it is, by the variables of torchrun."""
    environment.assign(environ)
    tracebacks.shares_gpus = HOST_ID in environ
    who = identity.adopt(environment.started, device, None if backend == "none" else backend)
    names = {"rank": who.rank, "local_rank": who.local_rank, "world_size": who.world_size}
    interpreter.current().user_ns.update(names)
