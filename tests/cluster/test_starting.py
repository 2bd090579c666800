import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import psutil
import pytest
from live_kernel import Kernel, is_gone

import nbdist


@pytest.fixture
def leaves_nothing(tmp_path, monkeypatch):
    """Fails the test if it leaves a process or a temporary file."""
    scratch = tmp_path / "tmp"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    before = set(psutil.Process().children(recursive=True))
    yield
    assert all(map(is_gone, set(psutil.Process().children(recursive=True)) - before))
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"python": "/no/such/python"}, ["/no/such/python", "No such file", "--python"]),
        ({"python": "/bin/false"}, ["exited with status 1", "/bin/false"]),
        ({"setup": "echo no such module; false"}, ["--setup failed", "no such module"]),
        ({"preload": "not_a_module"}, ["--preload", "No module named 'not_a_module'"]),
        ({"backend": "nccl", "device": "cpu"}, ["NCCL needs a GPU", "--backend gloo"]),
        ({"backend": "ncl"}, ["no ncl", "Did you mean nccl?"]),
        ({"env": {"GLOO_SOCKET_IFNAME": "nope0"}, "device": "cpu"}, ["gloo", "nope0"]),
        ({"setup": "sleep 600", "start_timeout": 1}, ["given up after 1 s", "--start-timeout"]),
    ],
)
def test_a_start_that_fails_says_why_and_leaves_nothing(leaves_nothing, options, said):
    with pytest.raises(nbdist.Error) as failure:
        nbdist.start(**options)
    for part in said:
        assert part in str(failure.value)


def test_a_local_start_runs_one_agent_and_one_fork_server(leaves_nothing, tmp_path):
    python, log = tmp_path / "python", tmp_path / "runs"
    python.write_text(f'#!/bin/sh\necho $$ >> {log}\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    (tmp_path / "counted.py").write_text(f"print('import', file=open({str(log)!r}, 'a'))")
    with nbdist.start(
        nproc=1, device="cpu", python=python, preload="counted", env={"PYTHONPATH": str(tmp_path)}
    ) as cluster:
        cluster.run("import psutil; agent = psutil.Process().parents()[1].pid")
        assert log.read_text().split() == [str(cluster.pull("agent", rank=0)), "import"]


def test_a_python_without_the_dependencies_is_named(leaves_nothing, tmp_path):
    venv.create(tmp_path / "bare")
    with pytest.raises(nbdist.StartError, match=r"(?s)bare/bin/python.*No module named"):
        nbdist.start(python=tmp_path / "bare/bin/python")


def test_env_setup_preload_and_threads_reach_the_ranks(leaves_nothing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = "import os\nPID, SEEN = os.getpid(), os.environ['A'] + os.environ['B']\n"
    Path("early.py").write_text(module)
    options = {"env": {"A": "x y"}, "setup": "read line; export B='; z'", "preload": "early"}
    with nbdist.start(nproc=2, device="cpu", threads=3, **options) as cluster:
        cluster.run(
            "import os, sys; early = sys.modules['early']\n"
            "y = early.SEEN, early.PID == os.getppid(), torch.get_num_threads()"
        )
        assert cluster.pull("y") == [("x y; z", True, 3)] * 2

        Path("early.py").write_text(module + "EDITED = True\n")
        cluster.restart()
        cluster.run("import early; assert early.EDITED")
    with pytest.raises(nbdist.ClusterError, match="stopped"):
        cluster.run("pass")


def test_ranks_are_spawned_when_an_import_makes_forking_unsafe(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "threaded.py").write_text(
        "import threading, time\n"
        "thread = threading.Thread(target=time.sleep, args=[600], daemon=True)\n"
        "thread.start()\n"
    )
    with nbdist.start(nproc=2, device="cpu", preload="threaded") as cluster:
        assert "spawned" in capsys.readouterr().err
        cluster.run("import threaded; dist.barrier(); y = threaded.thread.is_alive()")
        assert cluster.pull("y") == [True, True]


def test_clusters_run_side_by_side(cluster):
    with nbdist.start(nproc=2, device="cpu") as other:
        assert nbdist.current() is other
        for each in (cluster, other):
            each.run("x = torch.ones(1); dist.all_reduce(x); y = x.item()")
        assert (cluster.pull("y"), other.pull("y")) == ([3, 3, 3], [2, 2])
    assert nbdist.current() is cluster


def test_ranks_get_all_that_torchrun_would_tell_them(cluster, tmp_path):
    script = tmp_path / "environ.py"
    script.write_text(
        "import json, os\n"
        "if os.environ['RANK'] == '2': json.dump(dict(os.environ), open(__file__ + '.json', 'w'))"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, *meeting, script], check=True)
    theirs = json.loads(Path(f"{script}.json").read_text())
    cluster.run("import os; environ = dict(os.environ)")
    ours = cluster.pull("environ", rank=2)

    # The rest tune torchrun's own error handling, or are set by importing it.
    told = {
        name
        for name in set(theirs) - {*os.environ, "LINES", "COLUMNS"}
        if not name.startswith(("TORCH_", "TORCHINDUCTOR_", "TORCHELASTIC_SIGNALS", "KMP_"))
    }
    assert told - set(ours) == {"TORCHELASTIC_ERROR_FILE"}
    sizes = {name for name in told if name.endswith(("RANK", "SIZE", "NAME", "RESTARTS"))}
    assert len(sizes) >= 10
    assert {name: ours[name] for name in sizes} == {name: theirs[name] for name in sizes}


def test_only_the_block_that_started_a_cluster_stops_it(new_kernel):
    new_kernel.run(
        """
import nbdist
with nbdist.start(nproc=1, device="cpu") as cluster:
    with nbdist.start(), cluster:
        pass
    nbdist.start().run("pass")
assert cluster.stopped"""
    )
    new_kernel.run("%%distributed --nproc 1 --device cpu\nkept = 1")
    new_kernel.run("with nbdist.start():\n    with nbdist.start():\n        pass")
    new_kernel.run("same = nbdist.start()\nwith nbdist.start(): pass\nwith same: pass")
    assert new_kernel.run("%%distributed\nkept").text == "[rank 0] 1\n"


def test_modules_beside_the_notebook_shadow_none_that_the_cluster_needs(tmp_path):
    with Kernel(cwd=tmp_path) as kernel:
        for name in ("types", "random", "enum", "os", "queue", "statistics", "torch"):
            (tmp_path / f"{name}.py").write_text("raise ImportError('not this one')")
        (tmp_path / "mine.py").write_text("value = 7")
        kernel.run("%load_ext nbdist")
        kernel.run("%%distributed --nproc 2 --device cpu\nfrom mine import value")
        assert "intact" in kernel.fail("%%distributed\nif rank: dist.barrier()").text
        kernel.run("%nbdist pull value")
        kernel.run("assert value == [7, 7]")


def test_a_cluster_goes_on_after_its_temporary_files_are_cleaned(leaves_nothing, capsys):
    def clean():
        for each in Path(tempfile.gettempdir()).iterdir():
            shutil.rmtree(each)

    with nbdist.start(nproc=2, device="cpu") as cluster:
        cluster.run("kept = rank; print('first')")
        clean()
        assert cluster.client[:]["kept"] == [0, 1]
        clean()
        assert cluster.run("print(kept)").stdout == ["0\n", "1\n"]
        assert cluster.client[:]["kept"] == [0, 1]
        clean()
        with pytest.raises(nbdist.RankError, match="Rank 1 was replaced"):
            cluster.run("import os\nif rank: os._exit(1)")
        for options in ({}, {"env": {"A": "b"}}, {"setup": "true"}):
            clean()
            cluster.restart(**options)
            assert cluster.run("print(rank)").stdout == ["0\n", "1\n"]
    said = "".join(capsys.readouterr())
    assert "cleaner of temporary files" in said and "Make room" not in said


def test_a_grace_for_local_ranks_is_not_ignored_in_silence(capsys):
    with nbdist.start(nproc=1, device="cpu", grace=60):
        assert "--grace has no effect on this machine" in "".join(capsys.readouterr())
