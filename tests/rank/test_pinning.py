"""Each test forks a rank from a fresh interpreter, as a node's fork server does."""

import json
import os
import subprocess
import sys

import pytest

from nbdist.hardware.discovery import read_machine

CPU = max(os.sched_getaffinity(0))
SCRIPT = """
import json, os, sys, threading
from nbdist.placement.plan import RankPlacement
from nbdist.rank import pinning

users = dict(os.environ)
os.environ.update(pinning.import_environment(users))
import numpy, torch, threadpoolctl
os.environ.clear()
os.environ.update(users)
pinning.prepare()
before = len(os.listdir("/proc/self/task")), sorted(os.sched_getaffinity(0))

for placement, flag, environ in json.loads(sys.argv[1]):
    if os.fork():
        os.wait()
        continue
    os.environ.update(environ)
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    pinning.apply(RankPlacement(0, None, 0, **placement), flag)
    torch.ones(300, 300) @ torch.ones(300, 300), numpy.ones((300, 300)) @ numpy.ones((300, 300))
    pools = threadpoolctl.threadpool_info()
    print(json.dumps({
        **vars(pinning.observe()),
        "before": before,
        "blas": [pool["num_threads"] for pool in pools if pool["user_api"] == "blas"],
        "variables": [os.environ[f"{name}_NUM_THREADS"] for name in ("OMP", "OPENBLAS")],
        "numa_maps": open("/proc/self/numa_maps").readline().split()[1],
    }), flush=True)
    os._exit(0)
"""


def fork_ranks(cases, **environ):
    clean = {key: value for key, value in os.environ.items() if "_NUM_THREADS" not in key}
    command = [sys.executable, "-c", SCRIPT, json.dumps(cases)]
    done = subprocess.run(command, env={**clean, **environ}, capture_output=True, text=True)
    assert len(done.stdout.splitlines()) == len(cases), done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def ranks():
    placement = {"cpus": [CPU], "threads": 3}
    cases = {
        "planned": ({**placement, "memory_node": read_machine().nodes_of([CPU])[0]}, None, {}),
        "unbound": ({**placement, "pinned": False}, None, {}),
        "users openmp": (placement, None, {"OMP_NUM_THREADS": "2"}),
        "users blas": (placement, None, {"OPENBLAS_NUM_THREADS": "2"}),
        "flag": (placement, 4, {"OMP_NUM_THREADS": "2"}),
    }
    return dict(zip(cases, fork_ranks(list(cases.values())), strict=True))


def test_no_thread_starts_before_the_fork(ranks):
    assert ranks["planned"]["before"][0] == 1


def test_threads_from_before_and_after_are_all_pinned(ranks):
    assert ranks["planned"]["cpus"] == [CPU]
    assert ranks["unbound"]["cpus"] == sorted(os.sched_getaffinity(0))


def test_memory_prefers_the_placements_node(ranks):
    node = read_machine().nodes_of([CPU])[0]
    assert ranks["planned"]["numa_maps"] == f"prefer:{node}"
    assert (ranks["planned"]["memory_node"], ranks["unbound"]["memory_node"]) == (node, None)


@pytest.mark.parametrize(
    ("case", "openmp", "blas"),
    [("planned", 3, 3), ("users openmp", 2, 2), ("users blas", 3, 2), ("flag", 4, 4)],
)
def test_the_flag_beats_the_users_variables_which_beat_the_plan(ranks, case, openmp, blas):
    rank = ranks[case]
    assert (rank["threads"], rank["blas"]) == (openmp, [blas])
    assert rank["variables"] == [str(openmp), str(blas)]


def test_openmps_own_binding_cannot_pull_threads_off_the_placement():
    first = str(min(os.sched_getaffinity(0)))
    cases = [({"cpus": [CPU], "threads": 2}, None, {})]
    (rank,) = fork_ranks(cases, OMP_PROC_BIND="true", GOMP_CPU_AFFINITY=first)
    assert rank["before"][1] == sorted(os.sched_getaffinity(0))
    assert rank["cpus"] == [CPU]
