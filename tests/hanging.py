"""What the tests of hangs share."""

import pytest

import nbdist

HEALED = "The process groups were rebuilt. Your variables are intact."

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
