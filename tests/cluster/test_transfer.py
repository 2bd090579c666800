import contextlib
import os
import threading
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import nbdist
from nbdist.display.current_view import redirected
from nbdist.display.views import View

DTYPES = [
    getattr(torch, name)
    for name in [
        "bool",
        "uint8",
        "uint16",
        "int64",
        "float16",
        "bfloat16",
        "float64",
        "complex64",
        "float8_e4m3fn",
    ]
]


def test_tensors_of_any_dtype_go_there_and_back(cluster):
    sent = [torch.arange(6).reshape(2, 3).to(dtype) for dtype in DTYPES]
    cluster.push(tensors=sent)
    for tensors in cluster.pull("tensors"):
        assert [each.dtype for each in tensors] == DTYPES
        assert [each.tolist() for each in tensors] == [each.tolist() for each in sent]


def test_every_kind_of_tensor_keeps_its_values(cluster):
    base = torch.arange(12.0).reshape(3, 4)
    kinds = {
        "transposed": base.T,
        "row": base[1],
        "expanded": torch.ones(1).expand(4),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(2.5),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "loss": torch.ones(2, requires_grad=True).sum(),
        "parameter": torch.nn.Parameter(base),
        "sparse": base.to_sparse(),
    }
    cluster.push(kinds=kinds)
    for name, back in cluster.pull("kinds", rank=2).items():
        sent = kinds[name]
        assert (type(back), back.layout, back.requires_grad) == (
            type(sent),
            sent.layout,
            sent.requires_grad,
        )
        assert torch.equal(back.to_dense(), sent.to_dense()), name


def test_shared_memory_stays_shared_and_a_small_view_travels_alone(cluster):
    base = torch.zeros(1000)
    cluster.push(pair=(base, base.view(10, 100)), piece=torch.zeros(1000)[:2])
    cluster.run("pair[0].add_(1); y = pair[1].sum().item(), piece.untyped_storage().nbytes()")
    assert cluster.pull("y", rank=0) == (1000, 8)


@pytest.fixture(params=["same machine", "another machine"])
def either_way(request, cluster):
    if request.param == "another machine":  # where the kernel's /proc entry is something else
        cluster.run("import os; os.readlink = lambda path: '/dev/null'")
    return cluster


def test_large_values_arrive_whole_and_writable(either_way):
    cluster = either_way
    array = np.random.default_rng(0).random(5_000_000)
    many = [torch.full((300_000,), float(i)) for i in range(9)]
    cluster.push(array=array, many=many)
    cluster.run("array += rank")
    arrays, manies = cluster.pull("array", "many")
    assert all(np.array_equal(arrays[rank], array + rank) for rank in range(3))
    assert all(torch.equal(back, sent) for back, sent in zip(manies[2], many, strict=True))
    assert arrays[0].flags.writeable
    cluster.run("many[-1].resize_(400_000)")


def test_what_cannot_be_pushed_is_named_and_nothing_changes(cluster):
    cluster.push(y=1)
    with pytest.raises(nbdist.TransferError, match=r"lock \(lock\) cannot be copied"):
        cluster.push(y=2, lock=threading.Lock())
    assert cluster.pull("y") == [1, 1, 1]


def test_a_name_that_a_rank_lacks_is_reported_with_that_rank(cluster):
    cluster.run("if rank != 1: only = rank")
    with pytest.raises(nbdist.TransferError, match=r"rank 1\. There is no variable only"):
        cluster.pull("only")
    assert cluster.pull("only", rank=2) == 2
    with pytest.raises(nbdist.OptionError, match="only ranks 0-2"):
        cluster.pull("only", rank=3)


def test_what_cannot_be_pulled_or_rebuilt_gives_a_short_error(cluster):
    cluster.run(
        "numbers = (i for i in range(3))\n"
        "class Fragile:\n"
        "    def __reduce__(self): return int, ('x',)\n"
        "fragile = Fragile()"
    )
    with pytest.raises(nbdist.TransferError, match=r"ranks 0-2\. numbers \(generator\) cannot"):
        cluster.pull("numbers")
    with pytest.raises(nbdist.TransferError, match="fragile arrived but cannot be rebuilt"):
        cluster.pull("fragile")
    assert cluster.pull("rank") == [0, 1, 2]


def test_an_instance_of_a_cells_class_and_a_state_dict_can_be_pulled(cluster):
    cluster.run(
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return torch.relu(super().forward(x)) + 1\n"
        "net = Net(3, 2)\n"
        "state, y = net.state_dict(), net(torch.ones(3))"
    )
    net, state, y = cluster.pull("net", "state", "y", rank=1)
    assert type(net).__name__ == "Net"
    assert torch.equal(net(torch.ones(3)), y)
    assert list(state) == ["weight", "bias"]
    assert torch.equal(state["weight"], net.weight)


def test_names_that_travel_together_keep_what_they_share(cluster):
    model = torch.nn.Linear(2, 1)
    cluster.push(model=model, holder={"w": model.weight})
    cluster.run("assert holder['w'] is model.weight")
    model, holder = cluster.pull("model", "holder", rank=1)
    assert holder["w"] is model.weight


def test_a_class_that_comes_home_stays_as_it_was(cluster):
    cluster.run("k = 1\nclass Own:\n    def get(self): return k, rank\nown = Own()")
    cluster.push(back=cluster.pull("own", rank=0))
    cluster.run("k = 2\ngot = own.get(), back.get()")
    assert cluster.pull("got") == [((2, rank), (2, rank)) for rank in range(3)]

    class Local:
        def get(self): ...

    method = Local.get
    cluster.push(local=Local())
    assert type(cluster.pull("local", rank=0)) is Local
    assert Local.get is method


def test_a_pushed_function_follows_the_ranks_variables(kernel):
    def shown(code):
        return kernel.run(f"%%distributed --ranks 1\nprint({code})").text

    kernel.run("rate, log = 1, []\ndef helper(): return 'old'")
    kernel.run(
        "def g():\n    log.append(rank)\n    return rate, helper(), len(log)\n%nbdist push g"
    )
    assert "(1, 'old', 1)" in shown("g()")
    kernel.run("rate = 5\n%nbdist push rate")
    assert "(5, 'old', 2)" in shown("g()")
    kernel.run("%%distributed\nrate = 7")
    kernel.run("def helper(): return 'new'\n%nbdist push g")
    assert "(7, 'new', 3) [1, 1, 1]" in shown("g(), log")
    kernel.run("del rate, log, helper, g")


SHARDED = """
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
def sharded(ranks, rows):
    mesh = DeviceMesh(device.type, ranks)
    return distribute_tensor(torch.arange(2.0 * rows).view(rows, 2), mesh, [Shard(0)])
state = {"uneven": sharded(list(range(world_size)), 7), "rank": rank}
"""


def test_a_dtensor_is_pulled_whole(cluster):
    cluster.run(SHARDED + "pair = sharded([0, 1], 4)")
    whole = torch.arange(14.0).view(7, 2)
    states = [*cluster.pull("state"), cluster.pull("state", rank=1)]
    assert [state["rank"] for state in states] == [0, 1, 2, 1]
    for state in states:
        assert type(state["uneven"]) is torch.Tensor
        assert torch.equal(state["uneven"], whole)
    assert torch.equal(cluster.pull("pair", rank=0), whole[:4])
    with pytest.raises(nbdist.TransferError, match="pair holds a DTensor whose mesh leaves"):
        cluster.pull("pair", rank=2)


class Watching(View):
    def __init__(self):
        super().__init__()
        self.said = []

    def say(self, status):
        self.said.append(status)

    def show_live(self): ...

    def show_record(self): ...


def open_paths(pid):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(link)


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


def test_a_large_push_shows_progress_and_is_never_held_whole_on_its_way(either_way):
    array = np.ones(96 * 2**20, np.uint8)
    agent = psutil.Process(either_way.status().ranks[0].pid).parent().parent()
    relays = [agent.pid, agent.ppid()]
    before = sum(map(peak_bytes, relays))
    view = Watching()
    tracemalloc.start()
    try:
        with redirected(view):
            either_way.push(array=array)
        grown = tracemalloc.get_traced_memory()[1] + sum(map(peak_bytes, relays)) - before
    finally:
        tracemalloc.stop()
    assert grown < array.nbytes
    assert {"Pushing: 0%", "Pushing: 33%", "Pushing: 67%"} <= set(view.said)
    for pid in (os.getpid(), either_way.status().ranks[0].pid):
        assert not [path for path in open_paths(pid) if "memfd:nbdist" in path]
    either_way.run("assert array.all()")


def test_what_is_too_large_is_refused_before_it_is_read(cluster, tmp_path):
    size = 17 * 2**30
    sparse = np.asarray(np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=size))
    for huge in (sparse, torch.from_numpy(sparse)):
        with pytest.raises(nbdist.TransferError, match=r"huge is too large: .* 16 GiB"):
            cluster.push(huge=huge)
    cluster.run(f"huge = torch.from_file('{tmp_path}/sparse', True, {size}, dtype=torch.uint8)")
    with pytest.raises(nbdist.TransferError, match="huge is too large"):
        cluster.pull("huge", rank=0)


def test_what_the_memory_cannot_hold_is_refused(cluster, monkeypatch):
    scarce = SimpleNamespace(available=20 * 2**20)
    array = np.ones(2**20)  # 8 MiB
    cluster.push(array=array, scarce=scarce)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    with pytest.raises(nbdist.TransferError, match="one rank's with --rank"):
        cluster.pull("array")
    assert cluster.pull("array", rank=0).all()
    cluster.run("import psutil; psutil.virtual_memory = lambda: scarce")
    with pytest.raises(nbdist.TransferError, match="Each rank gets a copy"):
        cluster.push(array=array)


@pytest.mark.gpu
def test_gpu_tensors_come_to_the_cpu():
    with nbdist.start(nproc=2, device="cuda", share_gpus=True) as cluster:
        cluster.run(SHARDED + "large = torch.full((2**21,), rank, device=device)")
        large, state = cluster.pull("large", "state", rank=1)
        assert torch.equal(large, torch.ones(2**21, dtype=torch.int64))
        assert torch.equal(state["uneven"], torch.arange(14.0).view(7, 2))
