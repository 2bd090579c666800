"""A torch that lacks one private name, for each that nbdist uses.

torch itself needs its names, so it is the ranks' copy of the adapter that gets one misspelt.
"""

import re
from pathlib import Path

import pytest
from hanging import TRAINING, assert_sums_are_right, failure, pids

import nbdist
from nbdist.display.terminal_view import TerminalView
from nbdist.display.views import redirected

ADAPTERS = [
    Path(nbdist.__file__).parent / f"rank/torch_{kind}.py" for kind in ("private", "symbols")
]
# An attribute or a string that starts with an underscore, and the fields of torch's `_world`.
PRIVATE = r'(?<=[\w)\]]\.)_[a-zA-Z]\w*|(?<=")_[a-zA-Z]\w*|(?<=world\.)\w+'
FOUND = {name for file in ADAPTERS for name in re.findall(PRIVATE, file.read_text())}
NAMES = sorted(FOUND - {"_C", "_replace"})  # all of torch, and a named tuple's
NOTE = "has changed a private name that nbdist needs"

MISSPELLER = f"""
import os, pathlib, re
from nbdist.rank import torch_private, torch_symbols

def misspell():
    gone = pathlib.Path(__file__).with_name("gone").read_text()
    for module in torch_private, torch_symbols:
        source = pathlib.Path(module.__file__).read_text()
        source = re.sub({PRIVATE!r}, lambda name: name[0] + "_gone" * (name[0] == gone), source)
        exec(compile(source, module.__file__, "exec"), vars(module))

template = os.getpid()
os.register_at_fork(after_in_child=lambda: os.getppid() == template and misspell())
"""

SHARDING = """
from torch.distributed.fsdp import fully_shard
sharded = fully_shard(torch.nn.Linear(16, 2))
loss_of(sharded, 0).backward()
"""


@pytest.fixture(scope="module")
def lacking(tmp_path_factory):
    """Gives two new ranks whose torch lacks a name."""
    folder = tmp_path_factory.mktemp("changed")
    (folder / "misspeller.py").write_text(MISSPELLER)
    (folder / "gone").write_text("")
    preload = ["misspeller", "torch._dynamo", "torch.distributed.fsdp"]
    with nbdist.start(nproc=2, device="cpu", env={"PYTHONPATH": str(folder)}, preload=preload) as c:

        def restart(name):
            (folder / "gone").write_text(name)
            c.restart()
            return c

        yield restart


class GivesUpWhenBlind(TerminalView):
    """As a user would who reads that hangs go unnoticed."""

    gave_up = False

    def show_live(self):
        if not self.gave_up and any(NOTE in note.text for note in self.notes):
            self.gave_up = self.cluster.interrupt()


def works_or_says_why(feature, *args, **kwargs):
    try:
        feature(*args, **kwargs)
    except nbdist.Error as error:
        assert NOTE in str(error) and "AttributeError" not in str(error), error


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_name_costs_a_feature_with_a_note_and_never_the_ranks(lacking, name):
    cluster = lacking(name)
    before = pids(cluster)
    cluster.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(2))")
    cluster.run(SHARDING + "pair = dist.new_group(); kept = rank")
    message = "x = torch.ones(1); dist.recv(x) if rank else dist.send(x, 1); dist.barrier()"
    cluster.run(message)
    works_or_says_why(cluster.run, message, check=True)
    works_or_says_why(cluster.run, message, trace=True)
    works_or_says_why(cluster.run, "dist.destroy_process_group()")
    works_or_says_why(cluster.sync, "model", "optimizer")
    works_or_says_why(cluster.p2p, sizes=[4], budget=0.1)

    with redirected(GivesUpWhenBlind()), pytest.raises((nbdist.RankError, nbdist.Interrupted)) as e:
        cluster.run("if rank == 0: train(model, optimizer, [2])", timeout=30)
    report = str(e.value)
    assert report.startswith(("Rank 0 waits in", "Interrupted")), report
    assert "Your variables are intact" in report
    assert_sums_are_right(cluster)
    if NOTE in report:
        cluster.run("model, optimizer = build(); pair = dist.new_group()", timeout=30)
    cluster.run("train(model, optimizer, [3]); dist.barrier(pair)", timeout=30)
    assert (cluster.pull("kept"), pids(cluster)) == ([0, 1], before)

    assert "Rank 1 was replaced" in failure(cluster, "import os\nif rank == 1: os._exit(1)")
    works_or_says_why(cluster.refill, "model", "kept")
    assert_sums_are_right(cluster)
