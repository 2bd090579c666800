"""Reads this machine from /sys. Whatever cannot be read gives a plainer machine and a note."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from nbdist.errors import OptionError
from nbdist.hardware.gpus import read_gpus
from nbdist.placement.bind import openmp_binding
from nbdist.placement.machine import NO_NODE, Cpus, Gpu, Machine, NumaNode
from nbdist.system import cgroups
from nbdist.system.files import read_text
from nbdist.text.ranges import parse_ranges

_CPUS = "sys/devices/system/cpu"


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
    cpus = tuple(sorted({*_read_cpus(root / _CPUS / "online"), *allowed}))

    cores = _cpu_groups(root, cpus, "topology/thread_siblings_list")
    if not cores and not notes:
        notes.append("/sys does not say which CPUs share a core, so each counts as one.")
    cores += [(cpu,) for cpu in set(cpus).difference(*cores)]

    numa = _numa_nodes(root, cpus)
    if not any(node.cpus for node in numa):
        numa = (NumaNode(0, cpus),)  # a kernel without NUMA
    if asked := openmp_binding(environ):
        notes.append(f"torch's threads ignore {asked[0]}: --bind places them, rank by rank.")
    gpus = read_gpus(root, environ)
    return Machine(
        name=socket.gethostname(),
        numa=numa,
        cores=tuple(sorted(cores)),
        allowed_cpus=allowed,
        gpus=tuple(_placed(gpu, root) for gpu in gpus.held),
        visible=gpus.visible,
        l3=tuple(sorted(_l3_caches(root, cpus))),
        cpu_quota=cgroups.cpu_quota(root),
        in_slurm_job="SLURM_JOB_ID" in environ,
        notes=(*notes, *gpus.notes, *gpus.why_none),
        why_no_gpu=gpus.why_none,
    )


def _read_cpus(path: Path) -> Cpus:
    try:
        return tuple(sorted(parse_ranges(read_text(path), path.name)))
    except OptionError:
        return ()


def _numa_nodes(root: Path, cpus: Cpus) -> tuple[NumaNode, ...]:
    folders = root.glob("sys/devices/system/node/node[0-9]*")
    free = set(cpus)
    nodes = []
    for number, folder in sorted((int(f.name[4:]), f) for f in folders if f.name[4:].isdigit()):
        own = tuple(cpu for cpu in _read_cpus(folder / "cpulist") if cpu in free)
        free.difference_update(own)
        distances = read_text(folder / "distance").split()
        nodes.append(NumaNode(number, own, tuple(int(d) for d in distances if d.isdigit())))
    return tuple(nodes)


def _l3_caches(root: Path, cpus: Cpus) -> list[Cpus]:
    for cpu in cpus[:1] + cpus[-1:]:
        for cache in (root / _CPUS / f"cpu{cpu}/cache").glob("index*"):
            if read_text(cache / "level") == "3":
                return _cpu_groups(root, cpus, f"cache/{cache.name}/shared_cpu_list")
    return []


def _cpu_groups(root: Path, cpus: Cpus, file: str) -> list[Cpus]:
    """Disjoint groups of those CPUs that have this file, at one read for each group."""
    free = set(cpus)
    groups = []
    for cpu in cpus:
        if cpu in free:
            group = tuple(c for c in _read_cpus(root / _CPUS / f"cpu{cpu}" / file) if c in free)
            if group:
                free.difference_update(group)
                groups.append(group)
    return groups


def _placed(gpu: Gpu, root: Path) -> Gpu:
    """With the NUMA node and the local CPUs of its PCI device."""
    device = root / f"sys/bus/pci/devices/{gpu.pci}"
    node, cpus = read_text(device / "numa_node"), _read_cpus(device / "local_cpulist")
    return replace(gpu, numa=int(node) if node.isdigit() else NO_NODE, cpus=cpus)
