"""Ranks keep their variables, and answer, while a node is silent or gone or a heal has failed."""

import contextlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from joining import Joining
from live_kernel import PATIENCE, is_gone, wait_until
from ssh_hosts import ssh_hosts  # noqa: F401

import nbdist

SMALL = {"nproc": 1, "device": "cpu"}
SETUP = """
kept = rank
group = dist.new_group()
ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(device))
def step():
    ddp.zero_grad()
    ddp(torch.full((1, 2), float(rank), device=device)).sum().backward()
    assert ddp.module.weight.grad[0, 0].item() == (world_size - 1) / 2
"""
SHARDED = """
import time
from torch.distributed.fsdp import fully_shard
model = fully_shard(torch.nn.Linear(6, 6))
optimizer = torch.optim.Adam(model.parameters())
def backward(): model(torch.ones(1, 6)).sum().backward()
"""
SUM = """
x = torch.ones(1, device=device); dist.all_reduce(x, group=dist.new_group())
assert x.item() == world_size
"""


def assert_whole(cluster):
    """The old groups and models work, and so do new ones."""
    cluster.run(f"assert kept == rank; step(); dist.barrier(group)\n{SUM}")


def begin(cluster, tmp_path, code="while True: step()", **options):
    """Begin a cell in the background, and give it once it runs on every rank."""
    size, folder = cluster.world_size, tmp_path / f"began-{len(list(tmp_path.iterdir()))}"
    folder.mkdir()
    cell = cluster.run(f"open(f'{folder}/{{rank}}', 'w')\n{code}", background=True, **options)
    wait_until(lambda: len(list(folder.iterdir())) == size)
    return cell


def wait_for_recovery(cluster):
    wait_until(lambda: not cluster.status().outage, "the outage to end")


def agent_of(cluster, rank):
    return psutil.Process(cluster.status().ranks[rank].pid).parent().parent()


def store_of(cluster):
    [store] = [at for at in cluster.status(detailed=True).listening if at.process == "store"]
    return psutil.Process(store.pid)


def sockets_of(process):
    links = set()
    for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            links.add(os.readlink(descriptor))
    return {link for link in links if link.startswith("socket:")}


@contextlib.contextmanager
def paused(*processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


@contextlib.contextmanager
def joined(tmp_path, nodes=2, **options):
    with Joining(tmp_path, **{"nnodes": nodes, **SMALL, **options}) as joining:
        for _ in range(nodes):
            joining.join()
        joining.cluster.run(SETUP)
        yield joining


@pytest.mark.parametrize("launcher", ["slurm", "ssh"])
def test_a_cut_node_is_held_while_the_others_answer_and_then_the_cluster_heals(
    launcher, slurm, request, tmp_path, capsys
):
    where = {"nnodes": 2}
    if launcher == "ssh":
        request.getfixturevalue("ssh_hosts")
        where = {"hosts": "node1,node2"}
    with nbdist.start(**where, **SMALL) as cluster:
        cluster.run(SETUP)
        victim = cluster.status().nodes[0].host  # it has the store
        cell = begin(cluster, tmp_path)
        with slurm.unplugged(victim):
            with pytest.raises(nbdist.ClusterError, match=f"Lost the node {victim} for now"):
                cell.wait()
            status = cluster.status(detailed=True)
            assert status.ranks[0].state == "silent" and "(--grace)" in status.outage
            assert cluster.pull("kept", rank=1) == 1
            assert cluster.run("print(kept)", ranks=1).stdout == ["1\n"]
            assert cluster.stacks() == "[rank 1] idle\n[rank 0] on a silent node"
            if launcher == "ssh":  # as ServerAliveInterval would
                head = psutil.Process(cluster.connection.process.pid)
                [ssh] = [each for each in head.children() if victim in each.cmdline()]
                ssh.kill()
            else:
                with pytest.raises(nbdist.ClusterError, match=r"(?s)heals by itself.*resize.*pull"):
                    cluster.run("ran = True")
        wait_for_recovery(cluster)
        capsys.readouterr()
        assert_whole(cluster)
        assert f"The link to {victim} was lost, and is back." in capsys.readouterr().err
        cluster.run("assert 'ran' not in dir()")


def test_a_suspended_job_and_a_paused_login_node_lose_and_double_nothing(slurm, tmp_path):
    with nbdist.start(nnodes=2, **SMALL) as cluster:
        cluster.run(SETUP)
        [job] = cluster.status().jobs
        cluster.run(SHARDED + "turns = 0")
        loop = (
            "while True:\n backward(); optimizer.step(); time.sleep(0.1); turns += 1; print('on')"
        )
        cell = begin(cluster, tmp_path, loop)
        wait_until(lambda: "on" in cluster.logs(0))
        slurm.run("scontrol", "suspend", job.id)
        with pytest.raises(nbdist.ClusterError, match="Lost the nodes") as raised:
            cell.wait()
        assert "resize" not in str(raised.value)
        slurm.run("scontrol", "resume", job.id)
        [report] = wait_until(lambda: cluster.status().news)
        [turns] = set(cluster.pull("turns"))
        assert f"between optimizer steps, after step {turns} " in report and "intact" in report
        assert_whole(cluster)

        cell = begin(
            cluster,
            tmp_path,
            "import itertools, os, time\n"
            "for n in itertools.count(): os.write(1, b'%d\\n' % n); time.sleep(0.005)",
        )
        head = psutil.Process(cluster.connection.process.pid)
        agent = agent_of(cluster, 0)
        before = sockets_of(agent)
        with paused(head, *head.children(recursive=True)):
            wait_until(lambda: before - sockets_of(agent), "the agent to miss the head")
        with pytest.raises(nbdist.ClusterError, match=r"Lost the node|is back"):
            cell.wait()
        assert_whole(cluster)
        for rank, last in enumerate(cluster.pull("n")):
            lines = cluster.logs(rank).splitlines()  # torch 2.9's gloo prints too
            printed = [int(line) for line in lines if line != "on" and "[Gloo]" not in line]
            assert printed in (list(range(last)), list(range(last + 1)))


def test_a_fixed_size_job_goes_on_without_a_node_that_fails_and_reboots(slurm, tmp_path):
    with nbdist.start(nnodes=3, **SMALL) as cluster:
        cluster.run(SETUP + "import os; print('I was', os.environ['SLURM_NODEID'])")
        victim = cluster.status().nodes[0].host
        cell = begin(cluster, tmp_path, trace=True)
        with slurm.stopped(victim), pytest.raises(nbdist.ClusterError, match=f"node {victim}"):
            cell.wait()
        wait_until(lambda: cluster.status().ranks[0].state == "dead")
        assert cluster.pull("kept") == [None, 1, 2]
        with pytest.raises(nbdist.ClusterError, match="%nbdist resize"):
            cluster.heal()
        assert "kept on ranks 0-1 (before: ranks 1-2)" in cluster.resize()
        cluster.run(f"{SUM}\nprint('I am', rank)")
        # torch 2.16 also warns that the rank has changed.
        said = [re.findall("^I .*", cluster.logs(rank), re.M) for rank in (0, 1)]
        assert said == [["I was 1", "I am 0"], ["I was 2", "I am 1"]]


def test_the_kernels_death_frees_the_job_while_a_node_is_silent(slurm, new_kernel, tmp_path):
    (tmp_path / "nbdist.toml").write_text('[presets.held]\ngrace = "10m"\nnnodes = 2')
    new_kernel.run("%nbdist start --preset held --nproc 1 --device cpu")
    said = new_kernel.run(
        "import nbdist; s = nbdist.current().status()\n"
        "print(s.jobs[0].id, s.nodes[1].host, *(rank.pid for rank in s.ranks))"
    )
    job, victim, *pids = said.stdout.split()
    reached, cut = (psutil.Process(int(pid)) for pid in pids)
    with slurm.unplugged(victim):
        wait_until(lambda: "held for 5" in new_kernel.run("%nbdist status").text)
        assert "(--grace)" in (text := new_kernel.run("%nbdist status").text) and "silent" in text
        new_kernel.process.kill()
        wait_until(lambda: slurm.jobs().get(job) != "RUNNING", "the job to be cancelled", 30)
        assert is_gone(reached)
    wait_until(lambda: is_gone(cut), "the cut node's rank to end", 30)


def test_the_agents_free_the_job_when_the_head_stays_away_for_the_grace(slurm):
    with nbdist.start(nnodes=2, grace=1, **SMALL) as cluster:
        [job] = cluster.status().jobs
        with paused(psutil.Process(cluster.connection.process.pid)):
            wait_until(lambda: job.id not in slurm.jobs(), "the job to go")
        wait_until(lambda: cluster.status().fault)


def test_a_silent_node_misses_a_push_and_a_resize_need_not_wait_for_it(tmp_path, capsys):
    with joined(tmp_path) as joining:
        cluster, sleeper = joining.cluster, agent_of(joining.cluster, 0)
        with paused(sleeper):
            wait_until(lambda: cluster.status().outage)
            cluster.push(large=bytes(2**24))
            assert "Not pushed to rank 0" in capsys.readouterr().err
            with pytest.raises(nbdist.RankError, match="without process groups"):
                cluster.run("dist.barrier()", ranks=1)
            with pytest.raises(nbdist.RankError, match="Timed out"):
                cluster.run("while True: pass", ranks=1, timeout=0.2)
            assert "The world has 1 rank" in cluster.resize()
        wait_until(lambda: is_gone(sleeper))
        cluster.run(f"{SUM}\nassert (kept, len(large)) == (1, 2**24)")

        joining.join()
        assert "New and empty: rank 1" in cluster.resize()
        cluster.run(SUM)


def test_an_atomic_cell_that_an_outage_cuts_short_is_rolled_back_before_the_next(tmp_path):
    with joined(tmp_path) as joining:
        cluster = joining.cluster
        cell = begin(cluster, tmp_path, "kept = None\nwhile True: step()", atomic=True)
        with paused(agent_of(cluster, 1)), pytest.raises(nbdist.Error, match="before the next"):
            cell.wait()
        wait_for_recovery(cluster)
        cluster.snapshot()  # which must not keep the half cell instead
        assert_whole(cluster)
        agent_of(cluster, 1).kill()
        wait_until(lambda: cluster.status().outage)
        with pytest.raises(nbdist.ClusterError, match="has ended with the agent"):
            cluster.rollback()


def test_a_resize_names_replicas_that_the_loss_has_left_on_different_steps(tmp_path):
    with joined(tmp_path, nproc=2) as joining:
        cluster = joining.cluster
        cluster.run("import time; optimizer = torch.optim.Adam(ddp.parameters())")
        code = "step()\nif rank: optimizer.step()\nprint('on', flush=True); time.sleep(600)"
        cell = begin(cluster, tmp_path, code)
        wait_until(lambda: all(cluster.logs(rank) for rank in range(4)))
        agent_of(cluster, 2).kill()
        with pytest.raises(nbdist.ClusterError, match="its agent has ended"):
            cell.wait()
        report = cluster.resize()
        assert re.search(r"%nbdist sync .*optimizer --rank 1", report)


def test_interrupts_empty_no_rank_that_only_seems_stuck_behind_a_silence(tmp_path, capsys):
    with joined(tmp_path) as joining:
        cluster = joining.cluster
        cell = begin(cluster, tmp_path, "import time; time.sleep(600)")
        with paused(agent_of(cluster, 1)):
            wait_until(lambda: cell.done or cell.interrupt() or "again" in capsys.readouterr().err)
            cell.interrupt()
            wait_until(lambda: cluster.status().outage)
        assert_whole(cluster)


def test_a_restart_need_not_wait_for_a_silent_node(tmp_path):
    with joined(tmp_path, nnodes="1:2") as joining, paused(agent_of(joining.cluster, 0)):
        cluster = joining.cluster
        wait_until(lambda: cluster.status().outage)
        cluster.restart()
        cluster.run(f"{SUM}\nassert world_size == 1 and 'kept' not in dir()")


def test_an_outage_in_the_middle_of_a_heal_costs_no_subgroup(tmp_path):
    with joined(tmp_path) as joining:
        cluster = joining.cluster
        with paused(agent_of(cluster, 1)), pytest.raises(nbdist.ClusterError, match="for now"):
            cluster.heal()
        assert_whole(cluster)


def test_the_others_outlive_a_fork_server_and_an_agent(tmp_path):
    with joined(tmp_path) as joining:
        cluster = joining.cluster
        psutil.Process(cluster.status().ranks[0].pid).parent().kill()
        wait_until(lambda: "fork server" in cluster.status().outage)
        assert cluster.pull("kept", rank=1) == 1
        assert "Rank 0 was replaced and is empty. Rank 1 kept" in cluster.heal()
        cluster.run(SUM)

        agent_of(cluster, 0).kill()
        wait_until(lambda: "its agent has ended" in cluster.status().outage)
        assert cluster.pull("kept", rank=1) == 1
        joining.join()
        wait_for_recovery(cluster)
        cluster.run(f"{SUM}\nassert rank or kept == 1")


def test_a_heal_replaces_a_store_that_has_died(cluster, tmp_path):
    cluster.run(SETUP)
    cell = begin(cluster, tmp_path)
    store_of(cluster).kill()
    with pytest.raises(nbdist.ClusterError, match=r"(?s)The store.*%nbdist heal starts a new one"):
        cell.wait()
    assert cluster.pull("kept") == [0, 1, 2]
    assert "Your variables are intact" in cluster.heal()
    assert_whole(cluster)


def test_the_heal_after_an_outage_finds_shards_on_different_steps(cluster, tmp_path):
    cluster.run(SHARDED)
    code = "backward()\nif rank: optimizer.step()\nprint('on', flush=True); time.sleep(600)"
    cell = begin(cluster, tmp_path, code)
    wait_until(lambda: all("on\n" in cluster.logs(rank) for rank in range(3)))
    store_of(cluster).kill()
    with pytest.raises(nbdist.ClusterError, match="The store"):
        cell.wait()
    cluster.run("looked = True", ranks=1)
    assert "intact" not in cluster.heal()
    with pytest.raises(nbdist.RankError, match="model cannot be used"):
        cluster.run("backward()")


def test_ranks_answer_after_a_failed_heal_and_another_heals_in_place(cluster):
    cluster.run(f"{SETUP}\nreal = dist.init_process_group")
    cluster.run("dist.init_process_group = None", ranks=1)
    with pytest.raises(nbdist.ClusterError, match=r"(?s)could not be rebuilt.*%nbdist heal"):
        cluster.heal()
    with pytest.raises(nbdist.ClusterError, match="ranks 0-2 are in reach"):
        cluster.run("pass")
    cluster.push(pushed=1)
    assert cluster.pull("kept", "pushed") == ([0, 1, 2], [1, 1, 1])
    assert cluster.stacks() == "[ranks 0-2] idle"
    cluster.run("dist.init_process_group = real", ranks=1)
    assert "were rebuilt. Your variables are intact" in cluster.heal()
    assert_whole(cluster)


def test_no_cell_runs_on_a_rank_that_a_failed_heal_has_made_and_the_next_may_end(cluster):
    cluster.run(f"{SETUP}\nreal = dist.init_process_group")
    cluster.run("dist.init_process_group = None", ranks=1)
    psutil.Process(cluster.status().ranks[2].pid).kill()
    wait_until(lambda: cluster.status().ranks[2].state == "dead")
    with pytest.raises(nbdist.ClusterError, match="could not be rebuilt"):
        cluster.heal()
    with pytest.raises(nbdist.ClusterError, match="--ranks 0-1 work"):
        cluster.run("made = 1", ranks=2)
    cluster.run("dist.init_process_group = real", ranks=1)
    assert "Rank 2 was replaced and is empty" in cluster.heal()
    cluster.run(f"assert 'made' not in dir()\n{SUM}")


@pytest.mark.parametrize("frozen", ["store", "fork server"])
def test_a_heal_that_waits_for_a_frozen_process_hears_an_interrupt(cluster, frozen, capsys):
    cluster.run(SETUP)
    last = psutil.Process(cluster.status().ranks[2].pid)
    victim = store_of(cluster) if frozen == "store" else last.parent()
    if frozen == "fork server":
        last.kill()
        wait_until(lambda: cluster.status().ranks[2].state == "dead")
    with paused(victim), ThreadPoolExecutor() as pool:
        healing = pool.submit(cluster.heal)
        wait_until(lambda: healing.done() or (cluster.interrupt() and False))
        assert "The heal did not finish" in str(healing.exception(PATIENCE))
        assert cluster.pull("kept", rank=0) == 0
    cluster.run(SUM)
    assert ("Rank 2 was replaced" in capsys.readouterr().err) == (frozen == "fork server")


def test_interrupts_from_before_the_warning_empty_no_rank(kernel, tmp_path):
    kernel.run("%%distributed\nkept = 7")
    said = kernel.run("import nbdist; print(nbdist.current().connection.process.folder)")
    log = Path(said.stdout.strip(), "head.log")
    cell = kernel.begin(
        "%%distributed\nimport os, time\nprint('on')\n"
        f"while not os.path.exists('{tmp_path}/go'):\n"
        f"    try: time.sleep(0.05)\n    except KeyboardInterrupt: open('{tmp_path}/heard', 'w')\n"
        "time.sleep(2)  # a kill would have come by then"
    )
    kernel.follow(cell, lambda cell: "on" in cell.text)
    kernel.interrupt()
    wait_until((tmp_path / "heard").exists)
    with paused(kernel.process):  # it shows nothing, as when it is busy
        wait_until(lambda: "Warning of the next interrupt" in log.read_text())
        heard = log.read_text().count("is interrupted")
        os.kill(kernel.process.pid, signal.SIGINT)
    wait_until(lambda: log.read_text().count("is interrupted") > heard)
    kernel.follow(cell, lambda cell: "not stopped" in str(cell.messages))
    (tmp_path / "go").touch()
    assert "was replaced" not in kernel.finish(cell).error
    assert "[ranks 0-2] 7" in kernel.run("%%distributed\nkept").text


@pytest.mark.gpu
def test_nccl_ranks_heal_after_a_silence_and_after_the_stores_death(tmp_path):
    with joined(tmp_path, device="cuda", gpus=0, share_gpus=True, nproc=2) as joining:
        cluster = joining.cluster
        cell = begin(cluster, tmp_path)
        agent = agent_of(cluster, 2)
        with paused(agent, *agent.children(recursive=True)):
            with pytest.raises(nbdist.ClusterError, match="for now"):
                cell.wait()
            cluster.run("weight = ddp.module.weight.detach()", ranks=0)
            assert cluster.pull("weight", rank=0).shape == (1, 2)
        assert_whole(cluster)
        store_of(cluster).kill()
        wait_until(lambda: cluster.status().outage)
        cluster.heal()
        assert_whole(cluster)
