"""What a snapshot keeps, on a rank that lives on and on one that is replaced."""

import os
import re
from pathlib import Path

import psutil
import pytest

import nbdist

KILL = "import os\nif rank == 1: os.kill(os.getpid(), 9)"

SHARING = """
import collections, dataclasses, enum, functools, os.path, random, weakref, xml.dom.minidom
import numpy as np
from random import random as draw
from os import environ

flat = torch.arange(12.0)
window, bits = flat[2:8].view(2, 3).t(), flat.view(torch.int32)
as_array = flat.numpy()[1:]
big = np.zeros(20_000); row = big[5:9]; from_array = torch.from_numpy(big)
small = np.zeros(4); corner = small[2:]
one = two = [rank]
holder = {"list": one}

class Kind(enum.Enum):
    A = 1

@dataclasses.dataclass
class Config:
    kind: Kind
    sizes: list = dataclasses.field(default_factory=list)

class Options(dict):
    __getattr__ = dict.__getitem__

class Attributes(dict):
    def __init__(self): self.__dict__ = self

class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
        self.b.weight = self.a.weight
        self.normed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(3, 3))
    @functools.cached_property
    def width(self): return 3
    def forward(self, x): return self.normed(self.b(self.a(x))) * scale

def counter():
    count = 0
    def up():
        nonlocal count
        count += 1
    return up, lambda: count

scale, seen = 2, []
up, read = counter()
config, options, attributes = Config(Kind.A), Options(lr=1), Attributes()
attributes.lr = 1
net = Tied(); reference = weakref.ref(net)
handle = net.a.bias.register_hook(lambda gradient: seen.append("hook"))
optimizer = torch.optim.Adam(net.parameters())
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
loss = net(torch.ones(3)).sum(); loss.backward()
numbers = iter([1, 2, 3]); next(numbers)
sparse, compiled = torch.eye(2).to_sparse(), torch.compile(lambda x: x * scale, backend="eager")
with open(os.devnull) as closed: pass
dist, __private = "a distance", compiled(torch.ones(1))
"""
STILL_SHARING = """
assert "later" not in globals() and scale == 2 and dist == "a distance" and device.type == "cpu"
flat += 1; big += 1; small += 1
assert window.tolist() == [[3, 6], [4, 7], [5, 8]] and bits[0] == flat[:1].view(torch.int32)
assert as_array[0] == 2 and row[0] == from_array[0] == corner[0] == 1
assert one is two is holder["list"] and one == [rank]
assert isinstance(config, Config) and config.kind is Kind.A and dataclasses.asdict(config)
attributes["lr"] = 3
assert options.lr == 1 and attributes.lr == 3 and environ is os.environ and xml.dom.minidom
assert net.a.weight is net.b.weight is optimizer.param_groups[0]["params"][0]
assert reference() is net and scheduler.optimizer is optimizer and net.width == 3
assert net.a.bias.grad is not None and not loss.requires_grad
up(); assert read() == 1 and __private == 2
net(torch.ones(3)).sum().backward(); handle.remove(); net(torch.ones(3)).sum().backward()
assert seen == ["hook"] * 2
optimizer.step(); scheduler.step()
assert next(numbers) == 2 and sparse.to_dense()[1, 1] == 1 and closed.closed
scale = 5; assert compiled(torch.ones(1)) == 5
random.seed(1); first = draw(); random.seed(1); assert first == random.random()
"""


def kill_rank_1(cluster):
    with pytest.raises(nbdist.RankError, match="Rank 1 was killed"):
        cluster.run(KILL)


@pytest.mark.everyday
def test_what_was_shared_is_shared_again_and_later_names_are_gone(cluster):
    cluster.run(SHARING)
    assert re.fullmatch(r"Snapshot of \d+ variables on 3 ranks: .*", cluster.snapshot())
    cluster.run("later = 1; flat.zero_(); one.clear(); up(); del net; scale = device = 0")
    kill_rank_1(cluster)
    for _ in range(2):  # the snapshot stays
        report = cluster.rollback()
        assert "Missing" not in report and "Left" not in report
        assert cluster.run(STILL_SHARING).stderr == [""] * 3


def test_random_states_and_switches_come_back(cluster):
    draw = "print(random.random(), np.random.rand(), torch.rand(1).item(), own.get_state().sum())"
    switches = "print(torch.get_default_dtype(), torch.get_float32_matmul_precision())"
    cluster.run("import random, numpy as np; own = torch.Generator(); np.random.seed(rank)")
    cluster.run(
        "torch.set_default_dtype(torch.float64); torch.set_float32_matmul_precision('high')"
    )
    cluster.snapshot()
    first = cluster.run(f"{draw}; {switches}").stdout
    assert len(set(first)) == 3 and first[0].endswith("torch.float64 high\n")
    cluster.run("torch.set_default_dtype(torch.float32); own.manual_seed(5);")
    kill_rank_1(cluster)
    cluster.rollback()
    assert cluster.run(f"{draw}; {switches}").stdout == first


def test_what_cannot_be_kept_is_named_and_left_as_it_is(cluster, tmp_path):
    cluster.run(f"""
import concurrent.futures, os, tempfile
log, batches = open({str(tmp_path)!r} + f"/{{rank}}", "w"), (i for i in range(9))
folder = tempfile.TemporaryDirectory(dir={str(tmp_path)!r})
pool = concurrent.futures.ThreadPoolExecutor()
class Trainer: pass
net, trainer = torch.nn.Linear(2, 2), Trainer()
trainer.net, trainer.log, trainer.pool, trainer.step = net, log, pool, 0
""")
    report = cluster.snapshot()
    assert "log (an open file), batches (a live iterator), folder (a TemporaryDirectory)" in report
    assert "replaced: trainer (an open file and a ThreadPoolExecutor)." in report
    cluster.run("next(batches); trainer.step = 5; log.write('a');")
    kill_rank_1(cluster)
    report = cluster.rollback()
    assert re.search(r"Left as it is on ranks 0,2: log \(it was an open file\), batches", report)
    assert re.search(r"Missing on rank 1, .*log .*trainer \(it held an open file", report)
    kept = """
assert trainer.net is net and trainer.log is log and trainer.pool is pool and trainer.step == 0
assert next(batches) == 1 and log.tell() == 1 and os.path.isdir(folder.name)
"""
    cluster.run(kept, ranks=[0, 2])
    assert cluster.run("print(net.in_features, 'trainer' in dir())", ranks=1).stdout == [
        "2 False\n"
    ]


LINKS = """
import sys, tempfile, pathlib
sys.path.insert(0, folder)
from own_module import TABLE, look_up
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

class Odd(Exception):
    def __init__(self, a, b): super().__init__(a + b)

class Restored:
    def __setstate__(self, state): vars(self).update(state, checked=is_fine(Restored))
restored = Restored(); restored.x = 1
def is_fine(kind): return pathlib.Path(folder).is_dir()

TABLE["key"], odd = 2, Odd(1, 2)
net = torch.nn.Linear(2, 1, bias=False)
net.register_forward_hook(lambda *call: call[2] * 0 + 1)
row, shadows = net.weight[0], {id(each): 5 for each in net.parameters()}
generator = torch.Generator(); loader = torch.utils.data.DataLoader([1], generator=generator)
state = PowerSGDState(group := dist.new_group())
"""
STILL_LINKED = """
import own_module
assert TABLE is own_module.TABLE and look_up() == 2 and odd.args == (3,)
assert not hasattr(Odd, "more")
for _ in range(9): net.register_forward_hook(lambda *call: None)
assert net(torch.ones(2)) == 1 and shadows[id(net.weight)] == 5 and loader.generator is generator
row.sum().backward(); assert net.weight.grad.tolist() == [[1, 1]]
assert state.process_group is group and restored.checked
"""


@pytest.mark.parametrize("way", ["rollback", "load"])
def test_links_that_pickle_would_cut_are_kept(cluster, tmp_path, way):
    (tmp_path / "own_module.py").write_text("TABLE = {}\ndef look_up(): return TABLE['key']")
    cluster.run(f"folder = {str(tmp_path)!r}\n{LINKS}")
    keep, back, *where = {
        "rollback": (cluster.snapshot, cluster.rollback),
        "load": (cluster.save, cluster.load, tmp_path / "save"),
    }[way]
    assert "\n" not in keep(*where)
    cluster.run("TABLE['key'] = 3; Odd.more = 1; torch.set_grad_enabled(False);")
    kill_rank_1(cluster)
    back(*where)
    cluster.run(STILL_LINKED)


def test_what_a_copy_would_break_stays_and_is_named(cluster):
    cluster.run("""
class Scratch:
    def __del__(self): ended.append(self)
scratch, ended, net = Scratch(), [], torch.nn.Linear(1, 1)
nodes = [net.bias.expand(1).grad_fn.next_functions[0][0]]
nodes[0].register_hook(lambda *_: ended.append("hook"));
""")
    report = cluster.snapshot()
    assert "scratch (a Scratch)" in report and "net (a parameter that cannot be copied)" in report
    assert "net (in part: it holds a parameter" in cluster.rollback()
    cluster.run("net(torch.ones(1)).backward(); assert ended == ['hook']")


def test_gradients_that_ddp_was_accumulating_are_summed_bit_for_bit(cluster):
    cluster.run("""
torch.manual_seed(rank)
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(9, 9), gradient_as_bucket_view=True)
def backward(): net(torch.randn(9)).square().sum().backward()
for _ in range(3): backward(); net.zero_grad()
with net.no_sync(): backward()
""")
    cluster.snapshot()
    unbroken = cluster.run(finish := "backward(); print(net.module.weight.grad.tolist())").stdout
    cluster.rollback()
    assert cluster.run(finish).stdout == unbroken


def test_a_snapshot_says_when_it_replaces_one_from_before_a_restart(cluster, capsys):
    cluster.run("work = 1")
    cluster.snapshot()
    cluster.restart()
    cluster.snapshot()
    assert "from before the restart, which also had work." in capsys.readouterr().err


def test_a_large_variable_is_not_gone_through_again_for_each_that_holds_it(cluster):
    cluster.run("""
import os
class Row:
    def __getstate__(self): os.environ["PICKLED"] = os.environ.get("PICKLED", "") + "x"
rows = [Row(), torch.ones(1), *([each] for each in range(999))]
globals().update({f"split_{n}": torch.utils.data.Subset(rows, [n]) for n in range(20)})
""")
    cluster.snapshot()
    cluster.rollback()
    cluster.run("assert os.environ['PICKLED'] == 'xx' and split_1[0] is rows[1]")


def test_a_mapped_file_is_not_copied(cluster, tmp_path):
    file = str(tmp_path / "tokens")
    with open(file, "wb") as tokens:
        tokens.write(bytes(range(9)))
        tokens.truncate(2**40)
    cluster.run(f"import numpy as np; data = np.memmap({file!r}, mode='r'); part = data[3:5]")
    assert " kB." in cluster.snapshot()
    kill_rank_1(cluster)
    cluster.rollback()
    assert cluster.run("print(len(data), part)").stdout == [f"{2**40} [3 4]\n"] * 3


def test_a_replaced_rank_quotes_the_cell_of_a_function_that_came_back(cluster):
    cluster.run("def broken():\n    raise ValueError('from the first cell')")
    cluster.snapshot()
    cluster.restart()
    cluster.run("another = 'first cell'")
    cluster.rollback()
    with pytest.raises(nbdist.RankError) as caught:
        cluster.run("broken()")
    assert "raise ValueError('from the first cell')" in caught.value.report


def test_a_rollback_replaces_a_rank_that_died_between_cells_and_cancels_open_receives(cluster):
    cluster.run("import os; x = torch.ones(2) * rank")
    cluster.snapshot()
    cluster.run("if rank == 0: work = dist.irecv(x, 2)")
    assert "that were open are cancelled" in cluster.rollback()
    cluster.run("if rank == 1: import threading; threading.Timer(0.1, os._exit, [3]).start()")
    while cluster.status().ranks[1].state != "dead":
        pass
    assert "Rank 1 was replaced." in (report := cluster.rollback()) and "empty" not in report
    assert cluster.run("dist.all_reduce(x); print(x[0].item())").stdout == ["3.0\n"] * 3


def test_a_new_snapshot_does_not_cost_the_only_copy_of_a_lost_ranks_variables(cluster, tmp_path):
    cluster.run("own, config = rank, 1")
    cluster.snapshot()
    cluster.save(tmp_path / "small", "config")
    kill_rank_1(cluster)
    cluster.load(tmp_path / "small")
    for attempt in (cluster.snapshot, lambda: cluster.run("own = 7", atomic=True)):
        with pytest.raises(nbdist.RankError, match="Only the earlier snapshot has what was lost"):
            attempt()
    cluster.rollback()
    assert cluster.pull("own") == [0, 1, 2]
    cluster.snapshot()
    assert "frees" in cluster.snapshot(drop=True)
    with pytest.raises(nbdist.ClusterError, match="There is no snapshot"):
        cluster.rollback()


def held_by_the_agent(cluster):
    agent = psutil.Process(cluster.status().ranks[0].pid).parent().parent().pid
    files = Path(f"/proc/{agent}/fd").iterdir()
    return [each.stat().st_size for each in files if "nbdist-snapshot" in os.readlink(each)]


def test_one_that_does_not_fit_is_refused_before_any_copy_and_the_earlier_one_is_kept(cluster):
    cluster.run("x = 1")
    cluster.snapshot()
    before = held_by_the_agent(cluster)
    # Memory that is never touched is never taken. Each rank's would fit, but not all three.
    size = psutil.virtual_memory().available // 2
    cluster.run(f"x = torch.empty({size}, dtype=torch.uint8)")
    with pytest.raises(nbdist.ClusterError, match=r"(?s)needs .* free.*The earlier one is kept"):
        cluster.snapshot()
    assert held_by_the_agent(cluster) == before and len(before) == 3
    cluster.rollback()
    assert cluster.pull("x") == [1, 1, 1]


def test_a_death_during_a_snapshot_leaves_the_earlier_one(cluster):
    cluster.run("""
import os
class Fatal:
    def __reduce__(self): return os._exit(1) if rank == 2 else (int, ())
x = 1
""")
    cluster.snapshot()
    cluster.run("x = Fatal()")
    with pytest.raises(nbdist.RankError, match=r"No snapshot was taken. The earlier one is kept"):
        cluster.snapshot()
    cluster.rollback()
    assert cluster.pull("x") == [1, 1, 1]


def test_a_snapshot_of_another_number_of_ranks_is_refused(cluster):
    cluster.snapshot()
    cluster.restart(nproc=2)
    with pytest.raises(nbdist.ClusterError, match="is of 3 ranks, and there are 2 ranks now"):
        cluster.rollback()


def test_a_later_push_still_brings_a_functions_globals_up_to_date(kernel):
    kernel.run("rate = 0.5\ndef scaled(x): return rate * x\n%nbdist push scaled\n%nbdist snapshot")
    kernel.run("%nbdist rollback\nrate = 0.25\n%nbdist push scaled")
    kernel.run("%%distributed\nassert scaled(4) == 1")


VIEWS = "flat = torch.zeros(1000); a, b, apart = flat[:4], flat[2:6], torch.zeros(9000)[:1]"
TOGETHER = "a += 1; assert b.tolist() == [1, 1, 0, 0] and flat.sum() == 4"


def test_push_pull_and_refill_keep_tensors_together_that_share_a_storage(cluster):
    cluster.run(VIEWS)
    for names in (("flat", "a", "b"), ("a", "b", "flat")):
        pulled = dict(zip(names, cluster.pull(*names, rank=0), strict=True))
        cluster.push(pulled)
        exec(TOGETHER, pulled)
        cluster.run(f"{TOGETHER}\n{VIEWS}")
    a, b, apart = cluster.pull("a", "b", "apart", rank=0)
    a += 1
    assert b[0] == 1 and apart.untyped_storage().nbytes() == 4
    kill_rank_1(cluster)
    cluster.refill()
    cluster.run(TOGETHER)


def test_a_storage_outlives_its_old_tensor_that_is_collected_during_the_rollback(cluster):
    cluster.run(
        "import gc\n"
        "class Collects:\n"
        "    def __reduce__(self): return gc.collect, ()\n"
        "both = [Collects(), torch.ones(1000)]"
    )
    cluster.snapshot()
    try:
        cluster.run("gc.disable(); both.append(both); del both")
        cluster.rollback()
    finally:
        cluster.run("import gc; gc.enable()")
    cluster.run("assert both[1].sum() == 1000")
