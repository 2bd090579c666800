from dataclasses import replace

import pytest
from machines import made_up, real

from nbdist.doctor.diagnosis import NodeReport, diagnose
from nbdist.doctor.facts import GpuProcess, NodeFacts, NvidiaDriver, TorchBuild
from nbdist.placement.plan import PlacementRequest, plan

GIB = 2**30
MACHINE = real("perlmutter-gpu")
PCI = [gpu.pci for gpu in MACHINE.gpus]
TORCH = TorchBuild("2.9.0", "12.8", None, "2.27.5", ("sm_75", "sm_80", "sm_90a"), devices=4)
VERSIONS = {"Python": "3.12.1", "nbdist": "0.1.0", "torch": "2.9.0"}
HIDDEN = replace(MACHINE, visible=(), why_no_gpu=("All are hidden.",))


def driver(cuda=(12, 4), capability=(8, 6)):
    return NvidiaDriver("550.54", cuda, dict.fromkeys(PCI, capability))


HEALTHY = NodeFacts(
    host="node1",
    machine=MACHINE,
    torch=TORCH,
    driver=driver(),
    gpu_processes=(),
    shm=(64 * GIB, 60 * GIB),
    open_files=(65536, 65536),
    addresses=("192.0.2.1",),
    interfaces=("lo", "hsn0"),
    variables={},
    versions=VERSIONS,
)


def report_of(pids=(), **changes):
    facts = replace(HEALTHY, **changes)
    return NodeReport(facts, plan(facts.machine, PlacementRequest()), pids)


def faults(*reports, kernel=VERSIONS):
    return [finding for finding in diagnose(reports, kernel).findings if finding.level != "ok"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"variables": {"NCCL_SOCKET_IFNAME": "hsn", "NCCL_P2P_DISABLE": "0"}},
        {"variables": {"NCCL_SOCKET_IFNAME": "^lo,docker"}},
        {"versions": {**VERSIONS, "Python": "3.12.9"}},
        {"torch": replace(TORCH, architectures=("compute_75",))},
        {"machine": made_up(["0-3"]), "torch": TorchBuild("2.9.0+cpu"), "driver": None},
    ],
)
def test_a_healthy_node_has_no_findings(changes):
    assert faults(report_of(**changes)) == []


@pytest.mark.parametrize(
    ("changes", "level", "fact", "fix"),
    [
        ({"machine": HIDDEN, "driver": None}, "warning", "All are hidden.", "variable"),
        ({"torch": "ImportError: libcudnn"}, "problem", "libcudnn", "--python"),
        ({"torch": replace(TORCH, cuda=None)}, "problem", "not built for CUDA", "CUDA build"),
        ({"machine": real("frontier"), "driver": None}, "problem", "for ROCm", "ROCm build"),
        ({"torch": replace(TORCH, cuda="13.0", devices=0)}, "problem", "up to 12.4", "CUDA 12"),
        ({"torch": replace(TORCH, devices=0)}, "problem", "open none", "torch.cuda.init"),
        ({"driver": driver(capability=(7, 0))}, "problem", "capability 7.0", "Install"),
        ({"driver": driver(capability=(12, 0))}, "problem", "capability 12.0", "Install"),
        ({"driver": "version mismatch"}, "warning", "version mismatch", "reboot"),
        ({"torch": replace(TORCH, nccl=None)}, "problem", "no NCCL", "--backend gloo"),
        ({"variables": {"NCCL_SOCKET_IFNAME": "=hsn"}}, "problem", "no interface", "hsn0"),
        ({"variables": {"GLOO_SOCKET_IFNAME": "hsn"}}, "problem", "no interface", "hsn0"),
        ({"variables": {"NCCL_P2P_DISABLE": "1"}}, "warning", "NCCL_P2P_DISABLE", "Unset"),
        (
            {"gpu_processes": (GpuProcess(PCI[1], 7, 3 * GIB),)},
            "warning",
            "3.0 GiB",
            "--gpus 0,2-3",
        ),
        ({"machine": MACHINE.narrowed(range(16))}, "warning", "no core beside", "--gpus"),
        ({"machine": MACHINE.narrowed([0, 16, 32, 48])}, "warning", "1 core", "--cpus-per-rank"),
        ({"machine": replace(MACHINE, cpu_quota=2)}, "warning", "time of 2 CPUs", "to 8"),
        ({"shm": (2**26, 2**26)}, "warning", "only 64 MiB", "--shm-size"),
        ({"shm": (GIB, 2**20)}, "warning", "Only 1 MiB", "Remove"),
        ({"open_files": (1024, 8192)}, "warning", "1024", "ulimit -n 8192"),
        ({"open_files": (1024, 1024)}, "warning", "1024", "limits.conf"),
        ({"addresses": ("127.0.1.1",)}, "warning", "loopback (127.0.1.1)", "--interface"),
        ({"addresses": ()}, "warning", "does not resolve", "/etc/hosts"),
        ({"versions": {**VERSIONS, "Python": "3.11.1"}}, "warning", "3.11.1 on node1", "--python"),
        ({"versions": {**VERSIONS, "nbdist": "9"}}, "problem", "0.1.0 on the kernel", "same"),
    ],
)
def test_each_fault_is_found_once_and_comes_with_its_fix(changes, level, fact, fix):
    (finding,) = faults(report_of(**changes))
    assert finding.level == level
    assert fact in finding.fact
    assert fix in finding.fix


def test_our_own_ranks_are_not_others_even_behind_a_containers_process_ids():
    gpu_processes = tuple(GpuProcess(pci, 100 + place, GIB) for place, pci in enumerate(PCI))
    assert faults(report_of((100, 101, 102, 103), gpu_processes=gpu_processes)) == []
    assert faults(report_of((1, 2, 3, 4), gpu_processes=gpu_processes)) == []
    (finding,) = faults(
        report_of((1, 2, 3, 4), gpu_processes=(*gpu_processes, GpuProcess(PCI[2], 9, GIB)))
    )
    assert "cuda:2" in finding.fact


def test_a_ranks_context_on_anothers_gpu_is_named():
    gpu_processes = (GpuProcess(PCI[0], 100, GIB), GpuProcess(PCI[0], 103, GIB))
    (finding,) = faults(report_of((100, 101, 102, 103), gpu_processes=gpu_processes))
    assert "rank 3 has a context on cuda:0" in finding.fact


def test_nodes_with_the_same_finding_share_a_line_and_odd_ones_are_named():
    odd = report_of(host="node3", shm=(2**26, 0), versions={**VERSIONS, "torch": "2.10.0"})
    diagnosis = diagnose([report_of(), report_of(host="node2"), odd], {"Python": "3.12.1"})
    text = repr(diagnosis)
    assert text.count("torch has NCCL") == 1
    assert "[node3] It holds only 64 MiB" in text
    assert "torch differs: 2.9.0 on node1, node2; 2.10.0 on node3." in text
    assert text.endswith("1 problem and 1 warning on 3 nodes.")


def test_nvls_is_explained_only_where_nccl_could_use_it():
    def said(**changes):
        return " ".join(each.fact for each in diagnose([report_of(**changes)], VERSIONS).findings)

    hopper = driver(capability=(9, 0))
    assert "NVLS" not in said()
    assert "--env NCCL_NVLS_ENABLE=0" in said(driver=hopper)
    assert "turns NVLink SHARP off" in said(driver=hopper, variables={"NCCL_NVLS_ENABLE": "0"})
    assert not faults(report_of(driver=hopper))


@pytest.mark.parametrize("seen_as", [(1, 2), (71, 72)], ids=["plainly", "from a container"])
def test_ranks_that_share_a_gpu_are_no_strangers_to_each_other(seen_as):
    def on_one_gpu(*pids):
        gpu_processes = tuple(GpuProcess(PCI[0], pid, GIB) for pid in pids)
        facts = replace(HEALTHY, gpu_processes=gpu_processes, variables={"NCCL_P2P_DISABLE": "1"})
        return NodeReport(
            facts, plan(MACHINE, PlacementRequest(2, gpus=(0,), share_gpus=True)), (1, 2)
        )

    assert not faults(on_one_gpu(*seen_as))
    [stranger] = faults(on_one_gpu(*seen_as, 99))
    assert "process 99" in stranger.fact
