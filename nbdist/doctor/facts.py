"""What the doctor knows about a node. nbdist.doctor.collect gathers it there."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata

from nbdist.placement.machine import Machine
from nbdist.version import __version__

# Those whose objects or messages pass between the kernel and the ranks.
PACKAGES = ("torch", "numpy", "cloudpickle", "ipyparallel")
ANSWER_MARK = b"nbdist facts:"  # precedes the pickle on the examining process's output


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None = None
    hip: str | None = None
    nccl: str | None = None
    architectures: tuple[str, ...] = ()  # as in sm_90 and compute_90
    devices: int | None = None  # how many GPUs it can open; None if it was not tried


@dataclass(frozen=True)
class NvidiaDriver:
    version: str
    cuda: tuple[int, int]  # the newest that it supports
    capabilities: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # by PCI address


@dataclass(frozen=True)
class GpuProcess:
    pci: str
    pid: int
    memory: int | None  # bytes
    owner: str = ""  # its user and program, where they can be seen


@dataclass(frozen=True)
class NodeFacts:
    host: str
    machine: Machine
    torch: TorchBuild | str  # or why it cannot be imported
    driver: NvidiaDriver | str | None  # or why it does not answer; None without one
    gpu_processes: tuple[GpuProcess, ...] | None  # None if the driver does not tell
    shm: tuple[int, int] | None  # size and free bytes; None if there is no /dev/shm
    open_files: tuple[int, int]  # soft and hard limit; negative for none
    addresses: tuple[str, ...]  # what the host name resolves to
    interfaces: tuple[str, ...]
    variables: Mapping[str, str]  # NCCL's and gloo's
    versions: Mapping[str, str]


def installed_versions() -> dict[str, str]:
    """Read from the packages' records, so that the kernel need not import torch."""
    versions = {"Python": platform.python_version(), "nbdist": __version__}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
