import json
import os
import subprocess
import sys

import pytest
from machines import NAMES, path_of, raw, real

from nbdist.cli import main
from nbdist.text.ranges import parse_ranges


@pytest.fixture
def topology(capsys):
    def topology(*argv):
        assert main(["topology", "--json", *map(str, argv)]) == 0
        return json.loads(capsys.readouterr().out)

    return topology


@pytest.mark.parametrize("bind", ["auto", "local"])
@pytest.mark.parametrize("name", NAMES)
def test_the_plan_for_a_real_machine_is_local_even_and_disjoint(topology, name, bind):
    shown = topology("--from", path_of(name), "--bind", bind)
    allowed = set(parse_ranges(raw(name)["allowed_cpus"], "allowed"))
    near = [set(parse_ranges(gpu["cpus"], "cpus")) & allowed for gpu in raw(name)["gpus"]]
    assert (shown["format"], shown["warnings"]) == (1, [])
    for rank, gpu, local in zip(shown["ranks"], raw(name)["gpus"], near, strict=True):
        assert (rank["local_rank"], rank["gpu"]) == (gpu["index"], gpu["index"])
        assert rank["numa"] == gpu["numa"]
        assert abs(len(local & set(rank["cpus"])) - len(local) / near.count(local)) < 1
    cores = [real(name).cores_of(rank["cpus"]) for rank in shown["ranks"]]
    assert sum(map(len, cores)) == len(set().union(*cores))
    assert max(map(len, cores)) - min(map(len, cores)) <= 1
    used = {cpu for rank in shown["ranks"] for cpu in rank["cpus"]}
    assert used == (allowed if bind == "auto" else set().union(*near))


def test_cpus_narrows_the_job(topology):
    shown = topology("--from", path_of("frontier"), "--cpus", "0-15", "--gpus", "5,4")
    assert [rank["cpus"] for rank in shown["ranks"]] == [list(range(9, 16)), list(range(1, 8))]
    assert shown["notes"] == ["A job may not use CPU 0,8 of --cpus on frontier."]


def test_a_saved_machine_gives_the_same_plan(topology, tmp_path):
    here = topology("--save", tmp_path / "here.json", "--nproc", 3, "--device", "cpu")
    assert topology("--from", tmp_path / "here.json", "--nproc", 3, "--device", "cpu") == here
    assert set(raw("frontier")) - set(json.loads((tmp_path / "here.json").read_text())) == {
        "description",
        "source",
    }


def test_the_command_keeps_to_its_own_mask_and_needs_no_torch():
    cpu = max(os.sched_getaffinity(0))
    code = (
        f"import os, sys; os.sched_setaffinity(0, [{cpu}]); from nbdist.cli import main;"
        "main(['topology', '--json', '--device=cpu']); assert 'torch' not in sys.modules"
    )
    shown = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert [rank["cpus"] for rank in shown["ranks"]] == [[cpu], [cpu]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        ("{", "not a machine"),
        ("[]", "not a JSON object"),
        ("{}", "lacks the key 'numa'"),
        ('{"format": 2}', "format is 2"),
        ('{"numa": []}', "allows no CPU"),
        ('{"numa": [{"id": 0, "cpus": [0]}]}', "must be a CPU list"),
        ('{"numa": [{"id": 0, "cpus": "0"}, {"id": 1, "cpus": "0"}]}', "has 0 twice"),
        ('{"numa": [{"id": 0, "cpus": "0"}], "visible_gpus": [1]}', "not in gpus"),
    ],
)
def test_a_bad_file_is_refused_with_the_reason(capsys, tmp_path, content, words):
    if content:
        (tmp_path / "m.json").write_text(content)
    assert main(["topology", "--json", "--from", str(tmp_path / "m.json")]) == 2
    said = capsys.readouterr()
    assert words in said.err
    assert not said.out
