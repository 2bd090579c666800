"""The four bugs of the notebook on wrong numbers, each found by its one command."""

from collections import defaultdict
from pathlib import Path

import nbformat
import pytest
from live_kernel import Kernel

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "09-wrong-numbers.ipynb"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def shown(request, tmp_path_factory):
    """The text of each code cell's output, by the heading above it."""
    sections, heading = defaultdict(list), ""
    start = f"%nbdist start --device {request.param} --share-gpus"
    with Kernel(cwd=tmp_path_factory.mktemp("wrong-numbers")) as kernel:
        for cell in nbformat.read(NOTEBOOK, as_version=4).cells:
            if cell.cell_type == "code":
                run = kernel.fail if cell.metadata.get("tags") else kernel.run
                sections[heading].append(run(cell.source.replace("%nbdist start", start)).text)
            elif cell.source.startswith("#"):
                heading = cell.source.splitlines()[0].lstrip("# ")
    return sections


def test_the_correct_model_raises_no_alarm(shown):
    _, weight, compared, trained, diffed = shown["The correct model"]
    assert "[4:8, 8:16]" in weight
    assert "The models agree on ranks 0-3" in compared
    assert "0 to 29" in trained
    assert "NaN" not in trained
    assert "model is equal among its replicas" in diffed


def test_a_wrong_shard(shown):
    [compared] = shown["1. A wrong shard"]
    assert "is block1.up: its parameter block1.up.weight differs on ranks 1-2" in compared


def test_a_forgotten_all_reduce(shown):
    [compared] = shown["2. A forgotten all_reduce"]
    assert "is block2.down: its output differs on ranks 0-3" in compared
    assert "an all_reduce may be missing" in compared


def test_replicas_that_drift(shown):
    _, diffed = shown["3. Replicas that drift"]
    assert "rank 1 differs from rank 0, first in model.block0.norm.weight" in diffed


def test_a_nan_on_one_rank(shown):
    [failed] = shown["4. A NaN on one rank"]
    assert "[rank 3] Traceback" in failed
    assert "NaN is in model.block1.down.weight" in failed
    assert "(line 3)" in failed
    assert "block1.down.weight holds NaN on rank 3." in failed  # and has not spread
