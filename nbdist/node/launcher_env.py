"""Whether torchrun, srun or mpirun started this process as one of several. Pure."""

from __future__ import annotations

from collections.abc import Mapping

from nbdist.identity import FIRST_SPECIAL_STEP
from nbdist.protocol.handshake import LauncherTask

# The launcher, its variables for the rank and the size, and those that tell its runs apart.
# torchrun and mpirun may themselves run under srun, so they come first.
_LAUNCHERS = (
    ("torchrun", "RANK", "WORLD_SIZE", ("TORCHELASTIC_RUN_ID", "MASTER_PORT")),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE",)),
    ("mpirun", "PMI_RANK", "PMI_SIZE", ("PMI_JOBID",)),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)


def read_task(environ: Mapping[str, str]) -> LauncherTask | None:
    def number(name: str) -> int | None:
        return int(environ[name]) if environ.get(name, "").isdecimal() else None

    for launcher, rank_name, size_name, marks in _LAUNCHERS:
        rank, size = number(rank_name), number(size_name)
        if rank is None or size is None or rank >= size:
            continue
        if launcher == "srun" and (number("SLURM_STEP_ID") or 0) >= FIRST_SPECIAL_STEP:
            continue
        # srun's PMI plug-ins set MPICH's variables too. MPICH's own mpirun also sets this one.
        if rank_name == "PMI_RANK" and "MPI_LOCALRANKID" not in environ:
            launcher = "srun" if rank == number("SLURM_PROCID") else launcher
        launch = " ".join([launcher, str(size), *(environ.get(name, "") for name in marks)])
        return LauncherTask(launcher, launch, rank, size, _granted_gpus(environ))
    return None


def _granted_gpus(environ: Mapping[str, str]) -> int | None:
    granted = environ.get("SLURM_GPUS_ON_NODE", "")
    each_has_its_own = "SLURM_GPUS_PER_TASK" in environ or "SLURM_GPU_BIND" in environ
    return int(granted) if granted.isdecimal() and not each_has_its_own else None
