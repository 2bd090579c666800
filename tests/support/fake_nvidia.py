"""Stands in for NVIDIA's two libraries, which need a GPU: NVML's calls, and libcuda itself."""

import shutil
import subprocess
from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml
import pytest

# Lists the devices in FAKE_CUDA, each as "PCI address/last byte of the UUID".
LIBCUDA = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static char pci[64][32]; static int byte[64], count;
int cuInit(unsigned flags) {
    const char *list = getenv("FAKE_CUDA"); int used;
    if (!list) return 803;
    for (count = 0; sscanf(list, " %31[^/]/%d%n", pci[count], &byte[count], &used) == 2; count++)
        list += used;
    return count ? 0 : 100;
}
int cuDeviceGetCount(int *n) { *n = count; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetPCIBusId(char *out, int size, int d) { strncpy(out, pci[d], size); return 0; }
int cuDeviceGetName(char *out, int size, int d) { strncpy(out, "Card", size); return 0; }
int cuDeviceGetUuid_v2(char *out, int d) { memset(out, 0, 16); out[15] = byte[d]; return 0; }
"""


def build_libcuda(folder):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=LIBCUDA, text=True, check=True)
    return str(folder)


def uuid(number, kind="GPU"):
    return f"{kind}-00000000-0000-0000-0000-{number:012x}"


@dataclass
class Card:
    pci: str
    uuid: str
    migs: list = field(default_factory=list)
    processes: dict = field(default_factory=dict)  # pid -> bytes
    capability: tuple = (9, 0)


def install_nvml(monkeypatch, cards, cuda_version=12040):
    """`cards` may hold None for a GPU that this job may not open, or be None for no library."""

    def present(thing, code=pynvml.NVML_ERROR_NO_PERMISSION):
        if thing is None:
            raise pynvml.NVMLError(code)
        return thing

    calls = {
        "nvmlInit": lambda: present(cards, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND),
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "550.54",
        "nvmlSystemGetCudaDriverVersion": lambda: cuda_version,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: present(cards[index]),
        "nvmlDeviceGetPciInfo": lambda card: SimpleNamespace(busId=f"0000{card.pci.upper()}"),
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: "Card",
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMigMode": lambda card: present([1, 1] if card.migs else None),
        "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, slot: present(
            dict(enumerate(card.migs)).get(slot)
        ),
        "nvmlDeviceGetComputeRunningProcesses": lambda card: [
            SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in card.processes.items()
        ],
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
