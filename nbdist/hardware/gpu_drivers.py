"""Asks NVML, CUDA and AMD's kernel driver for their GPUs, without making a context on any."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbdist.placement.machine import Gpu
from nbdist.system.files import read_text

_CUDA_SECONDS = 60  # without the persistence daemon, cuInit wakes every GPU


class DriverError(Exception):
    """A driver's library is missing or does not answer."""


def has_nvidia_driver(root: Path) -> bool:
    # /dev/dxg is how WSL passes a GPU through.
    signs = ("proc/driver/nvidia", "dev/nvidiactl", "dev/dxg")
    return any((root / sign).exists() for sign in signs)


@contextmanager
def nvml() -> Iterator[Any]:
    """The started NVML module. Its errors come out as DriverError."""
    try:
        import pynvml
    except ImportError:
        raise DriverError("nvidia-ml-py is not installed") from None
    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise DriverError(str(error)) from None


def nvml_devices(library: Any) -> Iterator[tuple[str, Any]]:
    """The PCI address and handle of each GPU that this process may open."""
    for index in range(library.nvmlDeviceGetCount()):
        try:
            handle = library.nvmlDeviceGetHandleByIndex(index)
            yield pci_address(library.nvmlDeviceGetPciInfo(handle).busId), handle
        except library.NVMLError:
            continue  # another job's, or fallen off the bus


def list_nvidia() -> list[Gpu]:
    """In PCI order. A GPU in MIG mode is listed as its instances."""
    gpus: list[Gpu] = []
    with nvml() as library:
        for pci, handle in sorted(nvml_devices(library), key=lambda device: device[0]):
            for part in _mig_instances(library, handle) or [handle]:
                uuid, name = library.nvmlDeviceGetUUID(part), library.nvmlDeviceGetName(part)
                gpus.append(Gpu(len(gpus), "nvidia", pci, uuid=uuid, name=name))
    return gpus


def _mig_instances(library: Any, handle: Any) -> list[Any]:
    instances = []
    with suppress(library.NVMLError):  # most GPUs know nothing of MIG
        if library.nvmlDeviceGetMigMode(handle)[0]:
            for slot in range(library.nvmlDeviceGetMaxMigDeviceCount(handle)):
                with suppress(library.NVMLError):  # an empty slot
                    instances.append(library.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
    return instances


def ask_cuda(environ: Mapping[str, str]) -> list[Gpu]:
    """CUDA's devices in its order. A child asks, as a process that starts CUDA cannot fork."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("cuda_probe.py"))]
    try:
        child = subprocess.run(
            command,
            env=dict(environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_CUDA_SECONDS,
        )
        if child.returncode:
            last_words = child.stderr.strip().rpartition("\n")[2]
            raise DriverError(last_words or f"exit status {child.returncode}")
        return [
            Gpu(index, "nvidia", pci_address(pci), uuid=uuid, name=name)
            for index, (pci, uuid, name) in enumerate(json.loads(child.stdout))
        ]
    except subprocess.TimeoutExpired:
        raise DriverError(f"silent for {_CUDA_SECONDS} s") from None
    except (OSError, ValueError) as error:
        raise DriverError(str(error)) from None


def amd_nodes(root: Path) -> list[tuple[Path, Gpu]]:
    """Each GPU with its folder in the kernel driver, in that driver's order, which is ROCr's."""
    folders = root.glob("sys/class/kfd/kfd/topology/nodes/*")
    gpus: list[tuple[Path, Gpu]] = []
    for folder in sorted((f for f in folders if f.name.isdigit()), key=lambda f: int(f.name)):
        # A node outside the job's cgroup cannot be read, and a CPU's node has no SIMD units.
        lines = (line.partition(" ") for line in read_text(folder / "properties").splitlines())
        facts = {key: int(value) for key, _, value in lines if value.isdecimal()}
        if not facts.get("simd_count"):
            continue
        if not (root / f"dev/dri/renderD{facts.get('drm_render_minor')}").exists():
            continue  # not passed to this container
        bus, slot = divmod(facts.get("location_id", 0) & 0xFFFF, 256)
        # The function's bits number the partitions of one device, which is function 0.
        pci = f"{facts.get('domain', 0):04x}:{bus:02x}:{slot >> 3:02x}.0"
        uuid = f"GPU-{facts['unique_id']:016x}" if facts.get("unique_id") else None
        device = root / "sys/bus/pci/devices"
        if (device / f"{pci[:-1]}{slot & 7}").exists():
            pci = f"{pci[:-1]}{slot & 7}"  # a virtual function has an address of its own
        name = read_text(device / pci / "product_name") or None
        gpus.append((folder, Gpu(len(gpus), "amd", pci, uuid=uuid, name=name)))
    return gpus


def pci_address(text: str | bytes) -> str:
    """As sysfs spells it: NVML pads the domain to eight digits and writes capitals."""
    domain, _, rest = (text.decode() if isinstance(text, bytes) else text).partition(":")
    return f"{int(domain, 16):04x}:{rest.lower()}"
