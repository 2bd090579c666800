"""The files that a release wrote or accepted still mean what they meant."""

import csv
import json
import shutil
import socket

import interface
import pytest
from joining import JOIN, Joining
from releases import environment, every_release, losses, read_json, terminal

import nbdist

every_sweep = pytest.mark.parametrize("kind", ["p2p", "collectives"])


def without(data, *keys):
    return {key: value for key, value in data.items() if key not in keys}


def csv_rows(text):
    return list(csv.DictReader(text.splitlines()))


@every_release
@every_sweep
def test_saved_timings_load_with_every_value(release, kind):
    stored = read_json(release / f"{kind}.json")
    result = nbdist.load_timings(release / f"{kind}.json")
    # Findings are worded afresh from the rows.
    assert losses(without(stored, "format", "findings"), result.to_json()) == []
    assert bool(result.findings) == bool(stored["findings"])
    rows = [{key: getattr(row, key) for key in stored["rows"][0]} for row in result.rows]
    assert losses(stored["rows"], rows) == []
    assert losses(csv_rows((release / f"{kind}.csv").read_text()), csv_rows(result.to_csv())) == []


@every_release
@every_sweep
def test_saved_timings_can_be_drawn_saved_again_and_compared(release, kind, tmp_path):
    result = nbdist.load_timings(release / f"{kind}.json")
    result.save(tmp_path / "picture.svg")
    assert "gloo" in (tmp_path / "picture.svg").read_text()
    result.save(tmp_path / "again.json")
    again = nbdist.load_timings(tmp_path / "again.json")
    assert again.to_json() == result.to_json()
    assert len(again.compare(release / f"{kind}.json").rows) == len(result.rows)


@every_release
def test_a_trace_is_saved_with_all_that_the_release_put_in_one(release, cluster, tmp_path):
    """Only Perfetto and the user's own code read a saved trace, so today's must look the same."""

    def calls(path):
        events = [each for each in read_json(path)["traceEvents"] if each["ph"] == "X"]
        return {
            f"{each['name']} on rank {each['args']['rank']}": {
                **dict.fromkeys(each),
                "args": {**each["args"], "file": "file" in each["args"]},
            }
            for each in events
        }

    def rows(text):
        return {
            row["op"]: {**dict.fromkeys(row), **{k: row[k] for k in ("line", "source", "bytes")}}
            for row in csv_rows(text)
        }

    cluster.restart(nproc=2)
    cluster.run(interface.TRACED_CELL, trace=True)
    old, new = release / "trace.json", tmp_path / "trace.json"
    cluster.trace.save(new)
    assert losses(without(read_json(old), "format", "traceEvents"), read_json(new)) == []
    assert losses(calls(old), calls(new)) == []
    assert losses(rows((release / "trace.csv").read_text()), rows(cluster.trace.to_csv())) == []
    with pytest.raises(nbdist.OptionError, match="trace"):
        nbdist.load_timings(old)


@every_release
def test_a_saved_machine_is_read_whole_and_gets_the_same_plan(release, tmp_path):
    machine, again = release / "machine.json", tmp_path / "again.json"
    said = terminal("topology", "--from", machine, "--save", again, "--json", cwd=tmp_path)
    assert losses(without(read_json(machine), "format"), read_json(again)) == []
    assert losses(read_json(release / "plan.json"), json.loads(said.stdout)) == []


@every_release
def test_a_released_toml_starts_the_cluster_that_it_describes(release, tmp_path, monkeypatch):
    shutil.copy(release / "nbdist.toml", tmp_path)
    monkeypatch.chdir(tmp_path)
    wanted = read_json(release / "presets.json")["started"]
    with nbdist.start() as cluster:
        assert losses(wanted, {name: getattr(cluster.options, name) for name in wanted}) == []
        cluster.run("import os, sys\nseen = dict(os.environ), list(sys.modules)")
        assert cluster.world_size == wanted["nproc"]
        variables, modules = cluster.pull("seen", rank=1)
    assert losses(wanted["env"], variables) == []
    assert set(wanted["preload"]) <= set(modules)


@every_release
def test_every_preset_of_a_released_toml_keeps_its_values(release, tmp_path):
    shutil.copy(release / "nbdist.toml", tmp_path)
    cell = {"cell_type": "code", "metadata": {}, "source": "%%distributed\npass"}
    (tmp_path / "empty.ipynb").write_text(json.dumps({"nbformat": 4, "cells": [cell]}))
    export = ("export", "empty.ipynb", "--sbatch", "job.sh", "--json", "--preset")
    for preset, pieces in read_json(release / "presets.json")["exported"].items():
        said = terminal(*export, preset, cwd=tmp_path, PATH="none").stdout  # so, no sinfo
        said += (tmp_path / "empty.py").read_text() + (tmp_path / "job.sh").read_text()
        assert [each for each in pieces if each.format(folder=tmp_path) not in said] == [], said


@every_release
def test_a_released_join_file_whose_cluster_has_ended_is_called_stale(release, tmp_path):
    with socket.socket() as closed:  # ours, and it does not listen
        closed.bind(("127.0.0.1", 0))
        host, port = closed.getsockname()
        stored = {**read_json(release / "join.json"), "addresses": [[host, port]]}
        (tmp_path / "join.json").write_text(json.dumps(stored))
        said = terminal("join", "join.json", status=1, cwd=tmp_path, TMPDIR=str(tmp_path)).stderr
    assert "stale" in said and f"{host}:{port}" in said, said


@every_release
def test_a_released_join_file_gets_in_only_where_the_version_is_the_same(release, tmp_path):
    stored, path = read_json(release / "join.json"), tmp_path / "released.json"
    options = {key: stored["recipe"][key] for key in ("env", "preload")}
    options |= {"nproc": 2, "device": "cpu", "standalone": True, "rdzv_id": stored["cluster"]}
    with Joining(tmp_path, **options) as joining:
        live = read_json(joining.file)
        stored |= {"addresses": live["addresses"], "keys": live["keys"]}
        if stored["version"] == nbdist.__version__:
            stored["version"] += "+released"
        path.write_text(json.dumps(stored))
        try:
            said = joining.refused(*JOIN, str(path), env=environment())
        finally:  # the start ends only when a node has come
            path.write_text(json.dumps({**stored, "version": nbdist.__version__}))
            node = joining.run(*JOIN, str(path), env=environment())
            if "joined" not in (answer := node.stdout.readline()):
                joining.join(env=environment())
            cluster = joining.cluster
        assert stored["version"] in said and f"version {nbdist.__version__}" in said, said
        assert "joined" in answer
        cluster.run("import os\nseen = dict(os.environ)")
        wanted = {**options["env"], "TORCHELASTIC_RUN_ID": stored["cluster"]}
        assert losses([wanted] * 2, cluster.pull("seen")) == []
