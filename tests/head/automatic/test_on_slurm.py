"""--autosave and --release-idle in real jobs."""

import subprocess
import sys

import pytest
import torch
from counting_loop import BUILD, begin_training, steps_taken
from live_kernel import wait_until

import nbdist

IN_A_JOB = """
import nbdist, sys
cluster = nbdist.start(nproc=1, device="cpu", autosave=sys.argv[1])
cluster.run("x = 7")
cluster.run("import time; open('running', 'w').close(); time.sleep(600)")
"""

FSDP2 = """
import itertools, os, time
from torch.distributed.fsdp import fully_shard

torch.manual_seed(0)
model = torch.nn.Sequential(
    torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Tanh(), torch.nn.Linear(16, 8)
).to(device)
fully_shard(model[0])
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
torch.manual_seed(1 + rank)
step, losses = 0, []

def train(steps, pause=0.0):
    global step
    for _ in range(steps):
        batch = torch.randn(4, 8, device=device)
        loss = (model(batch) - batch).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        step += 1
        time.sleep(pause)

def whole():
    moments = {f"{n} moment": optimizer.state[p]["exp_avg"] for n, p in model.named_parameters()}
    return {name: each.full_tensor().cpu() for name, each in (model.state_dict() | moments).items()}
"""


def job_of(cluster):
    [job] = cluster.status().jobs
    return job.id


def test_work_outlives_a_warning_a_shortened_limit_and_scancel(slurm, tmp_path):
    folder = tmp_path / "run"
    options = {"nnodes": 2, "nproc": 1, "device": "cpu", "preload": "torch._dynamo"}
    with nbdist.start(time=30, autosave=folder, **options) as cluster:
        job = job_of(cluster)
        cluster.run(BUILD)
        training = begin_training(cluster, tmp_path)
        slurm.run("scancel", "--signal=USR1", job)
        with pytest.raises(nbdist.RankError, match=r"(?s)between.*SIGUSR1, so --autosave has"):
            training.wait()

        training = begin_training(cluster, tmp_path)
        slurm.run("scontrol", "update", f"JobId={job}", "EndTime=now+30seconds")
        cluster.status(detailed=True)
        with pytest.raises(nbdist.RankError, match=rf"(?s)between.*job {job} was \d+ s from its"):
            training.wait()
        folder.rename(away := tmp_path / "away")
        folder.write_text("in the way")
        cluster.run("after_the_save = 1")
        wait_until(lambda: "could not save" in cluster.status().automatic[0], "a failed save")
        folder.unlink()
        away.rename(folder)
        wait_until(lambda: "after_the_save" in cluster.status().save.names, "a second save")

        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=30")
        wait_until(lambda: cluster.status(detailed=True).jobs[0].seconds_left > 60)
        steps = steps_taken(cluster)
        training = begin_training(cluster, tmp_path)
        slurm.run("scancel", job)
        with pytest.raises(nbdist.RankError, match="SIGTERM, so --autosave has saved"):
            training.wait()
        wait_until(lambda: "was cancelled" in cluster.status().fault)
        with pytest.raises(nbdist.ClusterError, match=f"(?s)was cancelled.*%nbdist load {folder}"):
            cluster.run("pass")
        cluster.restart()
        cluster.load(folder)
        assert steps_taken(cluster) > steps

        ending = job_of(cluster)
        slurm.run("scontrol", "update", f"JobId={ending}", "EndTime=now+40seconds")
        wait_until(lambda: cluster.status(detailed=True).jobs[0].seconds_left < 45)
        cluster.restart()
        assert job_of(cluster) != ending


def test_a_head_inside_the_job_saves_though_its_kernel_is_gone(slurm, cluster, tmp_path):
    (script := tmp_path / "inside.py").write_text(IN_A_JOB)
    with slurm.allocation("--nodes=1") as job:
        outliving = ["bash", "-c", 'trap : TERM; "$@"; sleep 60', "job"]
        command = ["srun", f"--jobid={job}", *outliving, sys.executable, script, "run"]
        with subprocess.Popen(command, cwd=tmp_path):
            try:
                wait_until((tmp_path / "running").exists)
            finally:
                slurm.run("scancel", job)
    cluster.load(tmp_path / "run")
    assert cluster.pull("x", rank=0) == 7


def test_a_job_of_the_users_own_stays_at_a_release(slurm, tmp_path):
    options = {"nproc": 1, "device": "cpu", "release_idle": 1, "autosave": tmp_path / "run"}
    with slurm.allocation("--nodes=1") as job, nbdist.start(jobid=job, **options) as cluster:
        cluster.run("x = 7")
        assert f"job {job} is your own" in wait_until(lambda: cluster.status().released)
        assert cluster.pull("x") == [7]
        assert job_of(cluster) == job


@pytest.mark.gpu
def test_fsdp2_trains_through_a_jobs_end_a_release_and_a_death_as_if_unbroken(slurm, tmp_path):
    folder = tmp_path / "run"
    preload = ["torch.distributed.fsdp", "torch.distributed.checkpoint", "torch._dynamo"]
    options = {"nproc": 4, "device": "cuda", "share_gpus": True, "threads": 1, "preload": preload}
    with nbdist.start(time=2, autosave=folder, **options) as cluster:
        first = job_of(cluster)
        assert "nccl" in cluster.status().backend
        cluster.run(FSDP2)
        with pytest.raises(nbdist.RankError, match=r"(?s)between.*time limit, so --autosave has"):
            cluster.run("train(10**6, pause=2.0)")
        # Slurm itself ends the job. It need not be waited for any longer than its next round.
        slurm.run("scontrol", "update", f"JobId={first}", "EndTime=now+1seconds")
        wait_until(lambda: "time limit" in cluster.status().fault, "the job's end")
        with pytest.raises(nbdist.ClusterError, match=f"%nbdist load {folder}"):
            cluster.run("pass")

        cluster.restart(time=30, release_idle=3)
        second = job_of(cluster)
        cluster.load(folder)
        cluster.run("train(3)")
        wait_until(lambda: second not in slurm.jobs(), "the release")
        cluster.run("train(3)")
        assert job_of(cluster) not in (first, second)

        killed = "train(1)\nif rank == 2: os.kill(os.getpid(), 9)\ntrain(2)"
        with pytest.raises(nbdist.RankError, match=r"(?s)Rank 2 was killed.*rolled back on all"):
            cluster.run(killed, atomic=True)
        cluster.run("train(3); state = whole()")
        steps, losses, state = cluster.pull("step", "losses", "state")
        cluster.save(folder)

        cluster.restart(release_idle="off")
        cluster.run(f"{FSDP2}\ntrain({steps[0]}); state = whole()")
        assert cluster.pull("losses") == losses
        torch.testing.assert_close(cluster.pull("state", rank=0), state[0], rtol=0, atol=0)

        cluster.restart(nproc=2)
        cluster.run(FSDP2)
        cluster.load(folder)
        cluster.run("state = whole(); train(2)")
        torch.testing.assert_close(cluster.pull("state", rank=1), state[0], rtol=0, atol=0)
        assert cluster.pull("step") == [steps[0] + 2] * 2
