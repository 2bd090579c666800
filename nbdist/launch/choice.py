"""Which launcher starts the agents."""

from __future__ import annotations

import shutil
import socket
from typing import TYPE_CHECKING

from nbdist.errors import OptionError, StartError
from nbdist.options.cluster import ClusterOptions
from nbdist.options.launching import named_launcher
from nbdist.protocol.status import KernelOrigin

if TYPE_CHECKING:
    from nbdist.launch.launcher import Launcher


def choose(
    options: ClusterOptions, origin: KernelOrigin, current: Launcher | None = None
) -> type[Launcher]:
    """As the options say, or else as the surroundings suggest. Only that one is imported."""
    named = named_launcher(options)
    if not named and current and current.holds_nodes:
        return type(current)  # a restart with --nnodes 1 must not move the ranks to the login node
    chosen: type[Launcher]
    match named or _suggested(options, origin):
        case "slurm":
            from nbdist.launch.slurm.launcher import SlurmLauncher as chosen
        case "ssh":
            from nbdist.launch.ssh import SshLauncher as chosen
        case "external":
            from nbdist.launch.external import ExternalLauncher as chosen
        case "local" if _in_job(origin):
            from nbdist.launch.slurm.in_job import InPlaceLauncher as chosen
        case "local":
            from nbdist.launch.local import LocalLauncher as chosen
    return chosen


def is_surely_local(options: ClusterOptions, origin: KernelOrigin) -> bool:
    """Whether that is known without asking Slurm."""
    named = named_launcher(options)
    return named == "local" or not (named or options.nnodes or "SLURM_JOB_ID" in origin.environ)


def _suggested(options: ClusterOptions, origin: KernelOrigin) -> str:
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
