"""A cluster that a release has kept can be seen and ended after an upgrade."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from live_kernel import PATIENCE, is_gone, wait_until
from releases import environment, every_release, losses, read_json, terminal

import nbdist

KEEP = """
import json, nbdist
cluster = nbdist.start(nproc=2, device="cpu", keep="5m")
pids = [rank.pid for rank in cluster.status().ranks]
print(json.dumps([nbdist.__file__, nbdist.__version__, cluster.id, pids]))
"""


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    folder = tmp_path / "state" / "nbdist" / "clusters"
    folder.mkdir(parents=True)
    return folder


def older(version):
    """Until the version is raised, the release has to go by another."""
    return f"{version}+released" if version == nbdist.__version__ else version


def unpack(release, folder):
    commit = read_json(release / "interface.json")["commit"]
    git = ["git", "-C", str(Path(__file__).parents[2]), "archive", commit, "nbdist"]
    archive = shutil.which("git") and subprocess.run(git, capture_output=True).stdout
    if not archive:
        pytest.skip(f"needs the git history, with commit {commit}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    version = folder / "nbdist" / "version.py"
    version.write_text(version.read_text().replace(release.name, older(release.name)))


def check_listed(record):
    wanted = {key: record[key] for key in ("id", "host", "folder")}
    said = terminal("list", "--json")
    assert losses({"clusters": [wanted]}, json.loads(said.stdout)) == []
    assert said.stderr == ""
    table = terminal("list").stdout
    assert all(each in table for each in wanted.values()), table


def check_attach_is_refused(record):
    """In a process of its own, since one that has a cluster cannot attach to another."""
    code = "import nbdist, sys\ntry: nbdist.attach(*sys.argv[1:])\n"
    code += "except nbdist.ClusterError as error: print(error)"
    for which in ([record["id"]], []):
        command = [sys.executable, "-c", code, *which]
        said = subprocess.check_output(command, env=environment(), text=True, timeout=PATIENCE)
        assert record["version"] in said, said
        assert nbdist.__version__ in said.replace(record["version"], ""), said
        assert f"nbdist stop {record['id']}" in said, said


def check_stop_ends(record, processes):
    assert not any(map(is_gone, processes))
    assert record["id"] in terminal("stop", record["id"]).stdout
    wait_until(lambda: all(map(is_gone, processes)), "the cluster's processes to end", 30)
    assert not Path(record["logs"]).exists()
    assert json.loads(terminal("list", "--json").stdout)["clusters"] == []


@every_release
def test_a_cluster_kept_by_a_release_is_listed_refused_and_stopped(release, records, tmp_path):
    unpack(release, tmp_path)
    processes = []
    try:
        said = subprocess.check_output(
            [sys.executable, "-c", KEEP],
            cwd=tmp_path,
            env=environment(PYTHONPATH=str(tmp_path)),
            text=True,
            timeout=PATIENCE,
        )
        file, version, cluster_id, ranks = json.loads(said.splitlines()[-1])
        record = read_json(records / f"{cluster_id}.json")
        head = psutil.Process(record["pid"])
        processes = [head, *head.children(recursive=True)]
        assert Path(file).is_relative_to(tmp_path) and version == older(release.name)
        assert len(ranks) == 2 and set(ranks) < {each.pid for each in processes}

        check_listed(record)
        check_attach_is_refused(record)
        check_stop_ends(record, processes)
        assert list(records.iterdir()) == []
    finally:
        for each in processes:
            with contextlib.suppress(psutil.Error):
                each.kill()


@every_release
def test_a_released_record_from_another_machine_is_listed_and_left_alone(release, records):
    record = read_json(release / "record.json")
    record["host"] += "-elsewhere" * (record["host"] == socket.gethostname())
    path = records / f"{record['id']}.json"
    path.write_text(json.dumps(record))
    check_listed(record)
    assert record["host"] in terminal("stop", record["id"], status=1).stderr
    assert read_json(path) == record


@pytest.mark.everyday
@every_release
def test_the_process_in_a_released_record_is_listed_refused_and_stopped(release, records, tmp_path):
    """Needs no git history: an idle process stands in for the head."""
    record = read_json(release / "record.json")
    logs = tmp_path / Path(record["logs"]).name
    logs.mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as head, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        ticks_at_birth = Path(f"/proc/{head.pid}/stat").read_text().split()[21]
        record |= {"host": socket.gethostname(), "pid": head.pid, "birth": ticks_at_birth}
        record |= {"port": closed.getsockname()[1], "logs": str(logs)}
        record["version"] = older(record["version"])
        (records / f"{record['id']}.json").write_text(json.dumps(record))

        check_listed(record)
        check_attach_is_refused(record)
        check_stop_ends(record, [psutil.Process(head.pid)])
