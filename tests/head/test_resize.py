"""Elastic clusters: nodes that come late, die or are cut off."""

import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from joining import Joining
from live_kernel import PATIENCE, wait_until
from ssh_hosts import ssh_hosts  # noqa: F401

import nbdist

SMALL = {"nproc": 1, "device": "cpu"}
SUM = """
import os
x = torch.tensor([rank + 1.0]); dist.all_reduce(x)
assert x.item() == world_size * (world_size + 1) / 2
assert (rank, world_size) == (int(os.environ["RANK"]), dist.get_world_size())
"""
TRAIN = """
ddp = torch.nn.parallel.DistributedDataParallel(model)
ddp(torch.full((1, 2), float(rank))).sum().backward()
assert model.weight.grad[0, 0].item() == (world_size - 1) / 2
model.zero_grad()
"""


def hosts(cluster):
    return [rank.host for rank in cluster.status().ranks]


def reduce_for_ever(cluster, tmp_path):
    """Begin a cell in the background, and give it once it runs."""
    code = f"open('{tmp_path}/busy', 'w')\nwhile True: dist.all_reduce(torch.ones(1))"
    cell = cluster.run(code, background=True)
    wait_until((tmp_path / "busy").exists)
    (tmp_path / "busy").rename(tmp_path / "was busy")
    return cell


def test_a_slurm_cluster_starts_at_the_last_call_grows_and_outlives_its_first_node(slurm, tmp_path):
    with (
        slurm.allocation("--nodelist=node3", "--exclusive") as blocker,
        nbdist.start(nnodes="1:3", last_call=10, **SMALL) as cluster,
    ):
        cluster_id, (first, second) = cluster.id, hosts(cluster)
        assert {first, second} == {"node1", "node2"}
        cluster.run("import socket; born = socket.gethostname()")

        slurm.run("scancel", blocker)
        assert wait_until(lambda: cluster.status().waiting) == ("node3",)
        assert cluster.world_size == 2
        assert "New and empty: rank 2 on node3" in cluster.resize()
        cluster.run(f"{SUM}\nif rank == 2: born = 'late'")

        cell = reduce_for_ever(cluster, tmp_path)
        with slurm.stopped(first):
            with pytest.raises(nbdist.ClusterError, match=f"Lost the node {first}"):
                cell.wait()
            cluster.run(SUM)
            assert cluster.pull("born") == [second, "late"]
            cluster.stop()
    wait_until(lambda: not slurm.jobs_of(cluster_id), "the jobs to go", 60)


def test_a_node_that_reboots_takes_no_other_node_of_its_job_along(slurm):
    with nbdist.start(nnodes="2:3", **SMALL) as cluster:
        first, *rest = hosts(cluster)
        cluster.run("import socket; born = socket.gethostname()")
        with slurm.stopped(first):
            pass
        assert wait_until(lambda: cluster.status().waiting) == (first,)
        cluster.run(SUM)
        assert cluster.pull("born") == rest


def test_a_node_that_fails_as_it_is_granted_is_asked_for_again(slurm, tmp_path, monkeypatch):
    salloc = tmp_path / "salloc"
    salloc.write_text(
        f'#!/bin/sh\n{shutil.which("salloc")} "$@" || exit\n'
        'case " $* " in *" --nodes=1 "*) ;; *) exit ;; esac\n'
        f"mkdir {tmp_path}/once 2>/dev/null || exit 0\n"
        "scontrol update nodename=node3 state=down reason=test\n"
        "scontrol update nodename=node3 state=resume\n"
    )
    salloc.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    # So that the first job gets node1 and node2.
    wait_until(lambda: slurm.run("sinfo", "-hp", "gpu", "-o", "%t") == "idle", "idle nodes")
    with nbdist.start(nnodes="2:3", **SMALL) as cluster:
        wait_until(lambda: "node3" in (*hosts(cluster), *cluster.status().waiting))
        assert (tmp_path / "once").exists()


def test_in_a_users_job_the_store_moves_and_resize_restarts_a_dead_agent(slurm):
    with (
        slurm.allocation("--nodelist=node1,node2", "--nodes=2") as job,
        nbdist.start(jobid=job, nnodes="1:2", master_addr="node1", **SMALL) as cluster,
    ):
        psutil.Process(cluster.status().ranks[0].pid).parent().parent().kill()
        wait_until(lambda: hosts(cluster) == ["node2"])
        cluster.run(SUM)
        cluster.resize()
        wait_until(lambda: cluster.status().waiting)
        cluster.resize()
        cluster.run(SUM)
        assert hosts(cluster) == ["node2", "node1"]


def test_below_the_minimum_ranks_are_kept_until_a_node_comes(tmp_path, capsys):
    with Joining(tmp_path, nnodes="2:3", last_call=0, **SMALL) as joining:
        first = joining.join()
        joining.join()
        cluster = joining.cluster
        cluster.run(f"was = rank; model = torch.nn.Linear(2, 1)\n{TRAIN}")

        cell = reduce_for_ever(cluster, tmp_path)
        first.kill()
        with pytest.raises(nbdist.ClusterError, match=r"(?s)Lost the node.*below the minimum of 2"):
            cell.wait()
        with pytest.raises(nbdist.ClusterError, match="kept until a node comes"):
            cluster.run("pass")

        joining.join()
        wait_until(lambda: cluster.status().news and cluster.world_size == 2)
        capsys.readouterr()
        cluster.refill()
        cluster.run(SUM + TRAIN)
        assert cluster.pull("was", rank=0) == 1
        assert "(here: ddp)" in capsys.readouterr().err


def test_a_node_that_outstays_the_grace_is_dropped_and_disturbs_nobody_later(tmp_path, capsys):
    with Joining(tmp_path, nnodes="1:2", grace=4, **SMALL) as joining:
        sleeper = joining.join()
        joining.join()
        cluster = joining.cluster
        cluster.run("was = rank")
        sleeper.send_signal(signal.SIGSTOP)
        with pytest.raises(nbdist.ClusterError, match=r"(?s)Lost the node.*for now.*resize"):
            cluster.run(SUM)
        cluster.run(SUM)  # it waits out the grace
        assert re.search(r"(?s)--grace of 4 s.*kept on rank 0.*DDP", capsys.readouterr().err)
        sleeper.send_signal(signal.SIGCONT)
        assert sleeper.wait(PATIENCE) == 1
        cluster.run(SUM)
        assert cluster.pull("was") == [1]


def test_an_interrupted_automatic_resize_keeps_the_variables_and_says_how_to_go_on(tmp_path):
    with Joining(tmp_path, nnodes="1:2", **SMALL) as joining:
        first = joining.join()
        joining.join()
        cluster = joining.cluster
        cell = cluster.run(
            f"import os, time\nwas = rank\nopen(f'{tmp_path}/{{rank}}', 'w')\n"
            f"while not os.path.exists('{tmp_path}/go'):\n"
            "    try:\n        while not os.path.exists("
            f"'{tmp_path}/go'): time.sleep(0.05)\n    except KeyboardInterrupt: pass",
            background=True,
            trace=True,
        )
        wait_until((tmp_path / "1").exists)
        first.kill()
        with pytest.raises(nbdist.ClusterError, match="Lost the node"):
            cell.wait()
        wait_until(cluster.interrupt)
        wait_until(lambda: "did not finish" in cluster.status().outage)
        with pytest.raises(nbdist.ClusterError, match="Run %nbdist resize"):
            cluster.run("pass")

        (tmp_path / "go").touch()
        assert re.match(r"(?s)Lost the node.*Variables were kept on rank 0", cluster.resize())
        cluster.run(SUM)
        assert cluster.pull("was") == [1]


def test_a_resize_can_be_interrupted_while_a_newcomer_is_slow_to_import(tmp_path):
    (tmp_path / "slow.py").write_text("import os, time; time.sleep(600 * ('SLOW' in os.environ))")
    options = {"preload": "slow", "env": {"PYTHONPATH": str(tmp_path)}, **SMALL}
    with Joining(tmp_path, nnodes="1:2", last_call=0, **options) as joining:
        joining.join()
        cluster = joining.cluster
        cluster.run("was = rank")
        joining.join(env={**os.environ, "SLOW": "1"})
        with ThreadPoolExecutor() as pool:
            resize = pool.submit(cluster.resize)
            wait_until(cluster.interrupt)
            assert isinstance(resize.exception(PATIENCE), nbdist.Interrupted)
        cluster.run(SUM)
        assert cluster.pull("was") == [0]


def test_an_ssh_host_that_is_late_waits_for_a_resize_and_never_joins_during_a_cell(
    ssh_hosts,  # noqa: F811
    tmp_path,
):
    ssh_hosts.stop("node2")
    with nbdist.start(hosts="node1,node2", nnodes="1:2", last_call=0, **SMALL) as cluster:
        cell = cluster.run(
            f"import os, time\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.05)\n"
            "size = dist.get_world_size()",
            background=True,
        )
        ssh_hosts.serve("node2")
        wait_until(lambda: cluster.status().waiting == ("node2",))
        (tmp_path / "go").touch()
        cell.wait()
        cluster.resize()
        cluster.run(SUM)
        assert hosts(cluster) == ["node1", "node2"]
        assert cluster.pull("size", rank=0) == 1


def test_a_cluster_of_fixed_size_says_that_it_cannot_grow(cluster):
    with pytest.raises(nbdist.ClusterError, match="--nnodes MIN:MAX"):
        cluster.resize()
