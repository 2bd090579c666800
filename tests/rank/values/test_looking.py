"""show, peek and eval on real ranks."""

import os
import re
import signal

import pytest
from hanging import assert_sums_are_right, pids
from live_kernel import wait_until

import nbdist

SET_UP = """
import os, random, threading, time, weakref
import numpy as np
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
line = init_device_mesh(device.type, (4,))
full = torch.arange(48.0, device=device).view(8, 6)
rows = distribute_tensor(full, mesh, [Shard(0), Replicate()])
x = torch.ones(2000, device=device)
x[1000] = float("nan") if rank == 1 else 1

def net(layers=2):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8)) for _ in range(layers))
    model = nn.Sequential()
    model.layers = nn.Sequential(*blocks)
    return model.to(device)

def parallel():
    model = net()
    for block in model.layers:
        parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])

def one_step(model, optimizer):
    loss = model(torch.randn(2, 8, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item() + random.random() + np.random.rand()

def random_states():
    on_gpu = torch.cuda.get_rng_state().tolist() if device.type == "cuda" else None
    return random.getstate(), np.random.get_state()[1:3][1], torch.get_rng_state().tolist(), on_gpu

def until(path):
    while not os.path.exists(path):
        time.sleep(0.01)
"""


@pytest.fixture(scope="module", params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def four(request):
    name = "warm_gpu_cluster" if request.param == "nccl" else "warm_cluster"
    cluster = request.getfixturevalue(name)
    cluster.restart(nproc=4, backend="auto")
    cluster.run(SET_UP, show="none")
    yield cluster
    cluster.restart(nproc=3)


on_gloo = pytest.mark.parametrize("four", ["gloo"], indirect=True)


def row(shown, start):
    """The cells of the first row that starts so."""
    line = next(each for each in str(shown).splitlines() if each.startswith(f"{start}  "))
    return re.split(r"  +", line)


def slices(shown):
    return dict(
        re.findall(r"^ranks? ([\d,-]+)  +(\[.*?\](?: empty)?|not in the mesh)", str(shown), re.M)
    )


def test_show_folds_ranks_by_value_and_not_by_text(four):
    shown = four.show("x")
    assert "NaN on rank 1." in str(shown)
    assert row(shown, "ranks 0,2-3")[5:] == ["8 kB", "1", "1", "1", "44.721", "0"]
    assert row(shown, "rank 1")[-1] == "1"
    swapped = str(four.show("full.flatten().roll(rank // 2)"))
    assert "ranks 0-1" in swapped and "ranks 2-3" in swapped and "differ" in swapped
    nested = four.show("{'a': [np.arange(3), x], 'step': 7}", ranks="0-1")
    assert "NaN on rank 1, in ['a'][1]." in str(nested)
    assert sorted(nested.summaries) == [0, 1]
    assert row(four.show("[rank // 4, 'b']"), "ranks 0-3") == ["ranks 0-3", "list", "[0, 'b']"]


def test_show_says_which_rank_holds_which_slice(four):
    shown = four.show("rows")
    assert "(8, 6), with placements Shard(0), Replicate() on mesh (dp=2, tp=2)" in str(shown)
    assert slices(shown) == {"0-1": "[0:4, 0:6]", "2-3": "[4:8, 0:6]"}
    assert ">ranks 2-3<" in shown.svg() and ">[4:8, 0:6]<" in shown.svg()
    uneven = four.show("distribute_tensor(full[0, :5], line, [Shard(0)])")
    assert slices(uneven) == {"0": "[0:2]", "1": "[2:4]", "2": "[4:5]", "3": "[5:5] empty"}
    partial = four.show("DTensor.from_local(full, mesh, [Partial(), Shard(1)])")
    assert slices(partial) == {"0,2": "[0:8, 0:6]", "1,3": "[0:8, 6:12]"}
    assert "yet to be reduced" in str(partial)
    assert slices(four.show("rows.sum()")) == {"0-1": "[]", "2-3": "[]"}
    wrong = four.show("DTensor.from_local(full, line, [Shard(0)], shape=full.shape, stride=(6, 1))")
    assert "should have shape (2, 6)" in str(wrong)
    four.run("part = DTensor.from_local(full, DeviceMesh(device.type, [0, 1]), [Shard(0)])")
    assert slices(four.show("part"))["2-3"] == "not in the mesh"

    four.run("weight = parallel().layers[0][0].weight")
    strided = slices(four.show("weight"))
    is_right = (
        f"torch.equal(weight.to_local(), eval('net().layers[0][0].weight' + {strided}[str(rank)]))"
    )
    assert strided["1"] == "[8:12, 0:8]" and four.eval(is_right) == [True] * 4


@pytest.mark.parametrize(
    ("build", "optimizer", "placement"),
    [
        ("parallel()", "torch.optim.Adam(", "Shard(0), Shard(1) on (dp=2, tp=2)"),
        (
            "FullyShardedDataParallel(net(), device_id=device)",
            "torch.optim.Adam(",
            "flat shard (FSDP1)",
        ),
        (
            "nn.parallel.DistributedDataParallel(net())",
            "ZeroRedundancyOptimizer(optimizer_class=torch.optim.Adam, ",
            "replicated (DDP)",
        ),
    ],
    ids=["fsdp2 over tp", "fsdp1", "zero"],
)
def test_show_gives_a_models_placements_and_bytes(four, build, optimizer, placement):
    four.run(
        f"model = {build}\nopt = {optimizer}params=model.parameters())\none_step(model, opt)",
        show="none",
    )
    held = four.eval(
        "sum(getattr(t, '_local_tensor', t).nbytes for p in model.parameters() "
        "for t in (p, p.grad, *getattr(opt, 'optim', opt).state.get(p, {}).values()))"
    )
    for name in ("model", "opt"):
        shown = four.show(name)
        assert row(shown, "layers.1.1.weight")[1:4] == ["(8, 16)", "float32", placement]
        assert [shown.summaries[rank].nbytes for rank in range(4)] == held
        assert "differ" not in str(shown) and "NaN on" not in str(shown)


@on_gloo
def test_show_folds_layers_and_names_those_with_nan(four):
    four.run(
        "deep = net(40)\n"
        "for block in deep.layers[7:9] if rank == 2 else (): block[1].bias.data[0] = float('nan')\n"
        "stage = nn.ModuleDict({str(i): deep.layers[i] for i in range(rank * 10, rank * 10 + 10)})"
    )
    shown = four.show("deep")
    assert row(shown, "layers.0-39.0.weight")[1:4] == ["(16, 8)", "float32", "local"]
    assert "NaN on rank 2, in layers.7-8.1.bias." in str(shown)
    assert "differ between ranks (ranks 0-1,3; rank 2)" in str(shown)
    stages = four.show("stage")
    assert row(stages, "rank 3")[3] == "30-39" and "differ" not in str(stages)


@on_gloo
def test_show_puts_errors_beside_values_and_all_stays_text(four):
    four.run(
        "class Odd:\n"
        "    __slots__ = ()\n"
        "    def __repr__(self):\n"
        "        return ['<script>\\x1b[31m', 'y' * 10**7, None][rank]"
    )
    shown = four.show("Odd() if rank < 3 else {}['<img src=x>']")
    assert shown.errors == {3: "KeyError: '<img src=x>'"}
    assert row(shown, "rank 0")[-1] == r"<script>\x1b[31m"
    assert row(shown, "rank 2")[-1] == "<its repr raised TypeError>"
    assert len(str(shown)) < 2000 and not re.search("<script|<img", shown.html())


def test_looking_binds_no_name_and_moves_no_random_state(four):
    four.run("n = 2\nbefore = random_states()\n'last value'", show="none")
    draws = "torch.rand(2, device=device), torch.rand(2), random.random(), np.random.rand()"
    expression = f"[(n := n + i, new := 1, {draws}) for i in range(n)]"
    assert not four.show(expression).errors
    assert [len(each) for each in four.eval(expression)] == [2] * 4
    checks = "n, _, 'new' in globals(), random_states() == before"
    assert four.eval(checks) == [(2, "last value", False, True)] * 4


def test_show_may_communicate_and_gets_a_verdict_if_that_hangs(four):
    assert four.show("rows.full_tensor()").summaries[3].mean == 23.5
    with pytest.raises(nbdist.RankError) as caught:
        four.show("1 / (rank - 1), dist.all_reduce(full.clone())")
    assert "all_reduce" in str(caught.value) and "[rank 1] ZeroDivisionError" in str(caught.value)
    assert_sums_are_right(four)


def test_eval_gives_values_by_rank_and_asks_others_only_if_it_needs_them(four):
    four.run("calls = []")
    assert four.eval("calls.append(rank) or rank * 2", rank=2) == 4
    assert four.eval("calls") == [[], [], [2], []]
    assert four.eval("calls.append(7) or rows.full_tensor().sum().item()", rank=1) == 1128
    assert four.eval("calls.append(8) or rows * 2", rank=3)[7, 5] == 94
    assert four.eval("calls") == [[7, 8], [7, 8], [2, 7, 8], [7, 8]]
    with pytest.raises(nbdist.RankError, match=r"^\[rank 2\] ZeroDivisionError"):
        four.eval("1 / 0", rank=2)
    with pytest.raises(nbdist.RankError, match=r"\[rank 1\] ZeroDivisionError") as caught:
        four.eval("1 / (rank - 1)")
    assert caught.value.ranks == (1,) and "contextlib" not in caught.value.report
    with pytest.raises(nbdist.OptionError, match="only ranks 0-3"):
        four.eval("x", rank=4)


TRAIN = """
def train(is_over):
    global model, opt
    random.seed(0), np.random.seed(0)
    model = parallel()
    opt, losses, over = torch.optim.Adam(model.parameters()), [], torch.zeros(1, device=device)
    while not over:
        losses.append(one_step(model, opt))
        dist.all_reduce(over.fill_(is_over(len(losses))))
    return losses
"""
REFUSED = {
    "collective": [
        "dist.all_reduce(full.clone())",
        "dist.group.WORLD.allreduce([full.clone()])",
        "dist.isend(full, (rank + 1) % 4)",
        "dist.new_group([0, 1])",
        "dist.monitored_barrier()",
        "rows.full_tensor()",
        "rows @ rows.T @ rows.softmax(0)",
        "model(torch.ones(2, 8, device=device))",
        "opt.step()",
        "type('Talks', (), {'__slots__': (), '__repr__': lambda _: dist.barrier()})()",
    ],
    "has not waited": ["unawaited", "unawaited + 1"],
    "in place": ["over.add_(1)", "rows.zero_()"],
    "random numbers": ["random.random()", "np.random.rand()", "torch.manual_seed(1)"],
}


def test_peek_sees_locals_during_training_and_changes_none_of_its_results(four, tmp_path):
    gate = tmp_path / "gate"
    four.run(f"{TRAIN}\nunawaited = rows.redistribute(mesh, [Replicate()] * 2, async_op=True)")
    job = four.run(f"peeked = train(lambda _: os.path.exists('{gate}'))", background=True)
    try:
        wait_until(lambda: not four.peek("losses[1]").errors)
        shown = four.peek("[each for each in losses if each != losses[0]] and over")
        assert row(shown, "ranks 0-3")[1:3] == ["Tensor", "(1,)"]
        assert "losses is a local variable of train." in str(shown)
        wait_until(lambda: not four.peek("loss").errors)  # it exists during a part of each step
        assert row(four.peek("model"), "layers.1.1.weight")[1] == "(8, 16)"
        assert not four.peek("torch.rand(9), torch.randn(9, device=device), str(x)").errors
        for reason, expressions in REFUSED.items():
            for expression in expressions:
                errors = four.peek(expression).errors
                assert [reason in each for each in errors.values()] == [True] * 4, expression
        assert not job.done
    finally:
        gate.touch()
        four.wait()
    four.run("assert train(lambda steps: steps == len(peeked)) == peeked; unawaited += 1")


def test_peek_keeps_no_local_alive_and_reads_no_freed_memory(four, tmp_path):
    gate = tmp_path / "gate"
    cell = f"""
def loop():
    big = torch.ones(2**23 if device.type == "cpu" else 9, device=device)
    batch, storage = full.clone(), big.untyped_storage()
    alive = weakref.ref(batch)
    while not os.path.exists('{gate}'):
        storage.resize_(0), time.sleep(0.002), storage.resize_(big.nbytes)
        time.sleep(random.random() ** 3 / 5)
    del batch
    assert alive() is None
if rank == 0: loop()
"""
    four.run(cell, background=True)
    outcomes = set()

    def has_seen_both():
        errors = four.peek("big.sum(), big[:2].cpu().numpy(), batch", ranks=[0]).errors
        outcomes.add(re.sub(".*(freed).*|NameError.*", r"\1", errors.get(0, "read"), flags=re.S))
        return outcomes >= {"freed", "read"} and next(tries) > 10

    tries = iter(range(10**6))
    try:
        wait_until(has_seen_both)
    finally:
        gate.touch()
        four.wait()
    assert outcomes <= {"", "freed", "read"}


@on_gloo
def test_peek_names_silent_ranks_and_ends_an_endless_expression(four):
    four.run("def endless():\n    while rank == 0: pass\n    return rank")
    stopped = pids(four)[3]
    os.kill(stopped, signal.SIGSTOP)
    try:
        shown = four.peek("endless()")
    finally:
        os.kill(stopped, signal.SIGCONT)
    assert "[rank 3] There was no answer" in str(shown)
    assert "[rank 0] There was no value after" in str(shown)
    assert row(shown, "rank 2") == ["rank 2", "int", "2"]
    helpers = "sum(each.name == 'nbdist-cuda' for each in threading.enumerate())"
    wait_until(lambda: four.eval(helpers) == [0] * 4)


def test_peek_answers_during_a_hang_and_the_heal_follows(four, tmp_path):
    gate = tmp_path / "gate"
    assert_sums_are_right(four)
    cell = f"""
total = full.clone()
if rank == 3:
    until('{gate}')
else:
    work = dist.all_reduce(total, async_op=True)
    if device.type == "cuda": work.wait()
    is_waiting = True
    work.wait(), total.sum().item()
"""
    four.run(cell, background=True)
    try:
        wait_until(lambda: not four.peek("is_waiting", ranks="0-2").errors)
        shown = four.peek("total")
        assert shown.summaries[3].mean == 23.5 and shown.summaries[0].shape == (8, 6)
        is_on_gpu = shown.summaries[0].device != "cpu"
        assert sorted(shown.errors) == [0, 1, 2] * is_on_gpu
        assert ("[ranks 0-2] The GPU has not finished" in str(shown)) == is_on_gpu
    finally:
        gate.touch()
    with pytest.raises(nbdist.RankError, match="all_reduce"):
        four.wait()
    assert_sums_are_right(four)
    assert not four.peek("full").errors


DROP_GRADIENTS = """
small = net(4)
while not os.path.exists({stop!r}):
    for _ in range(20):
        for p in small.parameters():
            p.grad = torch.ones_like(p)
        small.zero_grad()
"""


def test_peek_reads_gradients_while_the_cell_drops_them(four, tmp_path):
    """torch frees a gradient before it forgets it, and lets other threads run in between."""
    stop = tmp_path / "stop"
    job = four.run(DROP_GRADIENTS.format(stop=str(stop)), ranks=0, background=True)
    try:
        wait_until(lambda: not four.peek("small", ranks=0).errors)
        for expression in ["small", "[p.grad for p in small.parameters()]"] * 15:
            assert not four.peek(expression, ranks=0).errors
    finally:
        stop.touch()
    job.wait()


def test_an_expression_has_the_cells_default_device(four):
    four.run("torch.set_default_device('meta')")
    try:
        assert four.eval("torch.ones(1).is_meta") == [True] * 4
        assert four.show("torch.ones(1)").summaries[0].device == "meta"
        assert four.show("x").summaries[1].nans == 1
    finally:
        four.run("torch.set_default_device(None)")


def test_a_thread_with_its_own_generator_leaves_the_cells_random_numbers_alone(four):
    """Peek relies on that. Simulated GPUs draw with the CPU's kernels, and must keep to it too."""
    four.run("""
import threading
def draw():
    torch.manual_seed(0)
    return [torch.rand(2000, device=each).sum().item() for each in ("cpu", device) * 300]
def draw_beside(done, generator):
    while not done.is_set():
        torch.randn(20000, device=device, generator=generator)
undisturbed, done = draw(), threading.Event()
beside = threading.Thread(target=draw_beside, args=(done, torch.Generator(device)))
beside.start()
try:
    assert draw() == undisturbed
finally:
    done.set()
    beside.join()
del beside, done
""")
