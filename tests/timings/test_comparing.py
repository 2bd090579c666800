"""--compare with an earlier run that has nothing in common with this one."""

import json
import re
import subprocess
import sys

import pytest
from made_up_timings import p2p

import nbdist


@pytest.mark.parametrize(
    ("command", "earlier", "now"),
    [
        ("p2p", "--sizes 8 --pairs 0:1", "--sizes 8 --pairs 1:2"),
        ("collectives", "--sizes 24 --ops broadcast --ranks 0,2", "--sizes 24 --ops broadcast"),
    ],
)
def test_the_magic_keeps_its_result_and_gives_options_that_compare(
    kernel, tmp_path, command, earlier, now
):
    line, before, after = (
        f"%nbdist {command} --budget 0.1",
        tmp_path / "a.json",
        tmp_path / "b.json",
    )
    kernel.run(f"{line} {earlier} --save {before}")
    cell = kernel.fail(f"{line} {now} --compare {before} --save {after}")
    assert "no measurement in common" in cell.text and "first call" in cell.text
    assert nbdist.load_timings(after).kind == command
    advice = re.search(r"use (--.*)\.", cell.text)[1]
    assert "Compared with the run of" in kernel.run(f"{line} {advice} --compare {before}").text


def test_the_terminal_command_fails_and_still_prints_its_json(tmp_path):
    p2p(backends=["nccl"]).save(tmp_path / "a.json")
    line = "p2p --nproc 2 --device cpu --sizes 8 --budget 0.1 --json --compare a.json"
    done = subprocess.run(
        [sys.executable, "-m", "nbdist", *line.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode != 0
    assert "use --backend nccl --sizes 40000,16777216 on 8 ranks" in done.stderr
    assert len(json.loads(done.stdout)["rows"]) == 2
