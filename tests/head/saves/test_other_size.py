"""A save, loaded where its live objects cannot be rebuilt."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import nbdist

WAYS = Path(__file__).parents[3] / "benchmarks" / "ways_of_training.py"
PRELOAD = [
    "torch._dynamo",
    *(f"torch.distributed.{e}" for e in ("fsdp", "pipelining", "checkpoint")),
]

# Every weight and every number of the optimizer, whole, by its name in the plain model.
LOOKING = """
def whole():
    from torch.distributed.checkpoint import state_dict as dcp
    options = dcp.StateDictOptions(full_state_dict=True)
    weights = dcp.get_model_state_dict(model, options=options)
    if way == "zero":
        optimizer.consolidate_state_dict()
        state = optimizer.state_dict()["state"] if rank == 0 else {}
        state = {list(weights)[i]: each for i, each in state.items()}
    else:
        state = dcp.get_optimizer_state_dict(model, optimizer, options=options)["state"]
    numbers = {f"{name}.{k}": v for name, each in state.items() for k, v in each.items()}
    rates = {"lr": optimizer.param_groups[0]["lr"], "epoch": scheduler.last_epoch}
    return {name: each.tolist() for name, each in (weights | numbers).items()} | rates

def one_step():
    loss_of(model(batch(9, of=0))).backward()
    optimizer.step(), scheduler.step(), optimizer.zero_grad()

def by_tensors():
    net, line = blocks(), mesh(world_size)
    for block in net:
        styles = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, line, styles)
    return net

def checkpointed():
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
    checkpoint_wrapper.apply_activation_checkpointing(
        net := blocks(), check_fn=lambda each: isinstance(each, Block)
    )
    return shard(net, mesh=mesh(world_size))

WAYS["fsdp2"] = lambda: (shard(blocks(), mesh=mesh(world_size)), whole_batch)
WAYS["fsdp2, checkpointed"] = lambda: (checkpointed(), whole_batch)
WAYS["fsdp1, original"] = lambda: (fsdp1(use_orig_params=True), whole_batch)
WAYS["by tensors"] = lambda: (by_tensors(), whole_batch)
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request):
    """Gives a function that makes so many new ones, with a model built in some way."""
    with nbdist.start(nproc=4, device=request.param, share_gpus=True, preload=PRELOAD) as cluster:

        def make(count, way=None, **options):
            cluster.restart(nproc=count, **{"device": request.param, **options})
            if way:
                cluster.run(f"{WAYS.read_text()}\n{LOOKING}\nrecording = []")
                cluster.run(f"build({way!r})")
            return cluster

        yield make


def on_first(cluster, expression):
    cluster.run(f"_ = {expression}")
    return cluster.pull("_", rank=0)


@pytest.mark.parametrize(
    ("saved", "count", "loaded"),
    [
        ("fsdp2", 2, "fsdp2"),
        ("ddp, compiled", 3, "fsdp2, checkpointed"),
        ("hsdp, accumulating", 2, "zero"),
        ("zero", 3, "fsdp1, original"),
        ("tensor parallel", 3, "fsdp1"),
        ("fsdp1", 2, "by tensors"),
        ("fsdp1, original", 1, "ddp"),
    ],
)
def test_models_and_unstepped_optimizers_are_filled_however_they_were_sharded(
    ranks, tmp_path, saved, count, loaded
):
    cluster = ranks(4, saved)
    cluster.run("one_step(); one_step()")
    cluster.save(tmp_path, "model", "optimizer", "scheduler")
    expected = on_first(cluster, "whole()")
    cluster.run("one_step()")
    next_weights = on_first(cluster, "whole()")["1.up.weight"]
    cluster = ranks(count, loaded)
    cluster.run("with torch.no_grad(): model(batch(0))  # FSDP keeps what it has gathered")
    assert "Filled in place: model, optimizer and scheduler." in cluster.load(tmp_path)
    assert on_first(cluster, "whole()") == expected
    assert expected["1.up.weight.step"] == 2
    cluster.run("one_step()")
    found = on_first(cluster, "whole()")["1.up.weight"]
    assert found == [pytest.approx(row, abs=1e-5) for row in next_weights]


def test_empty_ranks_get_the_equal_values_and_are_told_what_to_run(ranks, tmp_path):
    cluster = ranks(3)
    cluster.run(
        "class Net(torch.nn.Linear):\n    def __init__(self): super(Net, self).__init__(3, 5)"
    )
    cells = [
        "# The model\nmodel = torch.nn.parallel.DistributedDataParallel(Net().to(device))",
        "opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)",
    ]
    for each in cells:
        cluster.run(each)
    cluster.run(
        "model(torch.ones(3, device=device)).sum().backward(); opt.step()\n"
        "epoch, table, own = 7, torch.arange(5, device=device), torch.full([2], rank)\n"
        "if rank == 0: first = 1\n"
        "for p in model.parameters(): pass"
    )
    cluster.save(tmp_path)
    weight = on_first(cluster, "model.module.weight.tolist()")
    report = ranks(2).load(tmp_path)
    for part in (
        "it is of 3 ranks, and these are 2",
        "Brought back: Net, epoch, table and first.",
        "Left out: own (it differed between the ranks); p (",
        "(`# The model`) built. Run that cell",
        "Missing: opt, which cell",
        "random states were left out",
    ):
        assert part in report
    cluster.run(
        "assert (epoch, world_size, table.device) == (7, 2, device) and table[4] == 4\n"
        "assert not {'opt', 'model', 'own'} & set(globals()) and ('first' in globals()) != rank"
    )
    for each in cells:
        cluster.run(each)
    cluster.run("model(torch.ones(3, device=device)).sum().backward()")
    assert "Missing" not in cluster.load(tmp_path)
    assert on_first(cluster, "model.module.weight.tolist()") == weight
    cluster.run(
        "assert isinstance(model.module, Net) and model.module.weight.grad is None\n"
        "assert opt.state[model.module.bias]['momentum_buffer'].tolist() == [1] * 5"
    )


SMALL = """
torch.manual_seed({seed})
a = torch.nn.Linear(2, 2).to(device)
b = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)).to(device)
opt, number = torch.optim.Adam(b.parameters()), {seed}
"""


def test_what_does_not_fit_is_refused_before_anything_changes(ranks, tmp_path):
    cluster = ranks(2)
    cluster.run(SMALL.format(seed=0))
    cluster.save(tmp_path)
    cluster = ranks(1)
    for change, message in {
        "b[1] = torch.nn.Linear(2, 3)": r"b.1.weight has the shape .3, 2. here and .2, 2. there",
        "b.append(torch.nn.Linear(2, 2))": "the save has no b.2.weight",
        "del b[1], opt": "no place for b.1.bias",
        "opt = torch.optim.SGD(b.parameters())": "it is SGD here and Adam there",
        "opt = torch.optim.Adam(b[0].parameters())": "no place for 1.bias in its group 0",
        "b[1].weight = b[0].weight; del opt": "one tensor here, and were two there",
    }.items():
        cluster.run(f"{SMALL.format(seed=1)}{change}\nbefore = a.weight.clone()")
        with pytest.raises(nbdist.Error, match=message):
            cluster.load(tmp_path)
        cluster.run("assert number == 1 and torch.equal(before, a.weight)")
    cluster.run(f"{SMALL.format(seed=1)}before = a.weight.clone()")
    file = max(tmp_path.glob("tensors/*.distcp"))
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    with pytest.raises(nbdist.Error, match="does not match its checksum"):
        cluster.load(tmp_path)
    cluster.run("assert number == 1 and torch.equal(before, a.weight)")


MIXED = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
line = init_device_mesh(device.type, (world_size,))
torch.manual_seed({seed})
spread = distribute_tensor(torch.arange(10.0).view(2, 5) + {seed}, line, [Shard(1)])
terms = DTensor.from_local(torch.ones(2, device=device) + {seed}, line, [Partial()])
norm = torch.nn.BatchNorm1d(2); norm.running_mean += rank + {seed}
drifted = torch.nn.Linear(1, 1); drifted.weight.data.fill_(rank + {seed})
stages = torch.nn.ModuleDict({{str(i): torch.nn.Linear(1, 1) for i in range(6)}})
for i in range(6):
    stages[str(i)].bias.data.fill_(i + {seed})
    if i * world_size // 6 != rank: del stages[str(i)]
opt = torch.optim.Adam(stages.parameters(), lr=1 + {seed})
bare = torch.full([2], {seed}.0, requires_grad=True); its = torch.optim.SGD([bare], 1 + {seed})
scaler = torch.amp.GradScaler(device.type, init_scale=4 + {seed})
"""


def test_values_are_merged_only_where_they_are_parts_of_one_whole(ranks, tmp_path):
    cluster = ranks(3)
    cluster.run(MIXED.format(seed=0))
    cluster.save(tmp_path)
    cluster = ranks(2)
    cluster.run(MIXED.format(seed=100))
    report = cluster.load(tmp_path)
    assert "drifted (the ranks had different values of drifted.weight" in report
    assert "terms (terms was a partial sum" in report
    assert "norm (its buffers differed between the ranks, and are rank 0's)" in report
    cluster.run(
        "assert spread.full_tensor().flatten().tolist() == list(range(10))\n"
        "assert terms.to_local()[0] == 101 and drifted.weight == 100 + rank\n"
        "assert not norm.running_mean.any() and scaler.get_scale() == 4\n"
        "assert len(stages) == 3 and all(e.bias == int(i) for i, e in stages.items())\n"
        "assert opt.param_groups[0]['lr'] == its.param_groups[0]['lr'] == 1\n"
        "assert its.param_groups[0]['params'][0] is bare and not bare.any()"
    )


@pytest.mark.skipif(version("torch").startswith("2.9."), reason="this torch has no gloo pipelines")
def test_on_another_torch_each_rank_is_filled_with_its_own(ranks, tmp_path):
    cluster = ranks(4, "1F1B")
    cluster.run("train(2); own = rank; torch.__version__ = '1.0.0'")
    cluster.save(tmp_path)
    look = "_ = [(p.tolist(), e['exp_avg'].tolist()) for p, e in optimizer.state.items()]"
    cluster.run(f"train(1); {look}")
    expected = cluster.pull("_")
    report = ranks(4, "1F1B").load(tmp_path)
    assert "it was made on torch 1.0.0" in report and "Not filled" not in report
    cluster.run(f"assert own == rank; train(1); {look}")
    assert cluster.pull("_") == expected
    assert "different values of model.0." in ranks(2, "1F1B").load(tmp_path)


def test_a_torn_model_replaces_no_save_and_a_fill_mends_it(ranks, tmp_path):
    cluster = ranks(3, "fsdp2")
    cluster.run("train(1)")
    cluster.save(tmp_path)
    cluster = ranks(2, "fsdp2")
    cluster.load(tmp_path)
    expected = on_first(cluster, "whole()")
    with pytest.raises(nbdist.Error, match="cannot be used"):
        cluster.run("whole_batch(0); assert rank; optimizer.step()")
    with pytest.raises(nbdist.Error, match=r"replace a better one: .*torn"):
        cluster.save(tmp_path)
    cluster.load(tmp_path)
    assert on_first(cluster, "whole()") == expected
    cluster.run("train(1)")


@pytest.mark.parametrize("way", ["fsdp2", "tensor parallel"])
def test_as_many_empty_ranks_go_on_bit_for_bit(ranks, tmp_path, way):
    cluster = ranks(4, way)
    cluster.run("train(2)")
    cluster.save(tmp_path)
    expected = on_first(cluster, "train(2), whole()")
    assert "and the random states" in ranks(4).load(tmp_path)
    assert on_first(cluster, "train(2), whole()") == expected


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", ["cuda"], indirect=True)
def test_a_save_from_gpus_fills_a_model_on_the_cpu(ranks, tmp_path):
    cluster = ranks(2, "fsdp2")
    cluster.run("train(2)")
    cluster.save(tmp_path)
    expected = on_first(cluster, "whole()")
    assert "made on cuda, and this is cpu" in ranks(2, "fsdp2", device="cpu").load(tmp_path)
    assert on_first(cluster, "whole()") == expected


UNUSUAL = """
class Counting(torch.optim.SGD):
    def step(self):
        self.state["count"] = self.state.get("count", 0) + 1

class Noting(torch.nn.Linear):
    note = "new"
    def get_extra_state(self): return self.note
    def set_extra_state(self, note): self.note = note

class Hollow(torch.nn.Module):
    def __init__(self): pass

class Broken(torch.optim.lr_scheduler.StepLR):
    def state_dict(self): raise RuntimeError("no state")

class Unready(torch.optim.SGD):
    def __init__(self): pass

import weakref; unready, gone = Unready(), weakref.proxy(set())
torch.manual_seed(0)
nets, hollow = {"a": Noting(2, 2), "b": torch.nn.Linear(2, 2)}, Hollow()
opt = Counting([{"params": e.parameters()} for e in nets.values()], lr=torch.tensor(0.5))
broken, lazy = Broken(opt, 1), torch.nn.LazyLinear(2)
layers = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.Linear(2, 3))
"""


def test_unusual_state_is_filled_or_named(ranks, tmp_path):
    cluster = ranks(2)
    cluster.run(f"{UNUSUAL}opt.step(); nets['a'].note = 'old'; opt.param_groups[1]['lr'] = 0.25")
    cluster.run("layer = layers[0]")
    assert "Only for as many ranks and this torch: broken (RuntimeError" in cluster.save(tmp_path)
    cluster = ranks(1)
    cluster.run(f"{UNUSUAL}layer = layers[1]")
    report = cluster.load(tmp_path)
    assert "Filled in place: layers, nets['a'], nets['b'] and opt." in report
    assert "lazy (it has a lazy tensor" in report and "layer (layer.weight and layers.1" in report
    cluster.run(
        "assert opt.state['count'] == 1 and nets['a'].note == 'old' and layer is layers[1]\n"
        "assert [float(e['lr']) for e in opt.param_groups] == [0.5, 0.25]"
    )


LINKED = """
import types

class Net(torch.nn.Linear):
    def __init__(self, cfg):
        super().__init__(2, 2, device=device)
        self.cfg, self.calls = cfg, 0
        self.register_buffer("count", torch.zeros(1, device=device))

class Average:
    def __init__(self, model):
        self.model, self.steps, self.world_size, self.own = model, 0, world_size, rank
        self.shadow, self.losses = [torch.zeros(2, device=device)], []

cfg, rate, parts = types.SimpleNamespace(k=0), torch.tensor(0.5), 12 // world_size
net = Net(cfg)
model, count, live = torch.nn.parallel.DistributedDataParallel(net), net.count, net.state_dict()
opt = torch.optim.SGD(model.parameters(), lr=rate)
group, ema = opt.param_groups[0], Average(model)
"""


def test_a_fill_keeps_links_fills_the_users_objects_and_names_what_differs(ranks, tmp_path):
    cluster = ranks(3)
    cluster.run(
        f"{LINKED}cfg.k = net.calls = ema.steps = 4; rate /= 2; count += 5; ema.shadow[0] += 6\n"
        "ema.losses.append(1.5); ema.best = 2; net.bias.requires_grad_(False); model.eval();"
    )
    cluster.save(tmp_path)
    cluster = ranks(2)
    cluster.run(LINKED)
    report = cluster.load(tmp_path)
    assert "parts 6 → 4" in report and "ema.steps 0 → 4" in report
    assert "in no state_dict: bias.requires_grad, its train or eval mode, calls" in report
    assert "ema.own (the ranks had different values" in report
    cluster.run(
        "assert net.cfg is cfg and cfg.k == 4 and count is net.count and count == 5\n"
        "assert opt.param_groups[0] is group and group['lr'] is rate and rate == 0.25\n"
        "assert live['weight'].data_ptr() == net.weight.data_ptr() and ema.model is model\n"
        "assert (ema.steps, ema.losses, ema.best, ema.world_size) == (4, [1.5], 2, 2)\n"
        "assert ema.shadow[0].tolist() == [6, 6]"
    )


def test_a_layout_that_a_load_replaces_is_named_with_a_way_to_fill_it(ranks, tmp_path):
    cluster = ranks(2, "by tensors")
    cluster.run("one_step()")
    cluster.save(tmp_path)
    expected = on_first(cluster, "whole()")
    cluster.run("build('fsdp2', tidy=False)")
    assert "model (it has the saved layout now" in cluster.load(tmp_path)
    cluster.run("build('fsdp2', tidy=False)")
    assert "Filled in place: model." in cluster.load(tmp_path, "model")
    assert "Filled in place" in cluster.load(tmp_path, "optimizer", "scheduler")
    assert on_first(cluster, "whole()") == expected


def test_a_function_in_an_optimizers_state_brings_no_variables_along(cluster, tmp_path):
    build = """
def scaled(x): return x * scale
torch.manual_seed(0); net = torch.nn.Linear(1, 1)
sgd = torch.optim.SGD([{"params": net.parameters(), "rule": scaled}])
"""
    cluster.run(f"{build}scale = 2")
    cluster.save(tmp_path, "net", "sgd")
    cluster.restart(nproc=2)
    cluster.run(f"{build}scale = 5")
    assert "Filled in place: net and sgd" in cluster.load(tmp_path)
    cluster.run("assert scale == sgd.param_groups[0]['rule'](1) == 5")


SHARING = """
import collections, warnings, numpy as np
from torch.distributed.fsdp import fully_shard
warnings.filterwarnings("ignore", "The given NumPy array is not writable")

class Trainer:
    def __init__(self, model):
        self.model, self.at, self.log = model, 0, open("/dev/null")
        self.data, self.total = torch.arange(8.0, device=device), torch.tensor(0)
        self.batches = [torch.full([2], float(i), device=device) for i in range(4)]
        self.mapped = torch.from_numpy(np.load({file!r}, mmap_mode={mode!r}))
        self.step()
    def step(self):
        self.pair = self.data[self.at : self.at + 2], self.data[self.at :][:1]
        self.batch = self.again = self.batches[self.at // 2]
        self.at += 2

model = torch.nn.Linear(1, 2, bias=False, device=device); model.weight.data.fill_(1)
model = {wrap}(model)
trainer, best, live = Trainer(model), model.state_dict(), model.state_dict()
whole = lambda each: getattr(each, "full_tensor", lambda: each)().flatten().tolist()
"""


@pytest.mark.parametrize(("wrap", "mode"), [("", "r"), ("fully_shard", "r+")])
def test_tensors_that_share_memory_only_here_each_get_their_own(ranks, tmp_path, wrap, mode):
    np.save(file := tmp_path / "data.npy", np.arange(3.0))
    build, cluster = SHARING.format(file=str(file), mode=mode, wrap=wrap), ranks(2)
    cluster.run(
        f"{build}trainer.step(); trainer.total = trainer.total + 1.5\n"
        "trainer.mapped = trainer.mapped + 1; best = {'weight': best['weight'] + 1}\n"
        "with torch.no_grad(): model.weight += 2"
    )
    assert "only fills it: trainer" in cluster.save(tmp_path / "run")
    ranks(1).run(build)
    report = cluster.load(tmp_path / "run")
    assert "best['weight'] (it no longer shares memory with model)" in report
    assert "Not filled" not in report
    cluster.run(
        "assert whole(model.weight) == [3, 3] and whole(best['weight']) == [2, 2]\n"
        "with torch.no_grad(): model.weight += 1\n"
        "assert whole(live['weight']) == [4, 4] and whole(best['weight']) == [2, 2]\n"
        "assert trainer.data.tolist() == list(range(8)) and trainer.total == 1.5\n"
        "assert [e.tolist() for e in trainer.pair] == [[2, 3], [2]]\n"
        "assert [e[0] for e in trainer.batches] == [0, 1, 2, 3]\n"
        "assert trainer.batch[0] == trainer.again[0] == 1\n"
        "assert trainer.mapped.tolist() == [1, 2, 3]"
    )
    assert np.load(file).tolist() == [0, 1, 2]


def test_a_fill_brings_plain_values_of_any_kind_and_names_the_other_data(ranks, tmp_path):
    build = """
import collections, random, types, numpy as np
run = types.SimpleNamespace(model=torch.nn.Linear(1, 1), best=float("inf"), rng=random.Random())
run.by_step, run.recent = collections.defaultdict(float), collections.deque(maxlen=2)
run.counts, run.losses, run.half = np.zeros(2), [], torch.zeros(1, dtype=torch.half)
run.cfg, cfg = {"accum": 8 // world_size}, types.SimpleNamespace(batch=[16 // world_size])
torch.nn.init.zeros_(run.model.weight), torch.nn.init.zeros_(run.model.bias)
"""
    (cluster := ranks(2)).run(
        f"{build}run.best = np.mean([0.25]); run.by_step.update(dict.fromkeys(range(200), 1.0))\n"
        "run.recent.append(3); run.losses += [0.5] * 70_000; run.half = torch.ones(1)"
    )
    cluster.save(tmp_path)
    ranks(1).run(f"{build}table = run.by_step")
    report = cluster.load(tmp_path)
    assert "and so not as saved: run.rng, run.counts and run.losses." in report
    assert "run.cfg['accum'] 8 → 4" in report and "cfg.batch[0] 16 → 8" in report
    assert "run.half (it was converted from torch.float32 to torch.float16)" in report
    cluster.run(
        "assert run.best == 0.25 and run.by_step is table and sum(table.values()) == 200\n"
        "assert list(run.recent) == [3] and run.half == 1"
    )


@pytest.mark.parametrize("count", [3, 200], ids=["walked", "too many to walk"])
def test_a_fill_writes_no_saved_batch_into_another(ranks, tmp_path, count):
    build = f"""
import types; torch.manual_seed(0)
run = types.SimpleNamespace(model=torch.nn.Linear(1, 1), slow={{"lr": 1}}, fast={{"lr": 2}})
run.batches = [{{"x": torch.tensor([i], device=device)}} for i in range({count})]
run.batch, run.x, run.pace = run.batches[0], run.batches[1]["x"], run.slow
"""
    cluster = ranks(2)
    cluster.run(f"{build}run.batch = run.batches[2]; run.x = run.batch['x']; run.pace = run.fast")
    cluster.save(tmp_path)
    ranks(1).run(build)
    unfilled = cluster.load(tmp_path).partition("Not filled")[2].splitlines()[0]
    assert "run.batch['x']" in unfilled and "run.pace" in unfilled
    cluster.run(
        f"assert [e['x'] for e in run.batches] == list(range({count}))\n"
        "assert run.x == 2 and run.slow == {'lr': 1}"
    )


def test_a_fill_keeps_the_links_that_the_save_had_and_no_others(ranks, tmp_path):
    build = """
import collections, copy, dataclasses, enum, types, numpy as np
Phase, Slim = enum.Enum("Phase", "WARM MAIN"), dataclasses.make_dataclass("Slim", "n", slots=True)
Slim.__module__ = "__main__"; torch.manual_seed(0)
t = types.SimpleNamespace(model=torch.nn.Linear(1, 1), phase=Phase.WARM, slim=Slim(0))
t.history, t.stages = collections.defaultdict(list), [{"lr": 1}, {"lr": 2}]
t.losses, t.stage, t.cfg = t.history["loss"], t.stages[0], {"optim": {"lr": 1}}
t.optim, t.best, t.queue = t.cfg["optim"], t.model.state_dict(), [torch.ones(1), torch.ones(1)]
t.twice = [{}] * 2
t.odds, t.array = torch.from_numpy(np.ones(2)), np.arange(4.0)
t.sampler, t.cut = torch.utils.data.WeightedRandomSampler(t.odds, 1), torch.from_numpy(t.array[:2])
"""
    cluster = ranks(2)
    cluster.run(
        f"{build}t.losses.append(1); t.stage = t.stages[1]; t.optim['lr'] = 3; t.odds[0] = 9\n"
        "t.best = copy.deepcopy(t.best); t.phase = Phase.MAIN; t.queue.pop(); t.cut = t.cut + 2\n"
        "t.twice[0]['new'] = [1]"
    )
    cluster.save(tmp_path, "t")
    ranks(1).run(build)
    report = cluster.load(tmp_path)
    assert "not as saved: t.phase, t.slim and t.array." in report and "Not filled" not in report
    assert "t.queue (what the save lacks of it has stayed)" in report
    cluster.run(
        "assert t.history['loss'] is t.losses == [1] and t.cfg['optim'] is t.optim == {'lr': 3}\n"
        "assert (t.stage, t.stages) == ({'lr': 2}, [{'lr': 1}, {'lr': 2}])\n"
        "assert t.twice == [{'new': [1]}] * 2\n"
        "assert t.sampler.weights[0] == 9 and t.cut[0] == 2 and t.array[0] == 0\n"
        "assert t.best['bias'] == t.model.bias and Phase.WARM.value == 1\n"
        "assert t.best['bias'].data_ptr() != t.model.bias.data_ptr()"
    )


def test_a_death_that_was_made_good_does_not_cost_what_only_the_first_rank_has(ranks, tmp_path):
    cluster = ranks(2)
    with pytest.raises(nbdist.Error):
        cluster.run("if rank == 1: __import__('os')._exit(1)")
    cluster.run("step = 1\nif rank == 0: history = [1]")
    cluster.save(folder := tmp_path / "run")
    ranks(2).load(folder)
    assert "Left out" not in cluster.save(tmp_path / "again")
    ranks(3).load(folder)
    assert cluster.pull("history", rank=0) == [1]
