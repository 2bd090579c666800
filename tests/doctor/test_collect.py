import os

import pytest
from fake_nvidia import Card, install_nvml, uuid
from machines import real, write, write_sysfs

from nbdist.doctor.collect import examine
from nbdist.doctor.facts import NvidiaDriver


@pytest.fixture(autouse=True)
def without_torch(monkeypatch):
    monkeypatch.setattr("nbdist.doctor.collect._torch_build", lambda _: "not needed here")


def test_nvml_gives_the_driver_and_who_uses_each_gpu(tmp_path, monkeypatch):
    write(tmp_path, "dev/nvidiactl")
    install_nvml(monkeypatch, [None, Card("0000:c1:00.0", uuid(1), processes={os.getpid(): 5})])
    facts = examine(root=tmp_path)
    assert facts["driver"] == NvidiaDriver("550.54", (12, 4), {"0000:c1:00.0": (9, 0)})
    (process,) = facts["gpu_processes"]
    assert (process.pci, process.pid, process.memory) == ("0000:c1:00.0", os.getpid(), 5)
    assert "'s py" in process.owner


def test_amds_driver_tells_who_uses_each_gpu(tmp_path):
    write_sysfs(tmp_path, real("frontier"))
    write(tmp_path, "sys/class/kfd/kfd/topology/nodes/5/gpu_id", 4242)
    write(tmp_path, "sys/class/kfd/kfd/proc/77/vram_4242", 2**30)
    write(tmp_path, "sys/class/kfd/kfd/proc/78/vram_4242", 0)
    (process,) = examine(root=tmp_path)["gpu_processes"]
    assert (process.pci, process.pid, process.memory) == ("0000:c6:00.0", 77, 2**30)
