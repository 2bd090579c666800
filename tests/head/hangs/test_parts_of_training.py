"""A verdict says in which part of training a rank waits only if that is so."""

import pytest
from hanging import failure

SET_UP = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

mesh = init_device_mesh(device.type, (world_size,))
layer = lambda: torch.nn.Linear(6, 6, device=device)
data = torch.ones(6, 6, device=device, requires_grad=True)

class Sum(torch.autograd.Function):
    forward = staticmethod(lambda _, x: (dist.all_reduce(y := x.clone()), y)[1])
"""

# What all ranks do, what rank 0 alone does next, and where it is then said to wait.
PARTS = {
    "full_tensor": ("t = distribute_tensor(data, mesh, [Shard(0)])", "t.full_tensor()", "DTensor"),
    "a Function's forward": ("", "Sum.apply(data)", ""),
    "DDP's backward": ("m = DDP(layer()); y = m(data)", "y.sum().backward()", "the backward pass"),
    "DDP's set-up": ("", "DDP(layer())", "DDP"),
    "a layer inside DDP": (
        "m = DDP(net := torch.nn.Sequential(layer()))\n"
        "net.append(parallelize_module(layer(), mesh, RowwiseParallel(input_layouts=Shard(0))))",
        "m(data[:2])",
        "DTensor",
    ),
    "tensor parallel's backward": (
        "y = parallelize_module(layer(), mesh, ColwiseParallel())(data)",
        "y.sum().backward()",
        "the backward pass",
    ),
    "FSDP's forward": ("m = fully_shard(layer(), mesh=mesh)", "m(data)", "FSDP"),
    "FSDP's backward": (
        "m = fully_shard(layer(), mesh=mesh); y = m(data)",
        "y.sum().backward()",
        "FSDP, in the backward pass",
    ),
    "ZeRO": (
        "zero = ZeroRedundancyOptimizer([*layer().parameters(), data], torch.optim.SGD, lr=1)",
        "zero.consolidate_state_dict(1)",
        "ZeRO",
    ),
    "ZeRO's step": (
        "zero = ZeroRedundancyOptimizer([*layer().parameters(), data], torch.optim.SGD, lr=1)",
        "zero.step()",
        "the optimizer's step",
    ),
    "compiled code": (
        "t = distribute_tensor(data, mesh, [Shard(0)])\n"
        "whole = torch.compile(lambda t: (t * 2).full_tensor() + 1, backend='aot_eager'); whole(t)",
        "whole(t)",
        "compiled code",
    ),
    "a pipeline": (
        "pipe = ScheduleGPipe(PipelineStage(layer(), rank, 3, device), 3)",
        "pipe.step(data.detach())",
        "the pipeline",
    ),
}


@pytest.mark.parametrize("together, alone, part", PARTS.values(), ids=PARTS)
def test_the_part_of_training_is_named_truly(ranks, together, alone, part):
    ranks.run(SET_UP + together)
    verdict = failure(ranks, f"if rank == 0: {alone}").splitlines()[0]
    assert verdict.startswith("Rank 0 ")
    assert (f", in {part})" if part else "of cell") in verdict
    assert ("backward pass" in verdict) == ("backward" in part)
    assert ("in DDP" in verdict) == (part == "DDP")
