"""Live ranks, checked from outside against what the system says of their processes."""

import json
import os

import psutil
import pytest
from live_kernel import wait_until

import nbdist

CPUS = sorted(os.sched_getaffinity(0))
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")

LOAD = """
import os
class Masks(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, _): return sorted(os.sched_getaffinity(0))
workers = list(torch.utils.data.DataLoader(Masks(), num_workers=1, batch_size=None))
dist.all_reduce(torch.ones(300, 300) @ torch.ones(300, 300))
"""


def masks(pid):
    return {tuple(sorted(os.sched_getaffinity(t.id))) for t in psutil.Process(pid).threads()}


def shown(kernel, command="topology"):
    return json.loads(kernel.run(f"%nbdist {command} --json").stdout)


def pids(kernel):
    code = "import nbdist; print([rank.pid for rank in nbdist.current().status().ranks])"
    return json.loads(kernel.run(code).stdout)


@needs_two_cpus
def test_every_thread_of_a_rank_has_the_mask_that_is_shown(kernel):
    kernel.run(f"%%distributed\n{LOAD}")
    topology = shown(kernel)
    assert topology["live"]
    assert [{tuple(rank["cpus"])} for rank in topology["ranks"]] == list(map(masks, pids(kernel)))
    assert set(topology["ranks"][0]["cpus"]).isdisjoint(topology["ranks"][1]["cpus"])
    assert masks(kernel.process.pid) == {tuple(CPUS)}


@needs_two_cpus
def test_a_mask_that_changed_is_shown_and_not_the_plan(kernel):
    elsewhere = shown(kernel)["ranks"][0]["cpus"]
    for thread in psutil.Process(pids(kernel)[1]).threads():
        os.sched_setaffinity(thread.id, elsewhere)
    topology = shown(kernel)
    assert topology["ranks"][1]["cpus"] == elsewhere
    assert "Rank 1 runs on CPUs" in topology["warnings"][-1]


@needs_two_cpus
def test_a_map_threads_and_bind_none_reach_ranks_and_their_workers():
    with nbdist.start(nproc=2, device="cpu", bind=f"{CPUS[-1]}:{CPUS[0]}", threads=3) as cluster:
        cluster.run(f"{LOAD}\nthreads = torch.get_num_threads(), os.environ['OMP_NUM_THREADS']")
        assert cluster.pull("workers") == [[[CPUS[-1]]] * 2, [[CPUS[0]]] * 2]
        assert cluster.pull("threads") == [(3, "3")] * 2
        with pytest.raises(nbdist.OptionError, match="may not use"):
            cluster.restart(bind=f"{CPUS[0]}:{CPUS[-1] + 1}")
        cluster.restart(bind="none")
        assert [masks(rank.pid) for rank in cluster.status().ranks] == [{tuple(CPUS)}] * 2


def test_before_a_start_the_plan_is_drawn_and_nothing_starts(new_kernel):
    (output,) = new_kernel.run("%nbdist topology --nproc 5 --device cpu").outputs
    assert output["data"]["image/svg+xml"].startswith("<svg")
    assert output["data"]["text/plain"].startswith("The plan")
    assert output["data"]["text/plain"].count(" cpu ") == 5
    assert "open files" in new_kernel.run("%nbdist doctor").stdout
    new_kernel.run("import nbdist, sys; assert not nbdist.current() and 'torch' not in sys.modules")


def test_doctor_asks_the_live_ranks(kernel):
    kernel.run(
        "%%distributed\nimport resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (321, 321))"
    )
    (finding,) = (f for f in shown(kernel, "doctor")["findings"] if f["check"] == "open files")
    assert "321" in finding["fact"]


def test_both_commands_answer_when_a_rank_has_died(kernel):
    psutil.Process(pids(kernel)[1]).kill()
    state = "print(nbdist.current().status().ranks[1].state)"
    wait_until(lambda: "dead" in kernel.run(state).stdout)
    assert "when they started" in kernel.run("%nbdist topology").text
    assert shown(kernel, "doctor")["findings"][0]["fact"] == "The cluster has lost rank 1."


@needs_two_cpus
def test_a_sandbox_that_forbids_pinning_gives_a_warning_at_the_start(new_kernel, tmp_path):
    (tmp_path / "sandbox.py").write_text(
        "import os\ndef refuse(*_): raise PermissionError\nos.sched_setaffinity = refuse\n"
    )
    started = new_kernel.run("%nbdist start --nproc 2 --device cpu --preload sandbox")
    assert "Rank 1 runs on CPUs" in started.text
