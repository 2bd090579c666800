"""Gathers the doctor's facts about this node: on a live rank, or in a process of its own."""

import os
import pickle
import resource
import shutil
import socket
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from nbdist.doctor.facts import (
    ANSWER_MARK,
    GpuProcess,
    NodeFacts,
    NvidiaDriver,
    TorchBuild,
    installed_versions,
)
from nbdist.hardware import gpu_drivers
from nbdist.hardware.discovery import read_machine
from nbdist.system import nccl_settings, processes
from nbdist.system.files import read_text

_RESOLVE_SECONDS = 3


def main() -> None:
    """Write the facts, pickled, to the standard output."""
    processes.allow_many_descriptors()  # as an agent would
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # imports may print
        machine = read_machine()
        answer.write(ANSWER_MARK)
        pickle.dump(NodeFacts(machine.name, machine, **examine(may_start_cuda=True)), answer)


def examine(may_start_cuda: bool = False, root: Path = Path("/")) -> dict[str, Any]:
    """The fields of NodeFacts but for the machine, of which a pinned rank sees only its share."""
    driver, gpu_processes = _nvidia() if gpu_drivers.has_nvidia_driver(root) else (None, _amd(root))
    return {
        "torch": _torch_build(may_start_cuda),
        "driver": driver,
        "gpu_processes": gpu_processes,
        "shm": _shm(root / "dev/shm"),
        "open_files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "addresses": _resolve(socket.gethostname()),
        "interfaces": tuple(name for _, name in socket.if_nameindex()),
        "variables": nccl_settings.in_force(os.environ)
        | {name: value for name, value in os.environ.items() if name.startswith("GLOO_")},
        "versions": installed_versions(),
    }


def _torch_build(may_start_cuda: bool) -> TorchBuild | str:
    try:
        import torch
        import torch.distributed as dist
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    nccl = None
    if dist.is_available() and dist.is_nccl_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
    devices, architectures = None, []
    if may_start_cuda or torch.cuda.is_initialized():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            devices = torch.cuda.device_count() if torch.cuda.is_available() else 0
            architectures = torch.cuda.get_arch_list()
    cuda, hip = torch.version.cuda, torch.version.hip
    return TorchBuild(str(torch.__version__), cuda, hip, nccl, tuple(architectures), devices)


def _nvidia() -> tuple[NvidiaDriver | str, tuple[GpuProcess, ...] | None]:
    try:
        with gpu_drivers.nvml() as nvml:
            devices = dict(gpu_drivers.nvml_devices(nvml))
            major, rest = divmod(nvml.nvmlSystemGetCudaDriverVersion(), 1000)
            capabilities = {
                pci: nvml.nvmlDeviceGetCudaComputeCapability(handle)
                for pci, handle in devices.items()
            }
            driver = NvidiaDriver(
                nvml.nvmlSystemGetDriverVersion(), (major, rest // 10), capabilities
            )
            try:
                return driver, tuple(
                    GpuProcess(pci, process.pid, process.usedGpuMemory, _owner(process.pid))
                    for pci, handle in devices.items()
                    for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle)
                )
            except nvml.NVMLError:  # under MIG and WSL
                return driver, None
    except gpu_drivers.DriverError as error:
        return str(error), None


def _amd(root: Path) -> tuple[GpuProcess, ...] | None:
    processes = root / "sys/class/kfd/kfd/proc"
    if not processes.is_dir():
        return None
    return tuple(
        GpuProcess(gpu.pci or "", int(file.parent.name), int(used), _owner(int(file.parent.name)))
        for folder, gpu in gpu_drivers.amd_nodes(root)
        for file in processes.glob(f"[0-9]*/vram_{read_text(folder / 'gpu_id')}")
        if (used := read_text(file)).isdecimal() and int(used) >= 2**24  # less is bookkeeping
    )


def _owner(pid: int) -> str:
    import psutil  # here, so that a Python without it can still be examined

    try:
        process = psutil.Process(pid)
        return f"{process.username()}'s {process.name()}"
    except psutil.Error:
        return ""


def _shm(folder: Path) -> tuple[int, int] | None:
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    return (usage.total, usage.free) if usage.total else None


def _resolve(name: str) -> tuple[str, ...]:
    found: list[str] = []

    def ask() -> None:
        with suppress(OSError, UnicodeError):
            answers = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
            found.extend(str(answer[4][0]) for answer in answers)

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_RESOLVE_SECONDS)
    return tuple(found)
