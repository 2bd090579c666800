"""What a rank knows about its placement, its software and its free memory."""

from __future__ import annotations

import os
import platform
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from nbdist.identity import context
from nbdist.rank import pinning
from nbdist.rank.timings import gpu_links
from nbdist.system.cgroups import free_memory
from nbdist.system.files import read_text
from nbdist.version import __version__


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
        "gpu_links": gpu_links.from_gpu(placement.pci) if on_gpu and placement.pci else {},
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
    settings = {k: v for k, v in sorted(os.environ.items()) if k.startswith(("NCCL_", "GLOO_"))}
    return {name: value for name, value in found.items() if value} | settings
