"""Reads what ranks use from outside, so that it needs neither their GIL nor a GPU context."""

import contextlib
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from nbdist.hardware.gpu_drivers import DriverError, nvml
from nbdist.placement.machine import Gpu
from nbdist.protocol.status import GpuUsage, Usage
from nbdist.system.files import read_text


def read(processes: Mapping[int, Gpu | None], root: Path = Path("/")) -> list[Usage]:
    """For each process id, with its GPU. A process that has ended is left out."""
    gpus = {gpu for gpu in processes.values() if gpu}
    used = {gpu: _amd(gpu, root) for gpu in gpus if gpu.vendor == "amd"}
    if nvidia := gpus - set(used):
        with contextlib.suppress(DriverError), nvml() as library:
            used.update({gpu: _nvidia(gpu, library) for gpu in nvidia})
    found = []
    for pid, gpu in processes.items():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            times, memory = process.cpu_times(), process.memory_info().rss
            on_gpu = used.get(gpu, GpuUsage()) if gpu else GpuUsage()
            found.append(Usage(pid, time.monotonic(), times.user + times.system, memory, on_gpu))
    return found


def _nvidia(gpu: Gpu, library: Any) -> GpuUsage:
    percent = memory = capacity = None
    with contextlib.suppress(library.NVMLError):
        if gpu.uuid:
            handle = library.nvmlDeviceGetHandleByUUID(gpu.uuid)
        else:
            handle = library.nvmlDeviceGetHandleByPciBusId(gpu.pci or "")
        with contextlib.suppress(library.NVMLError):  # a MIG instance has no such figure
            percent = library.nvmlDeviceGetUtilizationRates(handle).gpu
        held = library.nvmlDeviceGetMemoryInfo(handle)
        memory, capacity = held.used, held.total
    return GpuUsage(percent, memory, capacity)


def _amd(gpu: Gpu, root: Path) -> GpuUsage:
    names = ("gpu_busy_percent", "mem_info_vram_used", "mem_info_vram_total")
    texts = (read_text(root / f"sys/bus/pci/devices/{gpu.pci}/{name}") for name in names)
    return GpuUsage(*(int(text) if text.isdecimal() else None for text in texts))
