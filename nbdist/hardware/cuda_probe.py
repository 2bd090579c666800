"""A script that prints CUDA's devices as JSON: PCI address, UUID and name. It makes no context."""

import ctypes
import json
import sys
import uuid

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


def devices() -> list[tuple[str, str, str]]:
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if status := getattr(cuda, name)(*arguments):
            sys.exit(f"{name} gave error {status}")

    if cuda.cuInit(0) == _NO_DEVICE:
        return []
    call("cuInit", 0)
    count, device = ctypes.c_int(), ctypes.c_int()
    call("cuDeviceGetCount", ctypes.byref(count))
    found = []
    for ordinal in range(count.value):
        pci, name, raw = (ctypes.create_string_buffer(size) for size in (32, 256, 16))
        call("cuDeviceGet", ctypes.byref(device), ordinal)
        call("cuDeviceGetPCIBusId", pci, len(pci), device)
        call("cuDeviceGetName", name, len(name), device)
        call("cuDeviceGetUuid_v2", raw, device)  # only v2 tells MIG instances apart
        found.append((pci.value.decode(), f"GPU-{uuid.UUID(bytes=raw.raw)}", name.value.decode()))
    return found


if __name__ == "__main__":
    print(json.dumps(devices()))
