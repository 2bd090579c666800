"""Each way to spread a model must train as the same model does in one process."""

import pytest
import torch

import nbdist

COMMON = """
import copy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

def build():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8)
    return torch.nn.Sequential(*layers).to(device)

def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(2):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

data = torch.randn(8, 8, generator=torch.Generator().manual_seed(1)).to(device)
alone = build()
train(alone, data)
expected = alone.state_dict()
"""


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def warm_four(request):
    preload = ["torch.distributed.fsdp", "torch.distributed.checkpoint", "torch._dynamo"]
    with nbdist.start(nproc=4, device=request.param, share_gpus=True, preload=preload) as cluster:
        yield cluster


@pytest.fixture
def four(warm_four):
    warm_four.restart()
    warm_four.run(COMMON)
    return warm_four


def assert_trained_as_alone(cluster, state="model.state_dict()"):
    cluster.run(f"state = {state}")
    torch.testing.assert_close(*map(dict, cluster.pull("state", "expected", rank=3)))


def test_ddp_trains(four):
    four.run("model = torch.nn.parallel.DistributedDataParallel(build())")
    four.run("train(model, data.chunk(4)[rank])")
    assert_trained_as_alone(four, "model.module.state_dict()")


def test_fsdp2_trains(four):
    four.run("model = build(); fully_shard(model[0]); fully_shard(model);")
    four.run("train(model, data.chunk(4)[rank])")
    four.run("assert model[0].weight.to_local().shape == (4, 8)")
    assert_trained_as_alone(four)


def test_tensor_parallel_trains_on_a_two_dimensional_mesh(four):
    four.run("""
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("data", "tensor"))
styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
model = parallelize_module(build(), mesh["tensor"], styles)
fully_shard(model, mesh=mesh["data"]);
""")
    four.run("train(model, data.chunk(2)[mesh['data'].get_local_rank()])")
    four.run("assert model[0].weight.to_local().shape == (4, 8)")
    assert_trained_as_alone(four)


def test_a_pipeline_trains_by_send_and_recv(four):
    four.run("""
stage = build()[2:] if rank % 2 else build()[:2]
optimizer = torch.optim.SGD(stage.parameters(), lr=0.5)
for _ in range(2):
    for batch in data.chunk(2):
        passed = torch.empty(4, 16, device=device)
        if rank % 2:
            dist.recv(passed, rank - 1)
            (stage(passed.requires_grad_()).square().mean() / 2).backward()
            dist.send(passed.grad, rank - 1)
        else:
            hidden = stage(batch)
            dist.send(hidden.detach(), rank + 1)
            dist.recv(passed, rank + 1)
            hidden.backward(passed)
    optimizer.step()
    optimizer.zero_grad()
state = stage.state_dict()
""")
    first, second, _, _ = four.pull("state")
    torch.testing.assert_close({**first, **second}, dict(four.pull("expected", rank=0)))


def test_a_distributed_checkpoint_loads_into_new_ranks_with_another_layout(four, tmp_path):
    use = f"import torch.distributed.checkpoint as dcp; folder = {str(tmp_path)!r}\n"
    four.run(use + "model = fully_shard(build()); train(model, data.chunk(4)[rank])")
    four.run("dcp.save(model.state_dict(), checkpoint_id=folder);")
    four.restart()
    four.run(COMMON + use)
    four.run("""
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("replicate", "shard"))
model = fully_shard(build(), mesh=mesh)
dcp.load(model.state_dict(), checkpoint_id=folder)
""")
    assert_trained_as_alone(four)
