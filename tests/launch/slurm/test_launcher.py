"""Slurm jobs, on the test bed."""

import contextlib
import re
import secrets
import sys

import psutil
import pytest
from live_kernel import wait_until

import nbdist
from nbdist.protocol.handshake import SILENCE_SECONDS

SMALL = {"nproc": 1, "device": "cpu"}


@pytest.fixture
def name(slurm):
    """Marks the jobs of one test, which must all be gone after it."""
    name = f"test-{secrets.token_hex(4)}"
    yield name
    wait_until(lambda: not jobs(slurm, name), "the jobs to go", 30)


def jobs(slurm, name):
    rows = (line.split("|") for line in slurm.run("squeue", "-ho", "%i|%T|%k").splitlines())
    return {job: state for job, state, comment in rows if comment == name}


def marked(name, **options):
    return {"slurm_arg": f"--comment={name}", **options}


@pytest.fixture
def login_kernel(name, new_kernel):
    """Ends before `name` looks for jobs that are left."""
    return new_kernel


def shown(text):
    """A condition for `follow`: the running cell has shown this, if only for a moment."""
    return lambda cell: any(text in str(message["content"]) for message in cell.messages)


def test_a_job_asks_for_what_its_ranks_need_and_outlasts_restarts(slurm, tmp_path, monkeypatch):
    hostile = f"a b; touch {tmp_path}/ran $(touch {tmp_path}/ran) 'c' \"d\""
    with nbdist.start(
        nnodes=2,
        nproc=2,
        partition="gpu",
        time="2h",
        mem="3G",
        account="lab",
        slurm_arg=f"--comment={hostile}",
        setup="export FROM_SETUP='one two'\nexport WHERE=$(hostname)",
    ) as cluster:
        [job] = cluster.status().jobs
        record = slurm.job(job.id)
        assert record["TresPerNode"].endswith("gpu:2")
        assert (record["NumCPUs"], record["NumTasks"]) == ("16", "2")  # half of each node
        assert (record["TimeLimit"], record["MinMemoryNode"]) == ("02:00:00", "3G")
        assert (record["Account"], record["Comment"].strip()) == ("lab", hostile)
        assert not (tmp_path / "ran").exists()
        assert 7000 < job.seconds_left <= 7200

        def environ(*names):
            cluster.run(f"import os; found = [os.environ.get(name) for name in {names}]")
            return cluster.pull("found", rank=3)

        found = environ("FROM_SETUP", "WHERE", "SLURM_CPUS_ON_NODE", "CUDA_VISIBLE_DEVICES")
        assert found[:3] == ["one two", cluster.status().nodes[1].host, "8"]
        assert len(found[3].split(",")) == 2

        with pytest.raises(nbdist.StartError, match=r"(?s)did not start.*no such module"):
            cluster.restart(setup="echo no such module >&2; false")
        for slip in ({"partition": "gpus"}, {"gpus_per_node": 1}):
            with pytest.raises(nbdist.OptionError):
                cluster.restart(**slip)
        monkeypatch.setenv("FROM_KERNEL", "new")
        cluster.restart(setup="export FROM_SETUP=three", env="FROM_FLAG=1")
        assert environ("FROM_SETUP", "FROM_FLAG", "FROM_KERNEL") == ["three", "1", "new"]
        cluster.restart(nnodes=1, nproc=1)
        assert cluster.status().nodes[0].host.startswith("node")
        assert slurm.jobs_of(cluster.status().id) == [job.id]
    wait_until(lambda: job.id not in slurm.jobs(), "the job to go", 30)


def test_a_job_that_ends_is_reported_with_the_reason_and_a_restart_gets_another(slurm, capsys):
    with nbdist.start(nnodes=2, time=4, **SMALL) as cluster:
        [first] = cluster.status().jobs
        capsys.readouterr()
        cluster.run("pass")
        assert f"job {first.id} reaches its time limit in under" in capsys.readouterr().err
        with pytest.raises(nbdist.ClusterError, match=f"job {first.id} was cancelled"):
            cluster.run(f"import os, time; os.system('scancel {first.id}'); time.sleep(600)")

        cluster.restart()
        [second] = cluster.status().jobs
        assert second.id != first.id
        slurm.run("scontrol", "update", f"JobId={second.id}", "EndTime=now+1seconds")
        with pytest.raises(nbdist.ClusterError, match=f"job {second.id} reached its time limit"):
            cluster.run("import time; time.sleep(600)")


def test_jobid_uses_all_of_a_running_job_and_leaves_it_running(slurm):
    with slurm.allocation("--nodes=2", "--ntasks=8", "--gpus-per-node=1") as job:
        with pytest.raises(nbdist.OptionError, match=f"job {job} has 2"):
            nbdist.start(jobid=job, nnodes=3)
        with nbdist.start(jobid=job, nproc=2, device="cpu") as cluster:
            cluster.run(
                "import os; has = [os.environ[f'SLURM_{x}_ON_NODE'] for x in ('CPUS', 'GPUS')]"
            )
            assert [rank.placement.local_rank for rank in cluster.status().ranks] == [0, 1, 0, 1]
            assert cluster.pull("has") == [["7", "1"]] * 2 + [["1", "1"]] * 2
        assert slurm.jobs()[job] == "RUNNING"
    with pytest.raises(nbdist.StartError, match=f"Job {job} is (CANCELLED|COMPLETING)"):
        nbdist.start(jobid=job)


@pytest.mark.parametrize(
    "within", [[], ["srun", "--nodes=1", "--ntasks=1"]], ids=["salloc", "step"]
)
def test_inside_an_allocation_the_size_is_the_allocations(slurm, within):
    script = (
        "import nbdist, os\n"
        "with nbdist.start(nproc=1) as cluster:\n"
        "    status = cluster.status()\n"
        "    print([job.id for job in status.jobs] == [os.environ['SLURM_JOB_ID']], end=' ')\n"
        "    print(len({rank.host for rank in status.ranks}))"
    )
    python = sys.executable
    said = slurm.run("salloc", "--nodes=2", "--ntasks=2", *within, python, "-c", script)
    assert said.endswith("True 2")


def test_a_notebook_on_its_jobs_only_node_needs_no_step_and_is_warned_of_the_limit(slurm):
    script = (
        "import nbdist, sys\n"
        "sys.stderr = sys.stdout\n"
        "with nbdist.start(nproc=1) as cluster:\n"
        "    cluster.run('pass')\n"
        "    print(cluster.status().launcher, cluster.status().jobs[0].state)"
    )
    said = slurm.run("srun", "--time=4", sys.executable, "-c", script)
    assert "reaches its time limit in under" in said
    assert said.endswith("local RUNNING")


def test_a_job_id_that_slurm_does_not_know_leaves_the_ranks_here(slurm, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_JOB_ID", "9999999")
    with nbdist.start(**SMALL) as cluster:
        cluster.run("pass")
        assert cluster.status().launcher == "local"
    assert "job 9999999, which does not run" in capsys.readouterr().err


def test_busy_ranks_and_a_busy_head_are_not_silent_but_an_unplugged_node_is(
    slurm, capsys, tmp_path, monkeypatch
):
    (tmp_path / "busy.py").write_text(
        "import time\nasync def head(_, seconds): time.sleep(seconds)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    one_cpu = "taskset -pc 0 $$"  # the test bed does not bind, as a real site does
    with nbdist.start(nnodes=2, nproc=2, device="cpu", setup=one_cpu) as cluster:
        if psutil.cpu_count() > len(cluster.status().nodes[0].machine.cores[0]):
            assert "--cpus-per-rank" in capsys.readouterr().err
        hold_the_gil = f"import ctypes; ctypes.PyDLL(None).sleep({SILENCE_SECONDS + 2})"
        cell = cluster.run(hold_the_gil, background=True)
        cluster.request("busy:head", seconds=SILENCE_SECONDS + 2)
        cell.wait()

        victim = cluster.status().nodes[1].host
        with (
            slurm.unplugged(victim),
            pytest.raises(nbdist.ClusterError, match=f"Lost the node {victim}"),
        ):
            cluster.run("dist.barrier()")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "gpus"}, r"(?s)invalid partition.*among gpu, stuck"),
        ({"mem": "1T"}, "Slurm rejected the job: .*[Mm]emory"),
        ({"constraint": "h100"}, r"(?s)Invalid feature.*--constraint"),
        ({"gpus_per_node": 9}, "Slurm rejected the job"),
        ({"time": "3d"}, r"(?s)can never start.*over the partition's limit.*--time"),
        ({"nnodes": 9}, "can never start|Slurm rejected the job"),
        ({"nproc": 8}, r"(?s)have 4.*--nnodes 2 --nproc 4"),
        ({"partition": "stuck", "start_timeout": 4}, r"given up after 4 s.*PENDING"),
        ({"python": "/no/python"}, r"(?s)did not start on node.*/no/python: No such file"),
        # With no advice to check Python before the log.
        ({"interface": "lo"}, r"(?s)\d\.\nThe end.*node\d could not reach the head at 127.0.0.1:"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_job_that_cannot_run_fails_with_the_reason_and_is_gone(name, options, message):
    with pytest.raises(nbdist.Error, match=message):
        nbdist.start(**marked(name, **options))


def test_a_queued_job_is_shown_and_an_interrupt_cancels_it(slurm, login_kernel, name):
    cell = login_kernel.begin(f"%%distributed --partition stuck --slurm-arg=--comment={name}\npass")
    login_kernel.follow(cell, shown("its partition is down (PartitionDown). Expected start"))
    [job] = jobs(slurm, name)
    assert shown(f"Job {job} is PENDING")(cell)
    login_kernel.interrupt()
    assert login_kernel.finish(cell).status == "error"
    assert not jobs(slurm, name)


@pytest.mark.parametrize(
    ("partition", "victims"),
    [("stuck", "kernel"), ("stuck", "family"), ("gpu", "kernel"), ("gpu", "family and guard")],
)
def test_no_job_outlives_a_killed_kernel(slurm, login_kernel, name, partition, victims):
    line = f"--partition {partition} --nproc 1 --device cpu --slurm-arg=--comment={name}"
    cell = login_kernel.begin(f"%%distributed {line}\nprint('busy', flush=True)\nwhile True: pass")
    login_kernel.follow(cell, shown("PENDING" if partition == "stuck" else "] busy"))
    [job] = jobs(slurm, name)
    doomed = [login_kernel.process]
    if "family" in victims:
        doomed += login_kernel.process.children(recursive=True)
    if "guard" in victims:
        mark = {"nbdist-guard", slurm.job(job)["JobName"]}
        everyone = psutil.process_iter(["cmdline"], ad_value=[])  # a zombie has no command line
        guards = [p for p in everyone if mark <= set(p.info["cmdline"])]
        assert guards
        doomed += guards
    for signal in (psutil.Process.suspend, psutil.Process.kill):  # so that none acts for another
        for process in set(doomed):
            with contextlib.suppress(psutil.NoSuchProcess):  # such as a passing squeue
                signal(process)
    wait_until(lambda: not jobs(slurm, name), "the job to go", 30)


def test_a_dry_run_prints_the_commands_and_submits_nothing(slurm, login_kernel, name):
    line = f"--nnodes 2 --nproc 2 --time 90m --slurm-arg=--comment={name} --dry-run"
    text = login_kernel.run(f"%%distributed {line}\nprint('ran')").text
    asked = "--nodes=2 --ntasks-per-node=1 --cpus-per-task=8 --gpus-per-node=2"
    assert re.search(f"^salloc .* {asked} --time=90 --comment={name}$", text, re.M)
    assert re.search(f"^srun --jobid=JOB .* {asked.replace('nodes=2', 'nodes=1')} ", text, re.M)
    assert "Each node gets a step of its own." in text
    assert "] ran" not in text
    assert name not in slurm.run("squeue", "--states=all", "-ho", "%k")
    assert "No cluster" in login_kernel.run("%nbdist status").text
