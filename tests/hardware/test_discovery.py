import os
import shutil
from dataclasses import replace

import pytest
from fake_nvidia import Card, build_libcuda, install_nvml, uuid
from machines import NAMES, address, made_up, real, write, write_sysfs

from nbdist.hardware.discovery import read_machine
from nbdist.placement.plan import PlacementRequest, plan

PCI_ORDER = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
FOUR_GPUS = made_up(["0-3", "4-7"], [0, 0, 1, 1])


def cards_of(machine):
    return [Card(address(gpu), uuid(gpu.index)) for gpu in machine.gpus if gpu.vendor == "nvidia"]


@pytest.fixture(scope="module")
def libcuda(tmp_path_factory):
    return {"LD_LIBRARY_PATH": build_libcuda(tmp_path_factory.mktemp("cuda"))}


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(machine, environ, cards=...):
        if not (tmp_path / "sys").exists():
            write_sysfs(tmp_path, machine)
        install_nvml(monkeypatch, cards_of(machine) if cards is ... else cards)
        return read_machine(tmp_path, environ, machine.allowed_cpus)

    return read


@pytest.mark.parametrize("name", NAMES)
def test_a_real_machine_is_read_from_its_sysfs(read, name):
    machine = real(name)
    found = read(machine, PCI_ORDER)
    assert (found.numa, found.cores, found.l3) == (machine.numa, machine.cores, machine.l3)
    assert [(gpu.vendor, gpu.pci, gpu.numa, gpu.cpus) for gpu in found.visible_gpus] == [
        (gpu.vendor, address(gpu), gpu.numa, gpu.cpus) for gpu in machine.gpus
    ]
    assert not found.notes


def test_this_machine_is_read():
    machine = read_machine()
    assert set(machine.allowed_cpus) == os.sched_getaffinity(0)
    assert len(machine.cpus) == os.cpu_count()


def test_distances_and_irregular_cores_are_read(read):
    machine = made_up(["0-4", "5"], cores=["0-1", "2,4"], distances={0: [10, 21], 1: [21, 10]})
    found = read(machine, {})
    assert (found.cores, found.numa) == (((0, 1), (2, 4), (3,), (5,)), machine.numa)


@pytest.mark.parametrize(
    ("entries", "visible"),
    [
        ("1,0", (1, 0)),
        ("3", (3,)),
        (f"{uuid(2)}, 0", (2, 0)),
        ("0,2,-1,1", (0, 2)),
        ("1,9,2", (1,)),
        ("GPU-0000", ()),  # a prefix of several
        ("0,0", ()),
        ("", ()),
    ],
)
def test_cuda_visible_devices_chooses_among_all_gpus(read, entries, visible):
    found = read(FOUR_GPUS, {**PCI_ORDER, "CUDA_VISIBLE_DEVICES": entries})
    assert (found.visible, len(found.gpus)) == (visible, 4)
    assert bool(found.notes) == (not visible)


def test_cudas_own_order_counts_when_it_is_not_the_buses(read, libcuda):
    found = read(FOUR_GPUS, {**libcuda, "FAKE_CUDA": "0000:13:00.0/3 0000:10:00.0/0"})
    assert [placement.cpus for placement in plan(found, PlacementRequest()).placements] == [
        (6, 7),
        (0, 1),
    ]


def test_without_nvml_cuda_names_the_gpus(read, libcuda):
    found = read(FOUR_GPUS, {**libcuda, "FAKE_CUDA": "0000:13:00.0/3 0000:10:00.0/0"}, None)
    assert [(gpu.numa, gpu.uuid) for gpu in found.visible_gpus] == [(1, uuid(3)), (0, uuid(0))]
    assert "NVML does not answer" in found.notes[0]


def test_when_cuda_fails_the_order_is_the_buses(read, libcuda):
    found = read(FOUR_GPUS, libcuda)
    assert found.visible == (0, 1, 2, 3)
    assert "cuInit gave error 803" in found.notes[0]


def test_a_driver_that_does_not_answer_gives_a_cpu_plan_and_a_note(read, libcuda):
    machine = read(FOUR_GPUS, libcuda, None)
    result = plan(machine, PlacementRequest())
    assert [placement.gpu for placement in result.placements] == [None, None]
    assert "No GPU was found" in result.notes[0]
    assert result.notes[0] in machine.why_no_gpu


def test_mig_instances_of_one_gpu_get_different_cores(read, libcuda):
    machine = made_up(["0-3"], [0])
    migs = [Card("", uuid(number, "MIG")) for number in (7, 8)]
    cards = [replace(cards_of(machine)[0], migs=migs)]

    def with_instances(*numbers):
        environ = {
            **libcuda,
            "CUDA_VISIBLE_DEVICES": ",".join(uuid(number, "MIG") for number in numbers),
            "FAKE_CUDA": f"0000:10:00.0/{numbers[0]}",
        }
        return plan(read(machine, environ, cards), PlacementRequest())

    assert [placement.cpus for placement in with_instances(7).placements] == [(0, 1)]
    assert [placement.cpus for placement in with_instances(8, 7).placements] == [(2, 3)]
    assert "only 1 of the 2 MIG instances" in with_instances(8, 7).notes[0]


@pytest.mark.parametrize(
    ("environ", "visible"),
    [
        ({"ROCR_VISIBLE_DEVICES": "7,5,6", "HIP_VISIBLE_DEVICES": "2,0"}, (6, 7)),
        ({"ROCR_VISIBLE_DEVICES": "GPU-000000000000abc3"}, (3,)),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, (1, 0)),
        ({"HIP_VISIBLE_DEVICES": "2", "CUDA_VISIBLE_DEVICES": "1"}, (2,)),
    ],
)
def test_hip_chooses_among_what_rocr_leaves(read, environ, visible):
    assert read(real("frontier"), environ).visible == visible


def test_amd_gpus_of_other_jobs_are_left_out(read, tmp_path):
    write_sysfs(tmp_path, real("frontier"))
    (tmp_path / "sys/class/kfd/kfd/topology/nodes/4/properties").unlink()
    (tmp_path / "dev/dri/renderD129").unlink()
    found = read(real("frontier"), {"ROCR_VISIBLE_DEVICES": "0"})
    assert (len(found.gpus), found.visible_gpus[0].pci) == (6, "0000:c9:00.0")


@pytest.mark.parametrize("cgroup", [True, False])
def test_a_slurm_jobs_cpus_all_go_to_its_own_gpus(read, cgroup):
    environ = {**PCI_ORDER, "SLURM_JOB_ID": "1", "SLURM_STEP_GPUS": "2,3"}
    cards = [None, None, *cards_of(FOUR_GPUS)[2:]] if cgroup else ...
    first, second = ("0", "1") if cgroup else ("2", "3")
    both = read(FOUR_GPUS, {**environ, "CUDA_VISIBLE_DEVICES": f"{first},{second}"}, cards)
    assert [placement.cpus for placement in plan(both, PlacementRequest()).placements] == [
        (0, 1, 4, 5),
        (2, 3, 6, 7),
    ]
    one = read(FOUR_GPUS, {**environ, "CUDA_VISIBLE_DEVICES": second}, cards)
    assert [placement.cpus for placement in plan(one, PlacementRequest()).placements] == [
        (2, 3, 6, 7)
    ]


def test_a_gpu_variable_without_a_driver_gives_a_cpu_plan_and_a_note(read):
    result = plan(
        read(made_up(["0-3"]), {"CUDA_VISIBLE_DEVICES": "0,1"}), PlacementRequest(nproc=3)
    )
    assert [placement.gpu for placement in result.placements] == [None] * 3
    assert "CUDA_VISIBLE_DEVICES=0,1" in result.notes[0]


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cgroup": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ({"cgroup": "0::/", "cpu.max": "max 100000"}, None),
        (
            {
                "cgroup": "4:cpuset:/x\n3:cpu,cpuacct:/docker/abc",
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
            },
            0.5,
        ),
        ({"cgroup": "1:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "9"}, None),
    ],
)
def test_the_tightest_quota_above_the_process_counts(tmp_path, files, quota):
    for name, text in files.items():
        write(tmp_path, "proc/self/cgroup" if name == "cgroup" else f"sys/fs/cgroup/{name}", text)
    assert read_machine(tmp_path, {}).cpu_quota == quota


@pytest.mark.parametrize("lost", ["devices/system/node", "devices/system/cpu", "bus", "devices"])
def test_a_container_that_hides_part_of_sysfs_still_gets_a_plan(read, tmp_path, lost):
    write_sysfs(tmp_path, FOUR_GPUS)
    shutil.rmtree(tmp_path / "sys" / lost)
    placements = plan(read(FOUR_GPUS, PCI_ORDER), PlacementRequest()).placements
    assert [placement.cpus for placement in placements] == [(0, 1), (2, 3), (4, 5), (6, 7)]


def test_nonsense_in_sysfs_still_gets_a_plan(read, tmp_path):
    write_sysfs(tmp_path, FOUR_GPUS)
    for file in (tmp_path / "sys").rglob("*"):
        if file.is_file():
            file.write_bytes(b"\xff?-")
    result = plan(read(FOUR_GPUS, PCI_ORDER), PlacementRequest())
    assert len({placement.cpus for placement in result.placements}) == 4
    assert result.notes


def test_a_system_without_masks_gets_thread_counts_and_a_note(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")  # as on macOS
    result = plan(read_machine(tmp_path, {}), PlacementRequest(nproc=1))
    assert result.placements[0].threads == os.cpu_count()
    assert "cannot pin" in result.notes[0]
