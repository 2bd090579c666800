"""Reads this machine. Whatever cannot be read gives a plainer machine and a note."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path

from nbdist.hardware import sysfs
from nbdist.hardware.gpus import read_gpus
from nbdist.placement.bind import openmp_binding
from nbdist.placement.machine import Cpus, Machine, NumaNode
from nbdist.system import cgroups


def read_machine(
    root: Path = Path("/"),
    environ: Mapping[str, str] = os.environ,
    allowed: Iterable[int] | None = None,
) -> Machine:
    """The machine whose /sys and /proc are under `root`; by default as this process sees it."""
    notes = []
    if allowed is None and hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    elif allowed is None:
        allowed = range(os.cpu_count() or 1)
        notes.append("This system cannot pin processes, so ranks get only their thread counts.")
    allowed = tuple(sorted(allowed))
    # Some containers rewrite the list of online CPUs, so it need not hold the allowed ones.
    cpus = tuple(sorted({*sysfs.online_cpus(root), *allowed}))

    cores = sysfs.cores(root, cpus)
    if not cores and not notes:
        notes.append("/sys does not say which CPUs share a core, so each counts as one.")
    cores += tuple((cpu,) for cpu in set(cpus).difference(*cores))

    numa = sysfs.numa_nodes(root, cpus)
    if not any(node.cpus for node in numa):
        numa = (NumaNode(0, cpus),)  # a kernel without NUMA
    if asked := openmp_binding(environ):
        notes.append(f"torch's threads ignore {asked[0]}: --bind places them, rank by rank.")
    gpus = read_gpus(root, environ)
    return Machine(
        name=socket.gethostname(),
        numa=numa,
        cores=_in_order(cores),
        allowed_cpus=allowed,
        gpus=gpus.held,
        visible=gpus.visible,
        l3=_in_order(sysfs.l3_caches(root, cpus)),
        cpu_quota=cgroups.cpu_quota(root),
        in_slurm_job="SLURM_JOB_ID" in environ,
        notes=(*notes, *gpus.notes, *gpus.why_none),
        why_no_gpu=gpus.why_none,
    )


def _in_order(groups: Iterable[Cpus]) -> tuple[Cpus, ...]:
    return tuple(sorted(groups))
