"""What a rank knows about its placement, its GPU's links, its software and its free memory."""

from __future__ import annotations

import platform
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbdist.hardware.gpu_drivers import DriverError, nvml, nvml_devices, pci_address
from nbdist.identity import context
from nbdist.rank import environment, pinning
from nbdist.system.cgroups import free_memory
from nbdist.system.files import read_text
from nbdist.version import __version__

_NVLINK_CAPABILITY = 2  # NVML_P2P_CAPS_INDEX_NVLINK


def survey() -> dict[str, Any]:
    device = context().device
    on_gpu = device.type == "cuda"
    backends = {"gloo": dist.is_gloo_available(), "nccl": dist.is_nccl_available()}
    placement = pinning.observe()
    return {
        "cpus": placement.cpus,
        "pci": placement.pci or "",
        "boot": read_text(Path("/proc/sys/kernel/random/boot_id")),
        "device_name": torch.cuda.get_device_name(device) if on_gpu else _processor(),
        "gpu_links": gpu_links(placement.pci) if on_gpu and placement.pci else {},
        "backends": [name for name, there in backends.items() if there],
        "free": {"cpu": free_memory(), "cuda": _free_gpu_memory(device) if on_gpu else 0},
        "software": _software(on_gpu and backends["nccl"]),
    }


def _free_gpu_memory(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _processor() -> str:
    lines = (line.partition(":") for line in read_text(Path("/proc/cpuinfo")).splitlines())
    names = (name.strip() for key, _, name in lines if key.strip() == "model name")
    return next(names, platform.machine())


def _software(with_nccl: bool) -> dict[str, str]:
    found = {
        "nbdist": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "system": platform.platform(),
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if with_nccl else None,
    }
    started = sorted(environment.started.items())
    settings = {k: v for k, v in started if k.startswith(("NCCL_", "GLOO_"))}
    return {name: value for name, value in found.items() if value} | settings


def gpu_links(pci: str) -> dict[str, str]:
    """The kind of link to each other GPU, by its PCI address. Empty where NVML cannot tell."""
    links = {}
    with suppress(DriverError), nvml() as library:
        handles = dict(nvml_devices(library))
        if (own := handles.pop(pci, None)) is not None:
            lanes = _lanes(library, own)
            for address, other in handles.items():
                with suppress(library.NVMLError):
                    links[address] = _link_kind(library, own, other, lanes[address])
    return links


def _lanes(library: Any, gpu: Any) -> Counter[str]:
    """How many NVLinks lead straight to each device."""
    lanes: Counter[str] = Counter()
    for link in range(library.NVML_NVLINK_MAX_LINKS):
        with suppress(library.NVMLError):
            if library.nvmlDeviceGetNvLinkState(gpu, link):
                lanes[pci_address(library.nvmlDeviceGetNvLinkRemotePciInfo(gpu, link).busId)] += 1
    return lanes


def _link_kind(library: Any, own: Any, other: Any, lanes: int) -> str:
    if lanes:
        return f"NVLink ×{lanes}"  # one lane and two differ by design, and must raise no alarm
    with suppress(library.NVMLError):
        status = library.nvmlDeviceGetP2PStatus(own, other, _NVLINK_CAPABILITY)
        if status == library.NVML_P2P_STATUS_OK:
            return "NVLink"  # through a switch
    ancestor = library.nvmlDeviceGetTopologyCommonAncestor(own, other)
    if ancestor == library.NVML_TOPOLOGY_SYSTEM:
        return "across sockets"
    return "PCIe" if ancestor >= library.NVML_TOPOLOGY_HOSTBRIDGE else "PCIe switch"
