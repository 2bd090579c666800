"""Ways to start one agent on each node."""

from __future__ import annotations

import shutil
import socket
from pathlib import Path

from nbdist.errors import OptionError
from nbdist.launch.launcher import Launcher, Listener
from nbdist.options.cluster import ClusterOptions
from nbdist.options.launching import named_launcher
from nbdist.reports import Origin

__all__ = ["Launcher", "Listener", "choose", "launcher_for"]


def choose(options: ClusterOptions, origin: Origin) -> str:
    """The launcher's name: as the options say, or else as the surroundings suggest."""
    if named := named_launcher(options):
        return named
    environ = origin.environ
    has_slurm = bool(shutil.which("srun", path=environ.get("PATH")))
    if options.nnodes and options.nnodes.most > 1:
        if has_slurm:
            return "slurm"
        raise OptionError(
            f"--nnodes {options.nnodes} needs a way to start nodes, and this machine has no Slurm."
            "\nName them with --hosts a,b, or start them yourself with --launcher external."
        )
    if "SLURM_JOB_ID" not in environ or not has_slurm:
        return "local"
    # In an allocation. A shell from salloc is on the login node, a notebook server on a job's node.
    here = socket.gethostname().partition(".")[0]
    on_its_node = "SLURMD_NODENAME" in environ or environ.get("SLURM_JOB_NODELIST") == here
    one_node = options.nnodes or options.standalone or environ.get("SLURM_JOB_NUM_NODES") == "1"
    return "local" if on_its_node and one_node else "slurm"


def launcher_for(
    options: ClusterOptions, origin: Origin, cluster_id: str, folder: Path, listener: Listener
) -> Launcher:
    kind: type[Launcher]
    match choose(options, origin):
        case "slurm":
            from nbdist.launch.slurm.launcher import SlurmLauncher

            kind = SlurmLauncher
        case "ssh":
            from nbdist.launch.ssh import SshLauncher

            kind = SshLauncher
        case "external":
            from nbdist.launch.external import ExternalLauncher

            kind = ExternalLauncher
        case _:
            from nbdist.launch.local import LocalLauncher

            kind = LocalLauncher
    return kind(options, origin, cluster_id, folder, listener)
