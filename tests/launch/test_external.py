"""--launcher external and `nbdist join`."""

import json
import os
import shutil
import stat
import sys

import pytest
import zmq
from joining import JOIN, Joining
from live_kernel import PATIENCE

import nbdist
from nbdist.commands.demo import quickstart

TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
CPU = {"device": "cpu"}


def placements(cluster):
    """Each rank's host, node rank, local rank and local world size, as it sees them itself."""
    cluster.run(
        "import nbdist, socket; who = nbdist.context(); x = torch.ones(1); dist.all_reduce(x)\n"
        "assert x.item() == world_size\n"
        "placement = socket.gethostname(), who.node_rank, local_rank, who.local_world_size"
    )
    return cluster.pull("placement")


def altered(joining, name, change):
    fields = json.loads(joining.file.read_text())
    change(fields)
    (copy := joining.file.with_name(name)).write_text(json.dumps(fields))
    return (*JOIN, copy)


def test_nodes_join_by_hand_and_wrong_ones_are_refused_on_both_sides(tmp_path, capsys):
    options = {"nnodes": 2, "nproc": 1, "rdzv_backend": "static", "rdzv_id": "mine", **CPU}
    with Joining(tmp_path, **options) as joining:
        assert stat.S_IMODE(joining.file.stat().st_mode) == 0o600
        second = joining.join("--node-rank", "1")

        public, secret = map(bytes.decode, zmq.curve_keypair())
        other_keys = altered(joining, "a", lambda f: f["keys"].update(public=public, secret=secret))
        other_secret = altered(joining, "b", lambda f: f["keys"].update(secret=secret))
        other_version = altered(joining, "c", lambda f: f.update(version="0.0.0"))
        refusals = [
            (other_keys, "its secret is wrong"),
            (other_secret, "its secret is wrong"),
            (other_version, "nbdist 0.0.0"),
            ((*joining.command, "--node-rank", "1"), "node rank 1 is already taken"),
            ((*joining.command, "--node-rank", "2"), "go up to 1"),
            (joining.command, "node ranks are fixed"),
            ((*joining.command, "--rdzv-id", "yours"), "the cluster yours, and this one is mine"),
        ]
        for command, reason in refusals:
            assert reason in joining.refused(*command)
        stale = altered(joining, "d", dict)

        first = joining.join("--node-rank", "0", "--rdzv-id", "mine")
        cluster = joining.cluster
        cluster.run("import os, psutil; agent = psutil.Process().parent().ppid()")
        assert cluster.pull("agent") == [first.pid, second.pid]
        shown = "".join(capsys.readouterr())
        assert f"nbdist join {joining.file} --node-rank K" in shown
        assert [reason for _, reason in refusals if reason not in shown] == []

        cluster.stop()
        assert [first.wait(PATIENCE), second.wait(PATIENCE)] == [0, 0]
        assert not joining.file.exists()
        assert "stale" in joining.refused(*stale)


def test_a_start_that_times_out_names_who_came_and_who_is_missing(tmp_path):
    with Joining(tmp_path, nnodes=3, start_timeout=8) as joining:
        came = joining.join("--node-rank", "1")
        arrivals = r"Arrived: \S+ \(node rank 1\). Missing: node rank 0,2"
        with pytest.raises(nbdist.StartError, match=arrivals):
            _ = joining.cluster
        assert "Missing: node rank 0,2" in came.communicate(timeout=PATIENCE)[0]
        assert came.returncode == 1


def test_the_join_file_never_replaces_another_file(tmp_path):
    (precious := tmp_path / "train.py").write_text("print('hello')")
    with pytest.raises(nbdist.StartError, match="Will not write"):
        nbdist.start(join_file=precious)
    assert precious.read_text() == "print('hello')"


def run_quickstart(cluster):
    cells = ["".join(cell["source"]) for cell in json.loads(quickstart().read_text())["cells"]]
    bodies = [cell.partition("\n")[2] for cell in cells if cell.startswith("%%distributed")]
    assert bodies
    for body in bodies:
        cluster.run(body)


def test_ranks_made_by_torchrun_run_the_quickstart(tmp_path):
    with Joining(tmp_path, **CPU) as joining:
        joining.run(
            *TORCHRUN, "--standalone", "--nproc-per-node=2", "--no-python", *joining.command
        )
        assert [placement[1:] for placement in placements(joining.cluster)] == [
            (0, 0, 2),
            (0, 1, 2),
        ]
        run_quickstart(joining.cluster)
        # torchrun's 1 would let an NCCL error end the rank.
        joining.cluster.run("import os; handling = os.getenv('TORCH_NCCL_ASYNC_ERROR_HANDLING')")
        assert "1" not in joining.cluster.pull("handling")


def test_nccl_gets_one_interface_by_its_whole_name_unless_a_file_names_one(tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=hsn\n")
    with Joining(tmp_path, nnodes=2, nproc=1, **CPU) as joining:
        joining.join("--node-rank=0")
        joining.join("--node-rank=1", env={**os.environ, "NCCL_CONF_FILE": f"{tmp_path}/nccl.conf"})
        joining.cluster.run("import os; name = os.environ['NCCL_SOCKET_IFNAME']")
        assert joining.cluster.pull("name") == ["=lo", "hsn"]


@pytest.mark.parametrize(
    "mpirun",
    [("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"), ("mpiexec.hydra",)],
    ids=["Open MPI", "MPICH"],
)
def test_ranks_made_by_mpirun_run_the_quickstart(tmp_path, mpirun):
    if not shutil.which(mpirun[0]):
        pytest.skip(f"needs {mpirun[0]}")
    with Joining(tmp_path, **CPU) as joining:
        launcher = joining.run(*mpirun, "-n", "2", *joining.command)
        assert [placement[1:] for placement in placements(joining.cluster)] == [
            (0, 0, 2),
            (0, 1, 2),
        ]
        run_quickstart(joining.cluster)
        joining.cluster.stop()
        assert launcher.wait(PATIENCE) == 0


def test_ranks_made_by_srun_in_an_uneven_cyclic_layout_run_the_quickstart(slurm, tmp_path):
    (layout := tmp_path / "hosts").write_text("node1\nnode2\nnode1\n")
    environ = {**os.environ, "SLURM_HOSTFILE": str(layout)}
    with Joining(tmp_path, **CPU) as joining:
        joining.run("srun", "--ntasks=3", "--distribution=arbitrary", *joining.command, env=environ)
        cluster = joining.cluster
        assert placements(cluster) == [("node1", 0, 0, 2), ("node2", 1, 0, 1), ("node1", 0, 1, 2)]
        cluster.run("import os; assert int(os.environ['SLURM_PROCID']) == rank")
        assert [len(node.plan.placements) for node in cluster.status().nodes] == [2, 1]
        run_quickstart(cluster)


def test_more_tasks_than_gpus_on_a_node_is_refused_with_the_fix(slurm, tmp_path):
    with Joining(tmp_path) as joining:
        srun = joining.run("srun", "--nodes=1", "--ntasks=2", "--gpus-per-node=1", *joining.command)
        with pytest.raises(nbdist.OptionError, match=r"(?s)2 tasks.*1 GPU.*--ntasks-per-node=1"):
            _ = joining.cluster
        assert "--ntasks-per-node=1" in srun.communicate(timeout=PATIENCE)[0]
