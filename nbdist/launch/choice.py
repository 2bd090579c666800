"""Which launcher starts the agents."""

from __future__ import annotations

import pkgutil
import shutil
import socket

from nbdist.errors import OptionError, StartError
from nbdist.launch.launcher import Launcher
from nbdist.options.cluster import ClusterOptions
from nbdist.options.launching import named_launcher
from nbdist.protocol.status import KernelOrigin

_CLASSES = {
    "local": "local:LocalLauncher",
    "local in a job": "slurm.in_place:InPlaceLauncher",
    "slurm": "slurm.launcher:SlurmLauncher",
    "ssh": "ssh:SshLauncher",
    "external": "external:ExternalLauncher",
}


def choose(options: ClusterOptions, origin: KernelOrigin, current: str = "") -> str:
    """The launcher's name: as the options say, or else as the surroundings suggest."""
    if named := named_launcher(options):
        return named
    if current == "slurm":  # a restart with --nnodes 1 must not move the ranks to the login node
        return current
    if options.nnodes and options.nnodes.most > 1:
        if _has_slurm(origin):
            return "slurm"
        raise OptionError(
            f"--nnodes {options.nnodes} needs a way to start nodes, and this machine has no Slurm."
            "\nName them with --hosts a,b, or start them yourself with --launcher external."
        )
    if not _in_job(origin):
        return "local"
    # A shell from salloc is on the login node, and a notebook server on one of the job's nodes.
    environ, here = origin.environ, socket.gethostname().partition(".")[0]
    on_its_node = "SLURMD_NODENAME" in environ or environ.get("SLURM_JOB_NODELIST") == here
    one_node = options.nnodes or options.standalone or environ.get("SLURM_JOB_NUM_NODES") == "1"
    if on_its_node and one_node:
        return "local"
    return "slurm" if _slurm_knows_the_job(origin) else "local"


def launcher_class(name: str, origin: KernelOrigin) -> type[Launcher]:
    name = "local in a job" if name == "local" and _in_job(origin) else name
    found = pkgutil.resolve_name(f"nbdist.launch.{_CLASSES[name]}")
    assert isinstance(found, type)
    return found


def _has_slurm(origin: KernelOrigin) -> bool:
    return bool(shutil.which("srun", path=origin.environ.get("PATH")))


def _in_job(origin: KernelOrigin) -> bool:
    return bool(origin.environ.get("SLURM_JOB_ID")) and _has_slurm(origin)


def _slurm_knows_the_job(origin: KernelOrigin) -> bool:
    """The variable outlives its job in a tmux server, and enters containers that Slurm does not."""
    from nbdist.launch.slurm.queries import Slurm

    try:
        return Slurm(origin.environ).job(origin.environ["SLURM_JOB_ID"]) is not None
    except StartError:
        return False
