"""The one layer of hooks on torch.distributed, and its subscribers together."""

import ast
from pathlib import Path

import pytest
from hanging import HEALED, assert_sums_are_right, failure

import nbdist

PACKAGE = Path(nbdist.__file__).parent

# What is on torch, and which of nbdist's files a message and a collective run.
FOOTPRINT = """
import os, sys

def exchange():
    x = torch.ones(2, device=device)
    if rank == 0: dist.send(x, 1)
    if rank == 1: dist.recv(x, 0)
    dist.all_reduce(x)
    assert x.tolist() == [world_size] * 2

def footprint():
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    exchange()
    sys.setprofile(None)
    ours = {os.path.basename(file) for file in files if "/nbdist/rank/" in file}
    methods = [vars(dist.ProcessGroup)["send"], vars(dist.Work)["wait"]]
    return ours, methods, torch._C._dispatch_dump("c10d::allreduce_")

exchange()
before = footprint()
"""


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def ranks(request):
    if request.param == "gloo":
        yield request.getfixturevalue("cluster")
    else:
        with nbdist.start(nproc=3, device="cuda", share_gpus=True) as cluster:
            yield cluster


def calls(trace):
    return {row.op: row.calls for row in trace.rows}


def test_watching_check_and_trace_work_in_one_cell_and_the_next_is_as_before(ranks):
    ranks.run(FOOTPRINT)
    both = {"check": True, "trace": True}
    ranks.run("exchange()", **both)
    assert calls(ranks.trace) == {"send": 1, "recv": 1, "all_reduce": 3}

    odd = "exchange()\ndist.all_reduce(torch.ones((2, 3) if rank else (3, 2), device=device))"
    assert "Rank 0 differs: all_reduce of float32[3, 2]" in failure(ranks, odd, **both)
    assert calls(ranks.trace)["send"] == 1

    lonely = "exchange()\nif rank == 2: dist.recv(torch.ones(1, device=device), 0)"
    verdict = failure(ranks, lonely, **both)
    assert verdict.startswith("Rank 2 waits in recv") and HEALED in verdict
    assert {row.op for row in ranks.trace.rows if row.calls == 1} == {"send", "recv"}

    ranks.run("exchange(); after = footprint(); assert after == before, (before, after)")
    assert_sums_are_right(ranks)


def test_gloo_s_collectives_reach_no_kernel_of_ours_while_nobody_subscribes(cluster):
    look = "ours = 'BackendSelect' in torch._C._dispatch_dump('c10d::allreduce_')"
    for options, expected in [({}, False), ({"check": True}, True), ({}, False)]:
        cluster.run(look, **options)
        assert cluster.pull("ours") == [expected] * 3


def test_a_backend_in_python_can_call_the_methods_of_its_base(cluster):
    cluster.run(
        "class Logged(dist.ProcessGroup):\n"
        "    def send(self, *arguments):\n"
        "        sent.append(arguments[1])\n"
        "        return super().send(*arguments)\n"
        "sent = []\n"
        "try: Logged(0, 2).send([torch.ones(1)], 1, 0)\n"
        "except RuntimeError: assert sent == [1]",
        trace=True,
    )


def test_a_bug_of_ours_is_not_blamed_on_torch_and_does_not_end_the_watch(cluster):
    cluster.run(
        "from nbdist.rank.c10d import init_shim\n"
        "def faulty(right=init_shim.begin_cell):\n"
        "    init_shim.begin_cell = right\n"
        "    None.misspelt\n"
        "init_shim.begin_cell = faulty"
    )
    with pytest.raises(nbdist.Error, match="misspelt") as caught:
        cluster.run("pass")
    assert "private name" not in str(caught.value)
    assert failure(cluster, "if rank == 0: dist.barrier()").startswith("Rank 0 waits in barrier")


def patches(source):
    """The lines that assign to something imported from torch, or register a kernel with it."""
    nodes = list(ast.walk(ast.parse(source)))
    names = {
        each.asname or each.name.partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for each in node.names
        if (getattr(node, "module", None) or each.name).partition(".")[0] == "torch"
    }

    def is_torch(node):
        return is_torch(node.value) if isinstance(node, ast.Attribute) else unparse(node) in names

    def unparse(node):
        return ast.unparse(node) if node else ""

    # A class under another name, as in `group: Any = ProcessGroup`, is how mypy is got round.
    aliases = (node for node in nodes if isinstance(node, ast.AnnAssign) and is_torch(node.value))
    names |= {unparse(node.target) for node in aliases if "WORLD" not in unparse(node.value)}
    for node in nodes:
        called = unparse(node.func) if isinstance(node, ast.Call) else ""
        is_store = isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        target = node if is_store else node.args[0] if called == "setattr" else None
        if is_torch(target) or "torch.library" in called:
            yield node.lineno


def test_only_the_hooks_and_the_adapter_patch_torch():
    patching = {
        str(file.relative_to(PACKAGE))
        for file in PACKAGE.rglob("*.py")
        if any(patches(file.read_text()))
    }
    assert patching == {"rank/c10d/hooks.py", "rank/c10d/torch_private.py"}


@pytest.mark.parametrize(
    "source",
    [
        "import torch.distributed as dist\ndist.Work.wait = None",
        "from torch.distributed import Work\nwork: Any = Work\nwork.wait = None",
        "import torch\nsetattr(torch.cuda.Event, name, None)",
        "import torch\ntorch.library.Library('c10d', 'IMPL')",
    ],
)
def test_each_way_to_patch_torch_would_be_noticed(source):
    assert any(patches(source))


def test_a_barrier_takes_its_timeout_in_seconds_too(cluster):
    cluster.run("dist.group.WORLD.monitored_barrier(60.0); dist.barrier(); done = True")
    assert cluster.pull("done") == [True] * 3
