import dataclasses
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

import nbdist

SAY = """
import dataclasses, json, os, nbdist
os.write(1, json.dumps(dataclasses.asdict(nbdist.context())).encode() + b"\\n")
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
NUMBERS = ("source", "rank", "local_rank", "world_size", "local_world_size", "node_rank")


def told(*launcher):
    """What each process of a plain script hears, by rank."""
    command = [*launcher, sys.executable, "-c", SAY]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    return sorted(numbers(json.loads(line)) for line in done.stdout.splitlines())


def numbers(fields):
    return tuple(fields[name] for name in NUMBERS)


def two_on_a_node(source):
    return [(source, 0, 0, 2, 2, 0), (source, 1, 1, 2, 2, 0)]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def test_a_script_on_its_own_is_the_only_rank():
    assert told() == [("alone", 0, 0, 1, 1, 0)]


@needs("mpirun.openmpi")
def test_a_script_under_open_mpi_knows_its_rank():
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    assert told(*mpirun) == two_on_a_node("openmpi")


@needs("mpiexec.hydra")
def test_a_script_under_mpich_knows_its_rank():
    assert told("mpiexec.hydra", "-n", "2") == two_on_a_node("mpich")


def test_local_ranks_under_srun_follow_an_uneven_cyclic_layout(slurm):
    assert told("srun", "--nodes=2", "--ntasks=3", "--distribution=cyclic", "--overcommit") == [
        ("slurm", 0, 0, 3, 2, 0),
        ("slurm", 1, 0, 3, 1, 1),
        ("slurm", 2, 1, 3, 2, 0),
    ]


def test_a_script_in_an_allocation_without_srun_is_alone(slurm):
    assert told("salloc", "--ntasks=2") == [("alone", 0, 0, 1, 1, 0)]


def test_a_ranks_subprocess_is_that_rank_but_a_torchrun_from_a_cell_has_its_own(cluster):
    cluster.push(script=[sys.executable, "-c", SAY], torchrun=[*TORCHRUN, "--no-python"])
    cluster.run(
        "import dataclasses, json, subprocess, nbdist\n"
        "own = dataclasses.asdict(nbdist.context())\n"
        "child = json.loads(subprocess.check_output(script))"
    )
    own, child = cluster.pull("own", "child", rank=2)
    assert own == child
    assert (*numbers(own), own["device_name"], own["backend"]) == (
        *("nbdist", 2, 2, 3, 3, 0),
        *("cpu", "gloo"),
    )
    cluster.run("said = subprocess.check_output(torchrun + script).splitlines()", ranks=2)
    said = cluster.pull("said", rank=2)
    assert sorted(numbers(json.loads(line)) for line in said) == two_on_a_node("torchrun")


@pytest.fixture
def environ(monkeypatch):
    def use(text):
        monkeypatch.setattr(os, "environ", dict(each.split("=") for each in text.split()))

    return use


SLURM = (
    "SLURM_STEP_ID=0 SLURM_PROCID=17 SLURM_LOCALID=1 SLURM_STEP_NUM_TASKS=19 SLURM_NODEID=2 "
    "SLURM_STEP_TASKS_PER_NODE=8(x2),3 PMI_RANK=17 PMI_SIZE=19 "
)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SLURM, ("slurm", 17, 1, 19, 3, 2)),
        (SLURM + "MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4", ("mpich", 17, 2, 19, 4, None)),
        (
            SLURM + "RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 GROUP_RANK=1",
            ("torchrun", 5, 1, 8, 4, 1),
        ),
        (SLURM + "SLURM_STEP_ID=4294967290", ("alone", 0, 0, 1, 1, 0)),
    ],
)
def test_the_innermost_launcher_counts(environ, variables, expected):
    environ(variables)
    assert numbers(dataclasses.asdict(nbdist.context())) == expected


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("RANK=3 WORLD_SIZE=16", "LOCAL_RANK is not set"),
        ("RANK=x LOCAL_RANK=0", "RANK is 'x'"),
        (SLURM + "SLURM_NODEID=3", "how many ranks node 3 has"),
    ],
)
def test_a_local_rank_is_never_guessed(environ, variables, cause):
    environ(variables)
    with pytest.raises(nbdist.Error, match=cause):
        nbdist.context()


def test_the_device_is_the_local_ranks_gpu(environ, monkeypatch):
    environ(SLURM + "SLURM_LOCALID=2")
    for gpus, device in [(0, "cpu"), (1, "cuda:0"), (4, "cuda:2")]:
        monkeypatch.setattr(torch.cuda, "device_count", lambda gpus=gpus: gpus)
        assert str(nbdist.context().device) == device
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(nbdist.Error, match="Local rank 2 has no GPU"):
        _ = nbdist.context().device
