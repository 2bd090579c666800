"""Four ranks that can train in every way of the chaos benchmark."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest

import nbdist

WAYS = Path(__file__).parents[2] / "benchmarks" / "ways_of_training.py"
PRELOAD = ["torch._dynamo", *(f"torch.distributed.{e}" for e in ("fsdp", "pipelining", "optim"))]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def training(request, tmp_path_factory):
    """Gives the cluster, with a model built in the named way. Each step is held to a clean run."""
    recorded, folder = set(), str(tmp_path_factory.mktemp("clean"))
    with nbdist.start(nproc=4, device=request.param, share_gpus=True, preload=PRELOAD) as cluster:

        def build(way):
            if version("torch").startswith("2.9.") and re.search("Pipe|1F1B|BFS|Bubble", way):
                pytest.skip("this torch sends more than it receives when a pipeline starts on gloo")
            cluster.run(f"{WAYS.read_text()}\nclean_runs, CLEAN_STEPS = {folder!r}, 6")
            if way not in recorded:
                cluster.run(f"record_clean_run({way!r})")
                recorded.add(way)
            cluster.run(f"build({way!r})")
            return cluster

        yield build
