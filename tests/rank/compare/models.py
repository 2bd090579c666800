"""A small transformer and ways to parallelize it, right and wrong. It runs as a cell."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import nbdist

rank, device = dist.get_rank(), nbdist.context().device
line = init_device_mesh(device.type, (4,))
grid = init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8, bias=False)

    def forward(self, x):
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    checkpointed = False

    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(8), MLP()

    def forward(self, x):
        if self.checkpointed:
            return x + checkpoint(self.mlp, self.norm(x), use_reentrant=False)
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(12, 8), nn.Sequential(Block(), Block())
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True, dropout=dropout)
        self.head = nn.Linear(8, 12)

    def forward(self, tokens, scale=1.0):
        x = self.embed(tokens)
        x = x + self.attention(x, x, x, need_weights=False)[0]
        return {"logits": self.head(self.blocks(x)) * scale}


def pair(dropout=0.0):
    torch.manual_seed(0)
    reference = Net(dropout).to(device)
    return copy.deepcopy(reference), reference


def tokens(seed=0):
    return torch.randint(12, (3, 4), generator=torch.Generator().manual_seed(seed)).to(device)


def tensor_parallel(model, mesh=line, **changed):
    styles = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model.blocks[0].mlp, mesh, styles)
    parallelize_module(model.blocks[1].mlp, mesh, styles | changed)
    return model


def sequence_parallel(model):
    for block in model.blocks:
        plan = {
            "norm": SequenceParallel(),
            "mlp.up": ColwiseParallel(input_layouts=Shard(1)),
            "mlp.down": RowwiseParallel(),
        }
        parallelize_module(block, line, plan)
        block.norm.register_forward_pre_hook(split_sequence, prepend=True)
    return model


def split_sequence(_, args):
    whole = torch.distributed.tensor.DTensor.from_local(args[0], line, [Replicate()])
    return whole.redistribute(placements=[Shard(1)])


def sharded(model, mesh=line, **options):
    for each in (*model.blocks, model):
        fully_shard(each, mesh=mesh, **options)
    return model


class Summed(torch.autograd.Function):
    """Megatron's f and g: an all_reduce in one of the two passes."""

    @staticmethod
    def forward(context, x, forward, backward):
        context.sums = backward
        return summed(x) if forward else x.clone()

    @staticmethod
    def backward(context, gradient):
        return summed(gradient) if context.sums else gradient, None, None


def summed(tensor):
    dist.all_reduce(total := tensor.clone())
    return total


class HandMLP(MLP):
    def __init__(self, whole, shard=rank, forward=True, backward=True):
        super().__init__()
        rows, self.sums = slice(4 * shard, 4 * shard + 4), (forward, backward)
        self.up.weight = nn.Parameter(whole.up.weight[rows].clone())
        self.up.bias = nn.Parameter(whole.up.bias[rows].clone())
        self.down.weight = nn.Parameter(whole.down.weight[:, rows].clone())

    def forward(self, x):
        partial = super().forward(Summed.apply(x, False, self.sums[1]))
        return Summed.apply(partial, self.sums[0], False)


def by_hand(model, **bugs):
    model.blocks[0].mlp = HandMLP(model.blocks[0].mlp)
    model.blocks[1].mlp = HandMLP(model.blocks[1].mlp, **bugs)
    return model


def checkpointed(model):
    for block in model.blocks:
        block.checkpointed = True
    return model


def split_head(model):
    return parallelize_module(model, line, {"head": ColwiseParallel()})


def fsdp1(model, **options):
    policy = torch.distributed.fsdp.wrap.ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, **options)


WAYS = {  # each with the seed of this rank's inputs
    "ddp": (lambda m: DistributedDataParallel(m, gradient_as_bucket_view=True), rank),
    "ddp in pairs": (lambda m: DistributedDataParallel(m, process_group=grid.get_group(0)), rank),
    "fsdp1": (fsdp1, rank),
    "fsdp1 with original parameters": (lambda m: fsdp1(m, use_orig_params=True), rank),
    "fsdp2": (sharded, rank),
    "fsdp2 in bfloat16": (
        lambda m: sharded(m, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
        rank,
    ),
    "hsdp": (lambda m: sharded(m, grid), rank),
    "tp": (tensor_parallel, 0),
    "tp with a split head": (split_head, 0),
    "tp with checkpoints": (lambda m: checkpointed(tensor_parallel(m)), 0),
    "sequence parallel": (sequence_parallel, 0),
    "fsdp2 over tp": (lambda m: sharded(tensor_parallel(m, grid["tp"]), grid["dp"]), rank // 2),
    "by hand": (by_hand, 0),
    "compiled": (lambda m: torch.compile(DistributedDataParallel(m), backend="eager"), rank),
}
