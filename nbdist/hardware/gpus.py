"""Finds the GPUs that this job holds, and which of them CUDA or HIP shows, in what order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbdist.errors import OptionError
from nbdist.hardware import gpu_drivers
from nbdist.hardware.gpu_drivers import DriverError
from nbdist.placement.machine import Gpu
from nbdist.text.ranges import parse_ranges

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_NO_GPUS = ("", "-1")


@dataclass(frozen=True)
class Inventory:
    held: tuple[Gpu, ...]
    visible: tuple[int, ...]
    notes: tuple[str, ...]
    why_none: tuple[str, ...]


def read_gpus(root: Path, environ: Mapping[str, str]) -> Inventory:
    notes: list[str] = []
    why_none: list[str] = []
    gpus: list[Gpu] = []
    shown: list[Gpu] = []
    if gpu_drivers.has_nvidia_driver(root):
        gpus, shown = _nvidia(environ, notes, why_none)
    if not gpus and (gpus := [gpu for _, gpu in gpu_drivers.amd_nodes(root)]):
        shown = _amd(gpus, environ)

    named = [f"{name}={environ[name]}" for name in _VARIABLES if name in environ]
    if gpus and not shown and named:
        why_none.append(f"No GPU is visible with {' '.join(named)}.")
    elif not gpus and any(environ.get(name, "") not in _NO_GPUS for name in _VARIABLES):
        why_none.append(f"No GPU was found, although {' '.join(named)} is set.")
    held = tuple(_held_by_job(gpus, shown, environ))
    return Inventory(held, tuple(gpu.index for gpu in shown), tuple(notes), tuple(why_none))


def _nvidia(
    environ: Mapping[str, str], notes: list[str], why_none: list[str]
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
            why_none.append(f"No GPU was found: NVML says {nvml_fault}, and CUDA says {error}.")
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
