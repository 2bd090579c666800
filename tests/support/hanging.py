"""What the tests of hangs share."""

import re

import pytest

import nbdist
from nbdist.display.terminal_view import TerminalView
from nbdist.options.cell import CellOptions

HEALED = "The process groups were rebuilt. Your variables are intact."

# An optimizer imports torch._dynamo, which takes seconds on every new rank.
PRELOAD = ["torch._dynamo", "torch.distributed.fsdp"]

# No variable and no subgroup of an earlier test is left.
READY = """
from nbdist.rank.c10d import torch_private
for group in torch_private.groups()[::-1]:
    if group is not dist.group.WORLD: dist.destroy_process_group(group)
for name in set(get_ipython().run_line_magic("who_ls", "")):
    if name not in "torch dist rank local_rank world_size device name".split(): del globals()[name]
import os, sys, time
x = torch.ones(4, device=device)
"""

# NCCL waits on the host when it first uses a group or a route, and later only on the GPU.
CONNECT = """
def connect(*groups):
    for group in groups:
        members = dist.get_process_group_ranks(group) if group != -100 else []
        if members: dist.all_reduce(torch.ones(1, device=device), group=group)
        for source, target in ((a, b) for a in members for b in members if a != b):
            if rank == source: dist.send(torch.ones(1, device=device), target, group)
            if rank == target: dist.recv(torch.ones(1, device=device), source, group)
"""

FSDP = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh(device.type, (world_size,))

def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(3))).to(device)
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)
"""

TRAINING = """
from torch.nn.parallel import DistributedDataParallel as DDP

def build(**options):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 300), torch.nn.Tanh(), torch.nn.Linear(300, 300)]
    net = torch.nn.Sequential(*layers, torch.nn.Linear(300, 1)).to(device)
    model = DDP(net, bucket_cap_mb=0.01, **options)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)

def loss_of(model, step):
    data = torch.randn(4, 16, generator=torch.Generator().manual_seed(step * 100 + rank))
    return model(data.to(device)).square().mean()

def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()

def weights(model):
    parts = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([part.detach().flatten() for part in parts])

def assert_replicas_equal(model):
    mine = weights(model)
    first = mine.clone()
    dist.broadcast(first, 0)
    assert mine.equal(first)
"""


def pids(cluster):
    return [rank.pid for rank in cluster.status().ranks]


def failure(cluster, code, **options):
    """The message of a cell that must fail, and not by running into the time limit."""
    with pytest.raises(nbdist.RankError) as caught:
        cluster.run(code, **{"timeout": 99, **options})
    assert "timeout" in options or "Timed out" not in str(caught.value)
    return str(caught.value)


def assert_sums_are_right(cluster):
    cluster.run(
        "total = torch.full((1000,), 10.0**rank, device=device)\n"
        "dist.all_reduce(total)\n"
        "assert (total == int('1' * world_size)).all(), total",
        timeout=99,
    )


class Releasing(TerminalView):
    """Lets the slow rank go on once the others have been seen to wait for it."""

    def __init__(self, release):
        super().__init__()
        self.release = release
        self.said = ""

    def update(self, progress, logs):
        if re.search(r"waited (?!1 s)", progress.status) and not self.said:
            self.said = progress.status
            self.release()


def run_until_waited(cluster, code, release):
    view = Releasing(release)
    cluster.run_cell(code, CellOptions(timeout=99), view)
    return view.said


def open_gate(cluster, tmp_path):
    """A file for the test to make. Until then `go()` is false on the ranks."""
    cluster.push(gate=str(tmp_path / "gate"))
    cluster.run("import ctypes, os, threading, time\ngo = lambda: os.path.exists(gate)")
    return tmp_path / "gate"
