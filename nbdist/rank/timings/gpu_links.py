"""Asks NVML what joins one GPU to the others in its node."""

from collections import Counter
from contextlib import suppress
from typing import Any

from nbdist.hardware.gpu_drivers import DriverError, nvml, nvml_devices, pci_address

_NVLINK_CAPABILITY = 2  # NVML_P2P_CAPS_INDEX_NVLINK


def from_gpu(pci: str) -> dict[str, str]:
    """The kind of link to each other GPU, by its PCI address. Empty where NVML cannot tell."""
    links = {}
    with suppress(DriverError), nvml() as library:
        handles = dict(nvml_devices(library))
        if (own := handles.pop(pci, None)) is not None:
            lanes = _lanes(library, own)
            for address, other in handles.items():
                with suppress(library.NVMLError):
                    links[address] = _kind(library, own, other, lanes[address])
    return links


def _lanes(library: Any, gpu: Any) -> Counter[str]:
    """How many NVLinks lead straight to each device."""
    lanes: Counter[str] = Counter()
    for link in range(library.NVML_NVLINK_MAX_LINKS):
        with suppress(library.NVMLError):
            if library.nvmlDeviceGetNvLinkState(gpu, link):
                lanes[pci_address(library.nvmlDeviceGetNvLinkRemotePciInfo(gpu, link).busId)] += 1
    return lanes


def _kind(library: Any, own: Any, other: Any, lanes: int) -> str:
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
