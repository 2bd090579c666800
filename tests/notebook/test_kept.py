import json
import socket
import stat
import subprocess
import sys

import pytest
from live_kernel import Kernel, is_gone, wait_until

from nbdist.cluster import kept
from nbdist.protocol import cluster_record


@pytest.fixture(autouse=True)
def own_records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield
    for record in cluster_record.read_all()[0]:
        if record.is_here:
            kept.stop(record.id)


def terminal(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "nbdist", *arguments], capture_output=True, text=True
    )


@pytest.mark.parametrize("ending", ["restart", "kill"])
def test_a_kept_cluster_and_its_running_cell_outlive_the_kernel(new_kernel, tmp_path, ending):
    cell = new_kernel.begin(
        "%%distributed --nproc 2 --device cpu --keep\n"
        "import os, time; kept = rank; print('before')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n"
        "kept += 10; print('after')"
    )
    new_kernel.follow(cell, lambda cell: "[ranks 0-1] before" in cell.text)
    processes = new_kernel.process.children(recursive=True)
    new_kernel.manager.restart_kernel(now=ending == "kill")
    new_kernel.client.wait_for_ready(60)

    [listed] = json.loads(terminal("list", "--json").stdout)["clusters"]
    assert (listed["ranks"], listed["state"], listed["kernel_pid"]) == (2, "running", None)
    [record] = cluster_record.folder().iterdir()
    assert stat.S_IMODE(record.stat().st_mode) == 0o600
    assert json.loads(record.read_text())["format"] == 1

    if ending == "kill":  # this time the cell ends with nobody watching
        (tmp_path / "go").touch()
        wait_until(lambda: kept.survey()[0][0]["state"] == "idle")
    attached = new_kernel.run("%load_ext nbdist\n%nbdist attach")
    (tmp_path / "go").touch()
    assert new_kernel.run("%nbdist wait\n%nbdist pull kept\nkept").text == "[10, 11]\n"
    assert "[ranks 0-1] before\n[ranks 0-1] after" in attached.text

    assert terminal("stop", listed["id"]).returncode == 0
    assert all(map(is_gone, processes))
    assert list(cluster_record.folder().iterdir()) == []
    assert "No kept cluster" in terminal("list").stdout


def test_two_kernels_cannot_drive_one_cluster_unnoticed(new_kernel):
    new_kernel.run("%%distributed --nproc 1 --device cpu --keep 1h\nkept = 5")
    [record] = cluster_record.read_all()[0]
    with Kernel() as other:
        other.run("%load_ext nbdist")
        assert "Another kernel drives" in other.fail("%nbdist attach").error
        assert "no longer can" in other.run(f"%nbdist attach {record.id[:5]}").text
        error = new_kernel.fail("%%distributed\nkept = 6").error
        assert f"%nbdist attach {record.id}" in error
        assert "left running" in new_kernel.run("%nbdist stop").text
        assert other.run("%%distributed\nkept").text == "[rank 0] 5\n"
        other.run("%nbdist stop")
    assert not record.is_alive


def test_a_kept_cluster_ends_once_it_has_been_idle(new_kernel):
    new_kernel.run("%nbdist start --nproc 1 --device cpu --keep 2")
    processes = new_kernel.process.children(recursive=True)
    new_kernel.run("import time; time.sleep(3)")  # its kernel lives, so this is not idle time
    new_kernel.begin("%%distributed\ninput()")  # nor does a forgotten prompt keep it alive
    new_kernel.answer(None)
    new_kernel.process.kill()
    wait_until(lambda: all(map(is_gone, processes)), "the cluster to end")
    assert list(cluster_record.folder().iterdir()) == []


RECORD = {
    "format": 1,
    "id": "0123abcd",
    "host": "another-login-node",
    "pid": 1,
    "birth": "never",
    "port": 1,
    "keys": {"server_public": "a", "public": "b", "secret": "c"},
    "logs": "/none",
    "folder": "/none",
    "version": "0.1.0",
}


def test_stale_records_are_cleared_and_others_are_left_alone():
    folder = cluster_record.make_folder()
    files = {
        "elsewhere": json.dumps(RECORD),
        "stale": json.dumps({**RECORD, "id": "dead", "host": socket.gethostname()}),
        "newer": json.dumps({"format": 2}),
        "torn": "{",
    }
    for name, text in files.items():
        (folder / f"{name}.json").write_text(text)
    listed = terminal("list")
    assert "0123abcd  another-login-node" in listed.stdout
    assert "newer nbdist" in listed.stderr
    assert "torn.json cannot be read" in listed.stderr
    assert {file.stem for file in folder.iterdir()} == {"elsewhere", "newer", "torn"}
    refused = terminal("stop", "0123")
    assert refused.returncode == 1
    assert "Do this on another-login-node" in refused.stderr


def test_keep_says_why_when_it_cannot_write_its_record(tmp_path, new_kernel):
    (tmp_path / "state").write_text("a file, not a folder")
    assert "XDG_STATE_HOME" in new_kernel.fail("%nbdist start --keep").error
    assert all(map(is_gone, new_kernel.process.children(recursive=True)))


def test_a_kept_cluster_holds_its_slurm_job_until_it_is_stopped(slurm, new_kernel):
    new_kernel.run("%%distributed --nnodes 2 --nproc 1 --time 30 --keep\nkept = rank")
    [record] = cluster_record.read_all()[0]
    new_kernel.manager.restart_kernel(now=True)
    new_kernel.client.wait_for_ready(60)
    new_kernel.run("%load_ext nbdist\n%nbdist attach")
    assert new_kernel.run("%%distributed\ndist.barrier(); kept").text == "[rank 0] 0\n[rank 1] 1\n"
    assert len(slurm.jobs_of(record.id)) == 1
    assert terminal("stop", record.id).returncode == 0
    wait_until(lambda: not slurm.jobs_of(record.id), "the job to end", 30)
    assert "%nbdist restart" in new_kernel.fail("%%distributed\npass").error
