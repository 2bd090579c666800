"""Whether torchrun, srun or mpirun started this process as one of several. Pure."""

from collections.abc import Mapping

from nbdist.identity import FIRST_SPECIAL_STEP, LAUNCHERS, MPICH, SLURM
from nbdist.protocol.handshake import LauncherTask


def read_task(environ: Mapping[str, str]) -> LauncherTask | None:
    def number(name: str) -> int | None:
        return int(environ[name]) if environ.get(name, "").isdecimal() else None

    for names in LAUNCHERS:
        launcher, rank, size = names, number(names.ranks[0]), number(names.sizes[0])
        if rank is None or size is None or rank >= size:
            continue
        if names is SLURM and (number("SLURM_STEP_ID") or 0) >= FIRST_SPECIAL_STEP:
            continue
        # srun's PMI plug-ins set MPICH's variables too, but not the local rank.
        if names is MPICH and names.ranks[1] not in environ and rank == number(SLURM.ranks[0]):
            launcher = SLURM
        command, gpus = launcher.command, _granted_gpus(environ)
        launch = " ".join([command, str(size), *(environ.get(name, "") for name in names.run)])
        return LauncherTask(command, launch, rank, size, gpus, launcher.per_node)
    return None


def _granted_gpus(environ: Mapping[str, str]) -> int | None:
    granted = environ.get("SLURM_GPUS_ON_NODE", "")
    each_has_its_own = "SLURM_GPUS_PER_TASK" in environ or "SLURM_GPU_BIND" in environ
    return int(granted) if granted.isdecimal() and not each_has_its_own else None
