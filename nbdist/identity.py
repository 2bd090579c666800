"""`nbdist.context()`: which rank this process is, under nbdist or any other launcher."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from nbdist.errors import Error

if TYPE_CHECKING:
    import torch

# The variables that every rank starts with.
RANK_NAMES = ("torch", "dist", "nbdist", "rank", "local_rank", "world_size", "device")
# Tells a rank's children what torchrun's variables leave out.
_INHERITED = "NBDIST_CONTEXT"

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, external and interactive steps
_MPI_PER_NODE = "-N {n} (MPICH: -ppn {n}; Slurm: --ntasks-per-node={n})"


class LauncherVariables(NamedTuple):
    """The environment variables in which a launcher describes each of its processes."""

    source: str  # as in `Context`
    command: str
    per_node: str  # its flag for {n} tasks on each node
    ranks: tuple[str, str]  # global and local
    sizes: tuple[str, str]
    run: tuple[str, ...]  # these tell its runs apart
    node_rank: str = ""


# In this order, because torchrun may run under any of the others, and mpirun under Slurm.
LAUNCHERS = TORCHRUN, OPENMPI, MPICH, SLURM = (
    LauncherVariables(
        "torchrun",
        "torchrun",
        "--nproc-per-node={n}",
        ("RANK", "LOCAL_RANK"),
        ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        ("TORCHELASTIC_RUN_ID", "MASTER_PORT"),
        "GROUP_RANK",
    ),
    LauncherVariables(
        "openmpi",
        "mpirun",
        _MPI_PER_NODE,
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("PMIX_NAMESPACE",),
    ),
    LauncherVariables(
        "mpich",
        "mpirun",
        _MPI_PER_NODE,
        ("PMI_RANK", "MPI_LOCALRANKID"),
        ("PMI_SIZE", "MPI_LOCALNRANKS"),
        ("PMI_JOBID",),
    ),
    LauncherVariables(
        "slurm",
        "srun",
        "--ntasks-per-node={n}",
        ("SLURM_PROCID", "SLURM_LOCALID"),
        ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
        ("SLURM_JOB_ID", "SLURM_STEP_ID"),
        "SLURM_NODEID",
    ),
)


@dataclass(frozen=True)
class Context:
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    node_rank: int | None  # None on several nodes whose launcher does not number them, as MPI
    device_name: str  # empty where the launcher chose no device
    backend: str | None  # None where there is no process group of nbdist's or, elsewhere, torch's
    source: str  # "nbdist", "torchrun", "openmpi", "mpich", "slurm" or "alone"

    @property
    def device(self) -> torch.device:
        """The device that nbdist gave the rank. Elsewhere the local rank's GPU, or the CPU."""
        import torch

        if self.device_name:
            return torch.device(self.device_name)
        gpus = torch.cuda.device_count()
        if 1 < gpus <= self.local_rank:
            raise Error(
                f"Local rank {self.local_rank} has no GPU: this node has {gpus}, and {self.source} "
                f"started {self.local_world_size} ranks on it.\nStart at most {gpus} on each node."
            )
        # A launcher may show each task only its own GPU.
        return torch.device(f"cuda:{min(self.local_rank, gpus - 1)}" if gpus else "cpu")


_adopted: Context | None = None


def adopt(environ: Mapping[str, str], device: str, backend: str | None) -> Context:
    """On a rank that has just been given torchrun's variables: remember what they say."""
    global _adopted
    told = os.environ[_INHERITED] = json.dumps([environ["TORCHELASTIC_RUN_ID"], device, backend])
    _adopted = _read({**environ, _INHERITED: told})
    return _adopted


def is_rank() -> bool:
    return _adopted is not None


def context() -> Context:
    """The rank, sizes, device and backend of the calling process, and the `source` of them."""
    return _adopted or _read(os.environ)


def _read(environ: Mapping[str, str]) -> Context:
    for names in (TORCHRUN, OPENMPI, MPICH):
        if all(name in environ for name in names.ranks):
            rank, local_rank, size, local_size = (
                _number(environ, name) for name in (*names.ranks, *names.sizes)
            )
            node_rank = 0 if size == local_size else None
            if names.node_rank and names.node_rank in environ:
                node_rank = _number(environ, names.node_rank)
            numbers = (rank, local_rank, size, local_size, node_rank)
            run, device, backend = json.loads(environ.get(_INHERITED, '["", "", null]'))
            if run == environ.get("TORCHELASTIC_RUN_ID"):  # not a torchrun that a cell started
                return Context(*numbers, device, backend, "nbdist")
            return Context(*numbers, "", _backend(), names.source)
    # A batch script has a job's task count too, but is one process.
    if "SLURM_STEP_ID" in environ and _number(environ, "SLURM_STEP_ID") < FIRST_SPECIAL_STEP:
        rank, local_rank, size, node = (
            _number(environ, name) for name in (*SLURM.ranks, SLURM.sizes[0], SLURM.node_rank)
        )
        local_size = _tasks_on(node, environ.get(SLURM.sizes[1], ""))
        return Context(rank, local_rank, size, local_size, node, "", _backend(), SLURM.source)
    if "RANK" in environ and "WORLD_SIZE" in environ and _number(environ, "WORLD_SIZE") > 1:
        _number(environ, "LOCAL_RANK")  # raises: a rank of something must not pass for alone
    return Context(0, 0, 1, 1, 0, "", _backend(), "alone")


def _number(environ: Mapping[str, str], name: str) -> int:
    value = environ.get(name)
    if value is None or not re.fullmatch(r"\s*[0-9]{1,18}\s*", value):
        found = "not set" if value is None else f"{value!r}, not a number"
        raise Error(
            f"Cannot tell which rank this is: {name} is {found}.\n"
            "Set it beside the launcher's other variables, or unset those."
        )
    return int(value)


def _tasks_on(node: int, layout: str) -> int:
    """A node's count in a list such as `2(x3),1`."""
    passed = 0
    for tasks, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", layout):
        passed += int(repeats or 1)
        if node < passed:
            return int(tasks)
    raise Error(
        f"Cannot tell how many ranks node {node} has: SLURM_STEP_TASKS_PER_NODE is {layout!r}.\n"
        "Start the script with srun, or unset SLURM_STEP_ID."
    )


def _backend() -> str | None:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return str(dist.get_backend())
    return None
