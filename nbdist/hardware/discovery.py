"""Reads this machine's CPUs and GPUs. What cannot be read gives a plainer machine and a note."""

import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from nbdist.errors import OptionError
from nbdist.hardware import gpu_drivers
from nbdist.hardware.gpu_drivers import DriverError
from nbdist.placement.bind import openmp_binding
from nbdist.placement.machine import NO_NODE, Cpus, Gpu, Machine, NumaNode
from nbdist.system import cgroups
from nbdist.system.files import read_text
from nbdist.text.ranges import parse_ranges

_CPUS = "sys/devices/system/cpu"

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_NO_GPUS = ("", "-1")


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
    why_no_gpu: list[str] = []
    held, shown = _read_gpus(root, environ, notes, why_no_gpu)
    return Machine(
        name=socket.gethostname(),
        numa=numa,
        cores=tuple(sorted(cores)),
        allowed_cpus=allowed,
        gpus=tuple(held),
        visible=tuple(gpu.index for gpu in shown),
        l3=tuple(sorted(_l3_caches(root, cpus))),
        cpu_quota=cgroups.cpu_quota(root),
        in_slurm_job="SLURM_JOB_ID" in environ,
        notes=(*notes, *why_no_gpu),
        why_no_gpu=tuple(why_no_gpu),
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


def _read_gpus(
    root: Path, environ: Mapping[str, str], notes: list[str], why_no_gpu: list[str]
) -> tuple[list[Gpu], list[Gpu]]:
    """Those that this job holds, and those that CUDA or HIP shows, in its order."""
    gpus: list[Gpu] = []
    shown: list[Gpu] = []
    if gpu_drivers.has_nvidia_driver(root):
        gpus, shown = _nvidia(environ, notes, why_no_gpu)
    if not gpus and (gpus := [gpu for _, gpu in gpu_drivers.amd_nodes(root)]):
        shown = _amd(gpus, environ)

    named = [f"{name}={environ[name]}" for name in _VARIABLES if name in environ]
    if gpus and not shown and named:
        why_no_gpu.append(f"No GPU is visible with {' '.join(named)}.")
    elif not gpus and any(environ.get(name, "") not in _NO_GPUS for name in _VARIABLES):
        why_no_gpu.append(f"No GPU was found, although {' '.join(named)} is set.")
    return [_placed(gpu, root) for gpu in _held_by_job(gpus, shown, environ)], shown


def _nvidia(
    environ: Mapping[str, str], notes: list[str], why_no_gpu: list[str]
) -> tuple[list[Gpu], list[Gpu]]:
    try:
        gpus, nvml_fault = gpu_drivers.list_nvidia(), None
    except DriverError as error:
        gpus, nvml_fault = [], error
    entries = environ.get("CUDA_VISIBLE_DEVICES")
    shown = _select(gpus, entries)
    migs = [gpu for gpu in shown if _is_mig(gpu)]
    in_pci_order = len(gpus) == 1 or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if entries in _NO_GPUS or (gpus and in_pci_order and not any(map(_is_mig, gpus))):
        return gpus, shown
    # Only CUDA knows which GPU it holds to be the fastest, and which MIG instances it takes.
    try:
        shown = _identify(gpu_drivers.ask_cuda(environ), gpus)
        if nvml_fault:
            notes.append(f"NVML does not answer ({nvml_fault}), so only visible GPUs are known.")
    except DriverError as error:
        shown = migs[:1] or shown
        if nvml_fault:
            why_no_gpu.append(f"No GPU was found: NVML says {nvml_fault}, and CUDA says {error}.")
        elif gpus:
            notes.append(f"CUDA does not answer ({error}), so GPUs are taken in PCI order.")
    if len(shown) < len(migs):
        notes.append(f"CUDA shows a process only {len(shown)} of the {len(migs)} MIG instances.")
    return gpus, shown


def _amd(gpus: list[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    # HIP chooses among what ROCr leaves, and reads CUDA's variable if its own is empty.
    hip = environ.get("HIP_VISIBLE_DEVICES") or environ.get("CUDA_VISIBLE_DEVICES")
    if hip is None:
        hip = environ.get("HIP_VISIBLE_DEVICES")
    return _select(_select(gpus, environ.get("ROCR_VISIBLE_DEVICES")), hip)


def _select(gpus: Sequence[Gpu], entries: str | None) -> list[Gpu]:
    """Apply a *_VISIBLE_DEVICES list. As in the runtimes, it ends at its first bad entry."""
    if entries is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for entry in (entry.strip() for entry in entries.split(",")):
        if entry.isdecimal():
            matches = list(gpus[int(entry) : int(entry) + 1])
        else:
            matches = [gpu for gpu in gpus if entry and (gpu.uuid or "").startswith(entry)]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return [] if matches[0].vendor == "nvidia" else chosen
        chosen += matches
    return chosen


def _identify(answers: Sequence[Gpu], gpus: list[Gpu]) -> list[Gpu]:
    """Match the runtime's devices to known GPUs; `gpus` gains those that were not known."""
    for answer in sorted(answers, key=lambda gpu: gpu.pci or ""):
        if not any(gpu.pci == answer.pci for gpu in gpus):
            gpus.append(replace(answer, index=len(gpus)))
    shown = []
    for answer in answers:
        there = [gpu for gpu in gpus if gpu.pci == answer.pci]
        same = [gpu for gpu in there if (gpu.uuid or "")[4:] == (answer.uuid or "")[4:]]
        shown.append((same or there)[0])
    return list(dict.fromkeys(shown))


def _held_by_job(gpus: list[Gpu], shown: list[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    """Drop other jobs' GPUs, which show where Slurm confines jobs by variables alone."""
    if "SLURM_JOB_ID" not in environ:
        return gpus
    try:
        granted = parse_ranges(
            environ.get("SLURM_STEP_GPUS") or environ.get("SLURM_JOB_GPUS", ""), "Slurm"
        )
    except OptionError:
        return gpus  # Slurm does not hand out this node's GPUs
    if len(granted) >= len(gpus):
        return gpus  # a cgroup hides the rest, and Slurm's numbers are the whole node's
    own = [gpu for gpu in gpus if gpu.index in granted]
    return own if set(shown) <= set(own) else shown


def _is_mig(gpu: Gpu) -> bool:
    return (gpu.uuid or "").startswith("MIG-")


def _placed(gpu: Gpu, root: Path) -> Gpu:
    """With the NUMA node and the local CPUs of its PCI device."""
    device = root / f"sys/bus/pci/devices/{gpu.pci}"
    node, cpus = read_text(device / "numa_node"), _read_cpus(device / "local_cpulist")
    return replace(gpu, numa=int(node) if node.isdigit() else NO_NODE, cpus=cpus)
