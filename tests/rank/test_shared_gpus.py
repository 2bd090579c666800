"""Several ranks on one GPU, and NCCL's settings. Each test skips without a GPU."""

import os
import signal
import subprocess
import sys

import nbformat
import pytest
from joining import Joining
from live_kernel import wait_until

import nbdist
from nbdist import cli
from nbdist.commands.doctor_report import diagnose_cluster
from nbdist.display.status import describe
from nbdist.notebook.panel.readings import Readings

pytestmark = pytest.mark.gpu

ON_ONE = {"nproc": 3, "gpus": [0], "share_gpus": True}
SUM = "x = torch.ones(1, device=device); dist.all_reduce(x); assert x.item() == world_size"


@pytest.fixture(scope="module")
def warm():
    with nbdist.start(**ON_ONE) as cluster:
        yield cluster


@pytest.fixture
def three(warm):
    warm.restart(**ON_ONE, backend="auto")
    return warm


def variable(cluster, name):
    cluster.run(f"import os; found = os.environ.get({name!r})")
    return cluster.pull("found")


@pytest.mark.telling
def test_ranks_on_one_gpu_have_nccl_between_them_and_are_shown_so(three):
    three.run(f"{SUM}; found = local_rank, str(device), dist.get_backend_config()")
    assert three.pull("found") == [(rank, "cuda:0", "cpu:gloo,cuda:nccl") for rank in range(3)]
    assert "3 ranks sharing 1 GPU" in describe(three.status())
    (panel := Readings(three)).look()
    assert [placement["device"] for placement in panel.state["placements"]] == [
        "cuda:0 (shared by 3)"
    ] * 3
    said = " ".join(finding.fact for finding in diagnose_cluster(three).findings)
    assert "Ranks share GPUs" in said and "fast path" not in said and "another's" not in said


def test_a_replaced_rank_poses_as_yet_another_host(three):
    before = variable(three, "NCCL_HOSTID")
    with pytest.raises(nbdist.RankError):
        three.run("if rank == 1: os._exit(1)")
    three.run(SUM)
    assert len({*before, *variable(three, "NCCL_HOSTID")}) == 4


def test_renumbered_ranks_and_new_ones_never_pose_as_the_same_host(tmp_path):
    with Joining(tmp_path, nnodes="1:2", last_call=0.1, **{**ON_ONE, "nproc": 2}) as joining:
        first, cluster = joining.join(), joining.cluster
        for step in ("grow", "lose the first", "grow"):
            if step == "grow":
                joining.join()
                wait_until(lambda: cluster.status().waiting)
                cluster.resize()
            else:
                first.send_signal(signal.SIGKILL)
                wait_until(lambda: len((s := cluster.status()).ranks) == 2 and not s.outage)
        cluster.run(SUM)
        assert len(set(variable(cluster, "NCCL_HOSTID"))) == 4


def test_with_a_gpu_for_each_rank_no_link_is_disabled(warm):
    warm.restart(nproc=1)
    for name in ("NCCL_HOSTID", "NCCL_P2P_DISABLE", "NCCL_NET"):
        assert variable(warm, name) == [os.environ.get(name)]


def test_code_that_takes_the_local_rank_for_a_gpu_is_told_the_fix(three):
    with pytest.raises(nbdist.RankError, match=r'Use `device`.*os.environ\["LOCAL_RANK"\]'):
        three.run("torch.cuda.set_device(torch.cuda.device_count())")


def test_a_setting_that_comes_too_late_is_told_of_once(three, capsys):
    three.run("import os; os.environ['NCCL_ALGO'] = 'Ring'")
    assert "%nbdist restart --env NCCL_ALGO=Ring" in "".join(capsys.readouterr())
    three.run("os.environ['NCCL_ALGO'] = 'Tree'; os.environ['OTHER'] = '1'")
    assert "Warning" not in "".join(capsys.readouterr())


def test_a_setting_before_ones_own_group_is_in_time(warm, capsys):
    warm.restart(**ON_ONE, backend="none")
    warm.run("import os; os.environ['NCCL_ALGO'] = 'Ring'; dist.init_process_group('nccl')")
    warm.run(SUM)
    assert "NCCL_ALGO" not in "".join(capsys.readouterr())


def test_a_sites_setting_is_overruled_with_a_warning_and_ones_own_is_refused(tmp_path, capsys):
    (tmp_path / "conf").write_text("NCCL_NET=IB\n")
    with nbdist.start(**ON_ONE, env={"NCCL_CONF_FILE": str(tmp_path / "conf")}) as cluster:
        assert "NCCL_NET=IB is overruled" in "".join(capsys.readouterr())
        assert variable(cluster, "NCCL_NET") == ["Socket"] * 3
        with pytest.raises(nbdist.OptionError, match="another NCCL_HOSTID for each rank"):
            cluster.restart(env={"NCCL_HOSTID": "mine"})


def test_an_exported_script_shares_the_gpu_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = [nbformat.v4.new_code_cell(f"%%distributed --nproc 2 --gpus 0 --share-gpus\n{SUM}")]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "sum.ipynb")
    assert cli.main(["export", "sum.ipynb"]) == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    subprocess.run([*torchrun, "--nproc-per-node=2", "sum.py"], check=True)
