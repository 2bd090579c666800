"""Ranks on GPUs. Each test skips without one."""

import os
import subprocess
import sys

import psutil
import pytest

import nbdist
from nbdist.hardware import gpu_drivers
from nbdist.hardware.discovery import read_machine

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def warm():
    with nbdist.start(device="cuda") as cluster:
        yield cluster


@pytest.fixture
def gpus(warm):
    """One empty rank on each GPU, in reverse, so that a local rank cannot pass for a device."""
    count = len(read_machine().visible_gpus)
    warm.restart(gpus=list(reversed(range(count))))
    return warm


def test_each_rank_has_its_chosen_gpu_and_sees_the_others(gpus):
    count = gpus.world_size
    gpus.run(
        "found = device.index, torch.empty(1, device='cuda').device.index,"
        " torch.cuda.device_count()"
    )
    assert gpus.pull("found") == [(gpu, gpu, count) for gpu in reversed(range(count))]


def test_a_rank_has_the_gpu_for_which_its_cores_were_chosen(gpus):
    for rank in gpus.status().ranks:
        assert rank.observed.pci[:-1] == rank.placement.pci[:-1]
        assert rank.observed.cpus == rank.placement.cpus


def test_auto_uses_nccl_for_gpu_tensors_and_gloo_for_cpu_ones(gpus):
    gpus.run(
        "both = torch.ones(1, device=device), torch.ones(1)\n"
        "for each in both: dist.all_reduce(each)\n"
        "found = [each.item() for each in both], dist.get_backend_config()"
    )
    assert gpus.pull("found", rank=0) == ([gpus.world_size] * 2, "cpu:gloo,cuda:nccl")


def test_a_gpu_tensor_is_pulled_and_pushed_back(gpus):
    gpus.run("x = torch.full((2,), float(rank), device=device)")
    pulled = gpus.pull("x")
    assert [(x.device.type, x.tolist()) for x in pulled] == [
        ("cpu", [rank, rank]) for rank in range(gpus.world_size)
    ]
    gpus.push(y=pulled[-1])
    gpus.run("total = (x + y.to(device)).sum().item()")
    assert gpus.pull("total", rank=0) == 2 * (gpus.world_size - 1)


def test_a_gpu_tensor_that_is_pushed_lands_on_each_ranks_own_gpu():
    # In a child, as this process must not touch a GPU.
    code = (
        "import nbdist, torch; c = nbdist.start(nproc=2, device='cuda', share_gpus=True);"
        "host = torch.ones(2**22); c.push(large=host.cuda(), small=host[:2].cuda(), host=host);"
        "c.run('assert large.device == small.device == device and host.is_cpu and large.all()')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_its_rank_has_a_context_on_a_gpu(gpus):
    if read_machine().visible_gpus[0].vendor != "nvidia":
        pytest.skip("needs NVML")
    gpus.run("x = torch.ones(2, device='cuda'); dist.all_reduce(x); dist.barrier()")
    gpus.push(y=gpus.pull("x", rank=0))
    gpus.call("nbdist.rank.pinning:observe")
    with gpu_drivers.nvml() as nvml:
        contexts = {
            (process.pid, pci)
            for pci, handle in gpu_drivers.nvml_devices(nvml)
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle)
        }
    own = {(rank.pid, rank.placement.pci) for rank in gpus.status().ranks}
    if not own & contexts:
        pytest.skip("NVML gives the host's process ids, and this is a container")
    # Other tests' clusters may be running.
    lineage = psutil.Process(gpus.status().ranks[0].pid).parents()
    head = next(process for process in lineage if process.ppid() == os.getpid())
    family = {os.getpid(), head.pid, *(child.pid for child in head.children(recursive=True))}
    assert {(pid, pci) for pid, pci in contexts if pid in family} == own
