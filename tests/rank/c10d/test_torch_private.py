"""A torch that lacks a private Python name. native/test_gate.py takes the C++ ones away.

torch itself needs its names, so it is the ranks' copy of the adapter that is refused one. That copy
also notes each name that it uses, and a first run of every feature shows which there are to take
away. Names that gloo never reaches, as NCCL's, are thereby left out.
"""

import os
from importlib.metadata import version
from pathlib import Path

import pytest
from hanging import HEALED, TRAINING, assert_sums_are_right, pids

import nbdist
from nbdist.display.current_view import redirected
from nbdist.display.terminal_view import TerminalView

NOTE = "has changed a private name that nbdist needs"

REFUSER = """
import ast, os, pathlib, re, sys
from nbdist.rank.c10d import torch_private

folder = pathlib.Path(__file__).parent
gone, seen = "", set()

def spelt(name):
    if name not in seen:
        seen.add(name)
        with open(folder / "used", "a") as log:
            print(name, file=log)
    return name + "_gone" * (name == gone)

def looked_up(owner, name):
    return getattr(owner, spelt(name))

class Rewriter(ast.NodeTransformer):
    in_function = False

    def visit_FunctionDef(self, node):
        outer, self.in_function = self.in_function, True
        self.generic_visit(node)
        self.in_function = outer
        return node

    def visit_JoinedStr(self, node):
        return node

    def visit_Attribute(self, node):
        of_world = ast.unparse(node.value).endswith("world")
        private = re.match("_[a-zA-Z]", node.attr) and node.attr != "_replace"  # a named tuple's
        self.generic_visit(node)
        if self.in_function and isinstance(node.ctx, ast.Load) and (private or of_world):
            return self.call("looked_up", node.value, ast.Constant(node.attr))
        return node

    def visit_Constant(self, node):
        private = isinstance(node.value, str) and re.fullmatch(r"_[a-zA-Z]\\w*", node.value)
        return self.call("spelt", node) if self.in_function and private else node

    def call(self, name, *arguments):
        return ast.Call(ast.Name(name, ast.Load()), list(arguments), [])

tree = Rewriter().visit(ast.parse(pathlib.Path(torch_private.__file__).read_text()))
vars(torch_private).update(spelt=spelt, looked_up=looked_up)
exec(compile(ast.fix_missing_locations(tree), torch_private.__file__, "exec"), vars(torch_private))

def begin():
    global gone
    gone = (folder / "gone").read_text()
    for constant in ("GROUP_MAKER", "DDP_SET_UP"):
        owner, name = getattr(torch_private, constant)
        setattr(torch_private, constant, (owner, spelt(name)))

os.register_at_fork(after_in_child=begin)
"""

MODEL = TRAINING + "model, optimizer = build(); train(model, optimizer, range(2))\n"
MESSAGE = "x = torch.ones(1); dist.recv(x) if rank else dist.send(x, 1); dist.barrier()"


class User(TerminalView):
    """Keeps what it is told, and gives up on a cell on reading that hangs go unnoticed."""

    gave_up = insisted = False

    def show_live(self):
        if not self.gave_up and any(NOTE in note.text for note in self.notes):
            self.gave_up = True
            self.interrupt()
        if not self.insisted and any("to stop at once" in note.text for note in self.notes):
            self.insisted = True
            self.interrupt()


def told_by(cluster, code):
    """All that the user reads of a cell that must fail."""
    with redirected(user := User()), pytest.raises((nbdist.RankError, nbdist.Interrupted)) as error:
        cluster.run(code, timeout=99)
    return "\n".join([str(error.value), *(note.text for note in user.notes)])


# Each feature gives what it has told the user. Unless that has the note, it proves that it worked.


def hang(cluster):
    cluster.run(MODEL + "pair = dist.new_group()\n" + MESSAGE)
    told = told_by(cluster, "if rank == 0: train(model, optimizer, [2])")
    assert ("Your variables are intact" in told) != ("Build " in told.replace("Build your", ""))
    if NOTE in told:
        cluster.run("model, optimizer = build(); pair = dist.new_group()", timeout=99)
    else:
        assert told.startswith("Rank 0 waits in") and HEALED in told
    cluster.run("train(model, optimizer, [3]); dist.barrier(pair)", timeout=99)
    return told


def sharded_hang(cluster):
    cluster.run(
        TRAINING + "from torch.distributed.fsdp import fully_shard\n"
        "sharded = fully_shard(torch.nn.Linear(16, 2)); loss_of(sharded, 0).sum().backward()"
    )
    told = told_by(cluster, "if rank == 0: loss_of(sharded, 1).backward()")
    if NOTE in told:
        assert "Build sharded again" in told and "intact" not in told
        assert "sharded cannot be used" in told_by(cluster, "loss_of(sharded, 2)")
    else:
        cluster.run("loss_of(sharded, 2).backward()", timeout=99)
    return told


def refill(cluster):
    cluster.run(MODEL)
    told = told_by(cluster, "import os\nif rank == 1: os._exit(1)")
    assert "Rank 1 was replaced" in told
    cluster.run(TRAINING + "kept = rank")
    told += str(cluster.refill("model", "optimizer"))
    if NOTE not in told:
        cluster.run("train(model, optimizer, [2]); assert_replicas_equal(model)", timeout=99)
    return told


def rollback(cluster):
    cluster.run(
        MODEL + "from torch.distributed.fsdp import fully_shard\n"
        "sharded = fully_shard(torch.nn.Linear(16, 2)); loss_of(sharded, 0).sum().backward()"
    )
    told = cluster.snapshot() + cluster.rollback()
    if NOTE not in told:
        cluster.run("train(model, optimizer, [2]); loss_of(sharded, 1).backward()", timeout=99)
    return told


def sync(cluster):
    cluster.run(MODEL + "next(model.parameters()).data += rank")
    cluster.sync("model", "optimizer")
    cluster.run("assert_replicas_equal(model)")


def check(cluster):
    cluster.run(MESSAGE, check=True)
    with pytest.raises(nbdist.RankError, match="float64"):
        cluster.run("dist.all_reduce(torch.ones(2).to([torch.int64, float][rank]))", check=True)


def trace(cluster):
    cluster.run(MESSAGE, trace=True)
    assert {row.op for row in cluster.trace.rows} == {"send", "recv", "barrier"}


def p2p(cluster):
    cluster.p2p(sizes=[4], budget=0.1)


def destroy(cluster):
    cluster.run("dist.destroy_process_group(); assert not dist.is_initialized()")


# With a name that each cannot do without.
FEATURES = {
    hang: "_register_backend",
    sharded_hang: "_is_root",
    refill: "_comm_hooks",
    rollback: "_module_state_mapping",
    sync: "pg_group_ranks",
    check: "_schema",
    trace: "_schema",
    p2p: "_register_backend",
    destroy: "_update_default_pg",
}

# Without one of these the feature still works, and says nothing. Any other must cost it.
DISPENSABLE = {
    *("_dynamo", "_disable_dynamo", "_FrameAction", "_FrameExecStrategy"),  # only for torch.compile
    # Models that cannot be compared get a new reducer.
    *("_check_reducer_finalized", "_get_zeros_like_grad_buckets", "_has_rebuilt_buckets"),
    *("_static_graph_delay_allreduce_enqueued", "_version", "_python_dispatch"),
    *("_compiled_call_impl", "_torchdynamo_orig_callable"),  # only what was compiled has them
    "_unsharded_param",  # a parameter that has never been gathered lacks it too
    "_fsdp_param_group",  # only older torch has it
    *("_partial_reduce_output", "_training_state"),  # a model that cannot be looked at is reset
    *("_base", "_fsdp_flattened", "_local_tensor"),  # its gradients count as the failed cell's
    *("_dim_group_names", "_pg_registry", "_hash"),  # a mesh then comes back as it is
    "_in_backward_optimizers",  # only such parameters have it
    "_destroy",  # the collector does it
    "_source_rank",  # the trace counts the sender as unknown
}
NEEDED_WITH_OLDEST = {"_fsdp_param_group", "_training_state"}  # to reset FSDP2 by hand


class Ranks:
    def __init__(self, cluster, folder: Path):
        self.cluster, self._folder = cluster, folder

    def try_out(self, feature, gone=""):
        """Gives what the user was told, and the names that were used."""
        (self._folder / "gone").write_text(gone)
        (self._folder / "used").write_text("")
        self.cluster.restart()
        self.cluster.run("kept = rank")
        first = pids(self.cluster)[0]
        try:
            told = feature(self.cluster) or ""
        except nbdist.Error as error:
            told = str(error)
            assert NOTE in told and "AttributeError" not in told, told
        used = set((self._folder / "used").read_text().split())
        assert (self.cluster.pull("kept"), pids(self.cluster)[0]) == ([0, 1], first)
        assert_sums_are_right(self.cluster)
        return told, used


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed")
    (folder / "refuser.py").write_text(REFUSER)
    (folder / "gone").write_text("")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    preload = ["refuser", "torch._dynamo", "torch.distributed.fsdp"]
    with nbdist.start(nproc=2, device="cpu", env={"PYTHONPATH": path}, preload=preload) as cluster:
        yield Ranks(cluster, folder)


@pytest.fixture(scope="module")
def names(ranks):
    """Each name is tried with the first feature that uses it."""
    chosen, tried = {}, set()
    for feature in FEATURES:
        told, used = ranks.try_out(feature)
        assert NOTE not in told, told
        chosen[feature] = used - tried
        tried |= used
    return chosen


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.__name__)
def test_a_missing_name_costs_a_feature_with_a_note_and_never_the_ranks(ranks, names, feature):
    for name in sorted({*names[feature], FEATURES[feature]}):
        print(f"Without {name}")
        told, used = ranks.try_out(feature, gone=name)
        assert name in used, "nothing asked for it"
        if name in NEEDED_WITH_OLDEST and version("torch").startswith("2.9."):
            assert NOTE in told, told
        elif name in DISPENSABLE and (feature, name) != (rollback, "_local_tensor"):
            assert NOTE not in told, told
        else:
            assert NOTE in told and f"{name}_gone" in told, told
