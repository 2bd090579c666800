import os
import subprocess
import time
from types import SimpleNamespace

import pynvml
import pytest
from fake_nvidia import install_nvml

import nbdist
from nbdist.head.api import on_head
from nbdist.node.usage import read
from nbdist.placement.machine import Gpu
from nbdist.protocol.status import GpuUsage

ME = os.getpid()


def test_cpu_time_and_memory_follow_the_process_and_an_ended_one_is_left_out():
    ended = subprocess.Popen(["true"])
    ended.wait()
    (before,) = read({ME: None, ended.pid: None})
    held, began = b"x" * 2**26, time.process_time()
    while time.process_time() < began + 0.1:
        pass
    (after,) = read({ME: None})
    assert after.cpu_seconds - before.cpu_seconds > 0.07
    assert after.memory > len(held)
    assert after.gpu == GpuUsage()


def test_an_nvidia_gpu_gives_the_figures_that_it_has(monkeypatch):
    def utilization(handle):
        if handle.startswith("MIG"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(gpu=87)

    install_nvml(monkeypatch, [])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", utilization)
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(used=3, total=8)
    )
    assert read({ME: Gpu(0, uuid="GPU-1")})[0].gpu == GpuUsage(87, 3, 8)
    assert read({ME: Gpu(0, uuid="MIG-1")})[0].gpu == GpuUsage(None, 3, 8)
    install_nvml(monkeypatch, None)
    assert read({ME: Gpu(0, uuid="GPU-1")})[0].gpu == GpuUsage()


def test_an_amd_gpu_is_read_from_sysfs(tmp_path):
    device = tmp_path / "sys/bus/pci/devices/0000:c1:00.0"
    device.mkdir(parents=True)
    (device / "gpu_busy_percent").write_text("12\n")
    (device / "mem_info_vram_total").write_text("64\n")
    assert read({ME: Gpu(0, "amd", "0000:c1:00.0")}, tmp_path)[0].gpu == GpuUsage(12, None, 64)


@pytest.mark.gpu
def test_a_real_gpu_shows_the_memory_that_its_rank_takes():
    with nbdist.start(nproc=1, device="cuda") as cluster:
        before = cluster.connection.request(on_head.status.usage)[0].gpu
        cluster.run("held = torch.ones(2**28, device=device)")
        after = cluster.connection.request(on_head.status.usage)[0].gpu
    assert before.memory + 2**29 < after.memory <= after.capacity
