"""A save, loaded into as many ranks."""

import re
import signal
import subprocess
import sys

import pytest

import nbdist

TRAINING = """
import random
from torch.distributed.fsdp import fully_shard

class Net(torch.nn.Sequential):
    def __init__(self):
        layers = torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Dropout(0.3)
        super().__init__(*layers, torch.nn.Linear(7, 7), torch.nn.Linear(7, 7))
        self[4].weight = self[3].weight

def train(steps):
    losses = []
    for _ in range(steps):
        loss = model(torch.randn(8, 5) * random.random()).square().mean()
        loss.backward()
        opt.step(), sched.step(), opt.zero_grad()
        losses.append(loss.item())
    return losses

torch.manual_seed(0)
net = Net()
model = {wrap}(net)
opt = torch.optim.AdamW(model.parameters(), lr=0.1)
sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: 0.9**step)
torch.manual_seed(rank)
own, same, settings = torch.full([3], float(rank)), torch.arange(4.0), dict(width=7)
_ = train(2)
"""
DDP, FSDP2 = "torch.nn.parallel.DistributedDataParallel", "fully_shard"


@pytest.fixture(scope="module")
def preloaded():
    preload = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint"]
    with nbdist.start(nproc=3, device="cpu", preload=preload) as cluster:
        yield cluster


@pytest.fixture
def ranks(preloaded):
    preloaded.restart(nproc=3, backend="auto")
    return preloaded


def values(cluster, expression):
    cluster.run(f"_ = {expression}")
    return cluster.pull("_")


@pytest.mark.parametrize("wrap", [DDP, FSDP2], ids=["ddp", "fsdp2"])
def test_training_goes_on_bit_for_bit_in_empty_ranks(ranks, tmp_path, wrap):
    ranks.run(TRAINING.format(wrap=wrap))
    assert "Left out" not in ranks.save(tmp_path)
    unbroken = values(ranks, "train(3)")
    ranks.restart()
    assert "and the random states" in ranks.load(tmp_path)
    assert values(ranks, "train(3)") == unbroken
    ranks.run("assert net[3].weight is net[4].weight and own[0] == rank and isinstance(net, Net)")


def test_a_killed_rank_gets_its_shards_back_and_cannot_spoil_the_save(ranks, tmp_path):
    ranks.run(TRAINING.format(wrap=FSDP2))
    ranks.save(tmp_path)
    unbroken = values(ranks, "train(2)")
    with pytest.raises(nbdist.Error):
        ranks.run(f"import os\nif rank == 1: os.kill(os.getpid(), {signal.SIGKILL:d})")
    with pytest.raises(nbdist.Error, match=r"replace a better one: .*lost on the replaced rank 1"):
        ranks.save(tmp_path)
    ranks.run("spare = torch.optim.SGD(model.parameters())", ranks=[0, 2])
    assert "Make spare again" in ranks.load(tmp_path)
    assert values(ranks, "train(2)") == unbroken
    ranks.save(tmp_path)
    ranks.restart()
    with pytest.raises(nbdist.Error, match="the ranks are empty"):
        ranks.save(tmp_path)


SCRIPT = """
import sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
sys.modules["nbdist"] = None
for folder in sys.argv[1:]:
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 7), nn.Linear(7, 7)
    )
    model[4].weight = model[3].weight
    opt = torch.optim.AdamW(model.parameters())
    state = dict(zip(["model", "opt"], get_state_dict(model, opt)))
    dcp.load(state, checkpoint_id=f"{folder}/tensors")
    dcp_to_torch_save(f"{folder}/tensors", f"{folder}/all.pt")
    every = torch.load(f"{folder}/all.pt")
    assert torch.equal(every["model.0.weight"], model[0].weight)
    assert torch.equal(every["net.0.weight"], model[0].weight)
    assert torch.equal(state["opt"]["state"]["0.weight"]["exp_avg"], every["average"])
    assert torch.equal(every["weight"], model[0].weight) and every["settings"] == {"width": 7}
    assert abs(state["opt"]["param_groups"][0]["lr"] - 0.081) < 1e-9
    assert "own" not in every and every["own@rank2"].tolist() == [2, 2, 2]
    assert every["same"].tolist() == [0, 1, 2, 3]
    assert torch.equal(every["model.1.running_mean"], every["model.1.running_mean@rank0"])
"""


def test_a_script_reads_the_tensors_without_nbdist(ranks, tmp_path):
    for wrap in (DDP, FSDP2):
        ranks.run(TRAINING.format(wrap=wrap))
        ranks.run(
            "weight, average = (e.full_tensor() if hasattr(e, 'full_tensor') else e.clone() "
            "for e in (net[0].weight.detach(), opt.state[net[0].weight]['exp_avg']))"
        )
        ranks.save(tmp_path / wrap)
    script = [sys.executable, "-c", SCRIPT, tmp_path / DDP, tmp_path / FSDP2]
    ran = subprocess.run(script, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_no_byte_is_written_twice_and_the_ranks_share_the_work(ranks, tmp_path):
    ranks.run(
        "torch.manual_seed(0)\n"
        "net = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(6)))\n"
        f"model, state, row = {DDP}(net), net.state_dict(), net[0].weight.detach()[3]"
    )
    ranks.save(tmp_path)
    sizes = [each.stat().st_size / 2**20 for each in tmp_path.glob("tensors/*.distcp")]
    assert len(sizes) == 3 and all(2 < each < 2.1 for each in sizes)


ODD_TENSORS = """
torch.manual_seed(rank)
large = torch.randn(2100, 4100).t()
odd = dict(
    half=torch.randn(9000).bfloat16(), flags=torch.rand(5) > 0.5, empty=torch.empty(0, 3),
    scalar=torch.tensor(rank), complex=torch.randn(3, dtype=torch.cfloat), column=large[:, 5],
    wide=torch.ones(1).expand(4, 4), sparse=torch.eye(3).to_sparse(),
    last=torch.randn(2, 3, 40, 50).to(memory_format=torch.channels_last),
)
"""


def test_tensors_of_any_layout_come_back_and_still_share_memory_without_a_group(ranks, tmp_path):
    ranks.restart(backend="none")
    ranks.run(ODD_TENSORS)
    ranks.save(tmp_path)
    ranks.restart()
    ranks.load(tmp_path)
    ranks.run(f"loaded, whole = odd, large\n{ODD_TENSORS}")
    ranks.run(
        "torch.testing.assert_close(loaded, odd, rtol=0, atol=0, check_stride=True)\n"
        "assert torch.equal(whole, large) and whole.zero_() is whole and not loaded['column'].any()"
    )


def test_only_the_named_variables_are_saved_or_loaded(ranks, tmp_path):
    ranks.run("a, b, c = rank, 2, 3; log = open('/dev/null')")
    with pytest.raises(nbdist.Error, match="No rank has a variable named d"):
        ranks.save(tmp_path / "no", "a", "d")
    with pytest.raises(nbdist.Error, match=r"Cannot save log \(an open file\)"):
        ranks.save(tmp_path / "no", "log")
    assert not (tmp_path / "no").exists()
    ranks.save(tmp_path, "a", "b")
    ranks.run("a = b = c = None; state = torch.manual_seed(5).get_state()")
    with pytest.raises(nbdist.Error, match=r"has no variable c\.\nIt has a and b"):
        ranks.load(tmp_path, "c")
    ranks.load(tmp_path, "a")
    ranks.run(
        "assert (a, b, c) == (rank, None, None) and torch.equal(state, torch.get_rng_state())"
    )


def test_a_model_loaded_by_itself_stays_with_its_optimizer(ranks, tmp_path):
    ranks.run(TRAINING.format(wrap=DDP))
    ranks.save(tmp_path)
    ranks.run("before, mean = net[0].weight.clone(), net[1].running_mean.clone(); _ = train(2)")
    assert "Filled in place: model." in ranks.load(tmp_path, "model")
    ranks.run(
        "assert opt.param_groups[0]['params'][0] is model.module[0].weight\n"
        "assert torch.equal(before, net[0].weight) and torch.equal(mean, net[1].running_mean)"
    )
    ranks.restart()
    assert "Load them together" in ranks.load(tmp_path, "opt")


def test_what_holds_an_open_file_is_named_and_its_models_are_filled(ranks, tmp_path):
    build = (
        "class Trainer: pass\n"
        "trainer = Trainer(); trainer.log = open('/dev/null')\n"
        "trainer.net = torch.nn.Linear(2, 2); opt = torch.optim.SGD(trainer.net.parameters())"
    )
    ranks.run(build)
    assert "trainer (it holds an open file)" in ranks.save(tmp_path)
    saved = values(ranks, "trainer.net.weight.tolist()")
    ranks.restart()
    assert "Missing: trainer.net, which cell" in ranks.load(tmp_path)
    ranks.run(build)
    assert "Filled in place: opt and trainer.net" in ranks.load(tmp_path)
    assert values(ranks, "trainer.net.weight.tolist()") == saved
    ranks.run("assert opt.param_groups[0]['params'][0] is trainer.net.weight")


def test_a_variable_that_one_rank_cannot_rebuild_changes_on_none(ranks, tmp_path):
    ranks.run(
        "class Fragile:\n"
        "    def __reduce__(self): return int, ('x' if rank == 1 else '7',)\n"
        "fragile, other = Fragile(), 1"
    )
    ranks.save(tmp_path)
    ranks.run("fragile = other = 0")
    assert "fragile (ValueError: invalid literal" in ranks.load(tmp_path)
    assert values(ranks, "fragile, other") == [(0, 1)] * 3


def test_any_damaged_file_is_refused_and_changes_nothing(ranks, tmp_path):
    ranks.run("x, n = torch.full([9000], float(rank)), 1")
    ranks.save(tmp_path)
    ranks.run("x = n = None")
    files = [each for each in tmp_path.rglob("*") if each.is_file()]
    assert len(files) == 10
    for file in files:
        whole = file.read_bytes()
        flipped = (
            whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
            for at in (1, len(whole) // 2, len(whole) - 2)
        )
        for content in (*flipped, whole[:-9], None):
            file.unlink() if content is None else file.write_bytes(content)
            with pytest.raises(nbdist.Error, match=f"is damaged: .*{file.name}"):
                ranks.load(tmp_path)
        file.write_bytes(whole)
    assert values(ranks, "x, n") == [(None, None)] * 3
    ranks.load(tmp_path)
    assert values(ranks, "x[0].item()") == [0, 1, 2]


def listing(folder):
    return sorted(map(str, folder.rglob("*")))


# Stands in for a fault in the middle of rank 1's writing or reading.
AT_A_RECORD = """
import os, signal, time
from nbdist.rank.saves import progress
def _trap(count, add=progress.add):
    add(count)
    if any(each.endswith(".distcp") for each in map(os.path.realpath, _open())):
        progress.add = add
        {fault}
_open = lambda: [f"/proc/self/fd/{{e}}" for e in os.listdir("/proc/self/fd")]
if rank == 1: progress.add = _trap
"""


def test_a_rank_that_dies_as_it_writes_leaves_the_earlier_save(ranks, tmp_path):
    ranks.run("x = torch.full([9000], float(rank))")
    ranks.save(tmp_path)
    before = listing(tmp_path)
    ranks.run("x += 10\n" + AT_A_RECORD.format(fault="os.kill(os.getpid(), signal.SIGKILL)"))
    with pytest.raises(nbdist.Error, match="The earlier save is as it was"):
        ranks.save(tmp_path, "x")
    assert listing(tmp_path) == before
    ranks.load(tmp_path)
    assert values(ranks, "x[0].item()") == [0, 1, 2]


@pytest.mark.parametrize("verb", ["save", "load"])
def test_both_show_progress_and_an_interrupt_changes_nothing(kernel, tmp_path, verb):
    kernel.run("%%distributed\nx = torch.full([9000], float(rank))")
    kernel.run(f"%nbdist save {tmp_path}")
    before = listing(tmp_path)
    kernel.run("%%distributed\nx += 10\n" + AT_A_RECORD.format(fault="time.sleep(600)"))
    cell = kernel.begin(f"%nbdist {verb} {tmp_path} x")
    kernel.follow(cell, lambda _: re.search(rf"ing .*{tmp_path}: \d+% of", str(cell.messages)))
    kernel.interrupt()
    assert "Nothing was" in kernel.finish(cell).error
    assert listing(tmp_path) == before
    kernel.run("%%distributed\nassert x[0] == 10 + rank")
    kernel.run(f"%nbdist load {tmp_path}")
    kernel.run("%%distributed\nassert x[0] == rank")


def test_a_full_disk_is_named_and_leaves_the_earlier_save(ranks, tmp_path):
    ranks.run("x = torch.full([9000], float(rank))")
    ranks.save(tmp_path)
    before = listing(tmp_path)
    ranks.run(
        "x = torch.randn(2**16)\n"
        "from nbdist.rank.saves import records\n"
        "if rank == 2: records.open = lambda *_: open('/dev/full', 'wb')"
    )
    with pytest.raises(nbdist.Error, match=r"No space left on device. \(On rank 2.\)\nMake room"):
        ranks.save(tmp_path)
    assert listing(tmp_path) == before
    ranks.load(tmp_path)
    assert values(ranks, "x[0].item()") == [0, 1, 2]


def test_a_folder_that_the_nodes_do_not_share_is_refused(ranks, tmp_path):
    ranks.run("x = 1")
    # A path that means another folder to a process with another working folder.
    ranks.run(f"import os; os.chdir({str(tmp_path)!r} if rank == 1 else '/')")
    folder = f"/proc/self/cwd{tmp_path}/save"
    with pytest.raises(nbdist.Error, match=r"(?s)not the same folder on .* that all nodes share"):
        ranks.save(folder)
    assert listing(tmp_path / "save") == []


def test_a_save_says_what_the_earlier_one_had_and_keeps_that_if_it_was_a_model(ranks, tmp_path):
    ranks.run("model, step, note = torch.nn.Linear(1, 1), 1, ''")
    ranks.save(folder := tmp_path / "run")
    assert "also had note, and has been replaced" in ranks.save(folder, "model", "step")
    assert f"also had model, and is now in {folder}.1" in ranks.save(folder, "step")
    assert "earlier" not in ranks.save(folder, "step")
    ranks.restart()
    ranks.load(f"{folder}.1")
    ranks.run("assert model.in_features == 1")


def test_a_loaded_object_of_a_class_that_has_been_redefined_is_named(ranks, tmp_path):
    ranks.run("class Net(torch.nn.Linear): pass\nmodel = Net(1, 1)")
    ranks.save(tmp_path)
    ranks.run("class Net(torch.nn.Linear): pass")
    assert "model (it has the saved class Net" in ranks.load(tmp_path, "model")
    assert "Note" not in ranks.load(tmp_path)


def test_a_refused_load_leaves_the_classes_as_they_were(ranks, tmp_path):
    ranks.run("class Config: rate = 1\nconfig, net = Config(), torch.nn.Linear(1, 1)")
    ranks.save(tmp_path)
    ranks.run(
        "Config.rate = 2; net = torch.nn.Linear(1, 2); opt = torch.optim.SGD(net.parameters())"
    )
    with pytest.raises(nbdist.Error, match="does not fit net"):
        ranks.load(tmp_path)
    ranks.run("assert Config.rate == config.rate == 2")


def test_a_tensor_that_a_thread_keeps_writing_does_not_damage_the_save(ranks, tmp_path):
    ranks.run(
        "import threading; busy, step = torch.full([2**21], rank / 4), 5\n"
        "def spin():\n"
        "    while step: busy.add_(1)\n"
        "(thread := threading.Thread(target=spin)).start()"
    )
    ranks.save(tmp_path, "busy", "step")
    ranks.run("step = 0; thread.join()")
    ranks.load(tmp_path)
    assert values(ranks, "step") == [5] * 3


def test_a_save_of_a_few_values_stands_in_for_no_whole_one(ranks, tmp_path):
    ranks.run("a = b = 1")
    ranks.save(tmp_path / "all")
    ranks.save(tmp_path / "one", "a")
    assert "random states" not in ranks.load(tmp_path / "one")
    with pytest.raises(nbdist.Error, match=r"all takes all ranks back .*one brings back what was"):
        ranks.run("if rank == 1: __import__('os')._exit(1)")


def test_a_load_by_name_leaves_the_other_classes_and_modules_as_they_are(ranks, tmp_path):
    (tmp_path / "rates.py").write_text("TABLE = {'lr': 1}")
    ranks.run(
        f"import sys; sys.path.append({str(tmp_path)!r}); import rates; from rates import TABLE\n"
        "class Net: scale = 1\n"
        "net, run = Net(), {'table': TABLE, 'seen': [1]}; net.seen = run['seen']"
    )
    ranks.save(folder := tmp_path / "run")
    ranks.run("TABLE['lr'] = Net.scale = Net.extra = 2; run['seen'] = []")
    ranks.load(folder, "run")
    ranks.run(
        "assert TABLE is rates.TABLE and TABLE['lr'] == Net.scale == Net.extra == 2\n"
        "assert run == {'table': {'lr': 1}, 'seen': [1]}"
    )
    ranks.load(folder)
    ranks.run("assert TABLE is rates.TABLE is run['table'] and TABLE['lr'] == Net.scale == 1")
