"""--check-nan on two ranks of each backend. Rank 1 has the fault, unless a case says otherwise."""

from importlib.metadata import version

import pytest
from hanging import PRELOAD, assert_sums_are_right, failure

import nbdist

MODELS = """
import dataclasses, torch.nn as nn, torch.nn.functional as F
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

nan, inf, mesh = float("nan"), float("inf"), init_device_mesh(device.type, (2,))
faults = {"log": lambda x: x.log(), "sqrt": lambda x: (x * 0).sqrt(), "": lambda x: x}

class Act(nn.Module):
    fault = ""
    def forward(self, x):
        return faults[self.fault if rank == 1 else ""](x) * 2

class Block(nn.Module):
    reentrant = None
    def __init__(self):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(8, 16), Act(), nn.Linear(16, 8)
        self.relu, self.drop = nn.ReLU(inplace=True), nn.Dropout(0.1)
    def mlp(self, x):
        return self.fc2(self.drop(self.relu(self.act(self.fc1(x)))))
    def forward(self, x):
        if self.reentrant is None:
            return x + self.mlp(x)
        return x + checkpoint(self.mlp, x, use_reentrant=self.reentrant)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.register_buffer("mask", torch.full((4, 4), -inf).triu(1))
        self.register_buffer("least", torch.tensor(inf))
    def forward(self, x):
        return self.blocks(x)

def build(way="plain"):
    global model, blocks, optimizer, x, schedule
    torch.manual_seed(0)
    model = Net().to(device)
    blocks, x = list(model.blocks), torch.randn(4, 8).to(device)
    if way in ("ddp", "compiled"):
        model = DDP(model)
    if way == "compiled":
        model = torch.compile(model, backend="aot_eager")
    if way == "fsdp1":
        policy = fsdp.wrap.ModuleWrapPolicy([Block])
        model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device)
    for part in (*blocks, model) if way == "fsdp2" else ():
        fsdp.fully_shard(part, mesh=mesh)
    for block in blocks if way == "tensor parallel" else ():
        styles = {"fc1": parallel.ColwiseParallel(), "fc2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh, styles)
    if "checkpoint" in way:
        blocks[1].reentrant = "reentrant" in way
    schedule = None
    if way == "pipeline":
        stage = pipelining.PipelineStage(blocks[rank], rank, 2, device)
        schedule = pipelining.ScheduleGPipe(stage, 2, F.mse_loss)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

def train(steps=1):
    for _ in range(steps):
        optimizer.zero_grad()
        if schedule:
            schedule.step(target=x) if rank else schedule.step(x)
        else:
            model(x).square().mean().backward()
        optimizer.step()

def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()

def state():
    held = [each for p in model.parameters() for each in (p, p.grad) if each is not None]
    return torch.cat([local(each).flatten() for each in held])

def ones(value=1.0):
    return torch.tensor([1.0, value if rank == 1 else 1.0], device=device)
"""
WAYS = ["ddp", "fsdp1", "fsdp2", "tensor parallel", "pipeline", "compiled"]
WAYS += ["checkpoint", "reentrant checkpoint"]
IS_OLDEST = version("torch").startswith("2.9.")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def pair(request):
    with nbdist.start(nproc=2, device=request.param, share_gpus=True, preload=PRELOAD) as cluster:
        cluster.run(MODELS)
        yield cluster


def build(cluster, way="plain"):
    if way == "pipeline" and IS_OLDEST:
        pytest.skip("this torch sends more than it receives when a pipeline starts on gloo")
    cluster.run(f"loss = y = None; build({way!r})")


def finding(cluster, code, **options):
    """All that the user reads, which begins with rank 1's finding and blames nobody else."""
    text = failure(cluster, code, check_nan=True, **options)
    assert text.startswith("[rank 1] NaNOrInfinity: ") and "[rank 0]" not in text, text
    return text


def passes(cluster, code):
    cluster.run(code, check_nan=True, timeout=99)


@pytest.mark.parametrize("way", WAYS)
def test_training_is_the_same_bit_for_bit_until_a_module_makes_a_nan(pair, way):
    build(pair, way)
    pair.run("train(2); expected = state(), torch.get_rng_state()")
    passes(pair, f"build({way!r}); train(2)")
    pair.run("assert state().equal(expected[0]) and torch.get_rng_state().equal(expected[1])")

    text = finding(pair, "blocks[1].act.fault = 'sqrt'\ntrain()")
    assert "by div in the backward pass of model.blocks.1.act (SqrtBackward0, from line 2" in text
    assert "in <lambda> at line 10 of cell 1)" in text
    pair.run("assert state().isfinite().all()\nblocks[1].act.fault = ''; train()", timeout=99)


@pytest.mark.parametrize("way", ["ddp", "fsdp2"])
def test_the_peers_are_freed_and_the_next_step_works(pair, way):
    build(pair, way)
    text = finding(pair, "train()\nblocks[1].act.fault = 'log'\ntrain()", check=True)
    assert text.startswith(
        "[rank 1] NaNOrInfinity: NaN was made by log in the forward pass of model.blocks.1.act "
        "(line 3, in <lambda> at line 10 of cell 1).\n"
        "--check-nan caught NaN in the output of model.blocks.1.act"
    )
    assert (
        "which rank 1 will never join: it raised NaNOrInfinity" in text and "were rebuilt" in text
    )
    pair.run("blocks[1].act.fault = ''; train(); assert state().isfinite().all()", timeout=99)


@pytest.mark.parametrize("way", ["plain", "fsdp1", "fsdp2", "tensor parallel"])
def test_a_nan_in_the_weights_names_the_parameter(pair, way):
    build(pair, way)
    weight = "next(blocks[1].fc2.parameters(), None)"
    if way == "fsdp1":  # rank 1 has the second half of a block
        pair.run("if rank == 1: list(model.parameters())[1].data[20] = nan")
    else:
        pair.run(f"if rank == 1: local({weight})[0, 0] = nan")
    assert "NaN is in model.blocks.1.fc2.weight" in finding(pair, "train()")


# Each with what the user must read.
FAULTS = {
    "data": (
        "x *= torch.tensor(nan if rank else 1)\nmodel(x)",
        "NaN came in with the input data of model. It was written as a constant, outside any "
        "module (line 1).\n--check-nan caught NaN in the output of model.blocks.0.fc1 (line 2",
    ),
    "between modules": (
        "y = blocks[0](x)\nif rank: y = torch.log(y)\nblocks[1](y)",
        "made by log, outside any module (line 2).\n"
        "--check-nan caught NaN in the input of model.blocks.1 (line 3).",
    ),
    "loss": (
        "y = torch.full((4,), -100 * rank, device=device)\n"
        "loss = F.cross_entropy(model(x), y)\nloss.backward()",
        "by nll_loss_forward, outside any module (line 2).\n"
        "--check-nan caught NaN in the loss (line 3).",
    ),
    "item": ("y = ones(0) / ones(0)\ny.sum().item()", "caught NaN in a number that was read"),
    "left over": ("y = {'a': [ones(-1).sqrt()]}", "caught NaN in the variable y at the cell's end"),
    "in place": ("y = ones(0)\ny.log_()\ny.sum().item()", "infinity (-inf) was made by log_"),
    "grad": (
        "y = ones(0).requires_grad_()\ntorch.autograd.grad(y.sqrt().sum(), y)",
        "infinity (inf) was made by div in the backward pass (SqrtBackward0, from line 2)",
    ),
    "autocast": (
        "if rank: blocks[0].fc1.weight.data.fill_(-6e4); x.abs_()\n"
        "with torch.autocast(device.type, torch.float16): model(x)",
        "infinity (-inf) was made by addmm in the forward pass of model.blocks.0.fc1",
    ),
    "inference": (
        "with torch.inference_mode(): blocks[0].act(ones(1e6).to(torch.float16))",
        "The result is float16, which overflows",
    ),
    "masked row": (
        "nn.Softmax(-1)(ones().masked_fill(ones() == rank, -inf))",
        "by softmax in the forward pass of Softmax (line 1). Its input already held -inf",
    ),
    "dataclass": (
        "@dataclasses.dataclass\nclass Output: logits: dict\n"
        "nn.Identity()(Output({'a': ones(inf)}))",
        "caught infinity (inf) in the output of Identity (line 3)",
    ),
    "under a scaler": (
        "scaler = torch.amp.GradScaler(device.type)\nscaler.scale(model(x).sum()).backward()\n"
        "blocks[0].act.fault = 'log'; model(x)",
        "in the forward pass of model.blocks.0.act",
    ),
    "loss under a scaler": (
        "torch.amp.GradScaler(device.type).scale(model(x).sum() / (1 - rank)).backward()",
        "in the loss (line 1)",
    ),
    "labels under a scaler": (
        "scaler = torch.amp.GradScaler(device.type)\n"
        "for y in ones(), labels: scaler.scale(F.mse_loss(model(x)[0, :2], y)).backward()",
        "NaN was there before this cell",
    ),
    "forward hook": (
        "blocks[0].fc2.register_forward_hook(lambda *each: each[2] * ones(nan)[1])\nmodel(x)",
        "caught NaN in the output of model.blocks.0.fc2",
    ),
    "gradient hook": (
        "y = model(x)\ny.register_hook(lambda g: g / (1 - rank))\ny.sum().backward()",
        "in the backward pass of model.blocks.1 (AddBackward0, from line 1, in forward at line 27 "
        "of cell 1), at line 2.",
    ),
    "step": (
        "model(x).sum().backward()\nif rank: blocks[0].fc1.bias.grad[0] = nan\noptimizer.step()",
        "in the gradient of model.blocks.0.fc1.bias (line 3). The optimizer's step was not started",
    ),
    "weight": (
        "if rank: blocks[0].fc1.bias.data[0] = nan",
        "NaN is in model.blocks.0.fc1.bias. It was written",
    ),
    "value": ("ones(-1).sqrt()", "caught NaN in the cell's value"),
    "hook on a parameter": (
        "blocks[0].fc1.bias.register_hook(lambda g: g / (1 - rank))\nmodel(x).sum().backward()",
        "in the backward pass, as a gradient reached its parameter, at line 1.",
    ),
    "collective after a scaler": (
        "torch.amp.GradScaler(device.type).scale(model(x).sum())\ndist.all_reduce(labels)",
        "caught NaN in the input of all_reduce (line 2)",
    ),
    "caught": (
        "blocks[0].act.fault = 'log'\ntry: model(x)\nexcept BaseException: pass",
        "in the forward pass of model.blocks.0.act",
    ),
}


@pytest.mark.parametrize("code, words", FAULTS.values(), ids=FAULTS)
def test_it_says_where_it_comes_from(pair, code, words):
    build(pair)
    pair.run("labels = ones(nan)")
    assert words in finding(pair, code)


@pytest.mark.parametrize(
    "code, name",
    [
        ("dist.all_reduce(y)", "all_reduce"),
        ("dist.send(y, 0) if rank else dist.recv(y, 1)", "send"),
        ("parallel.style.DTensor.from_local(y, mesh, [Shard(0)]).full_tensor()", "all_gather"),
    ],
)
def test_a_collective_is_not_started(pair, code, name):
    pair.run("from torch.distributed.tensor import Shard\ny = ones(nan)")
    text = finding(pair, code)
    assert f"caught NaN in the input of {name} (line 1). That was not started." in text
    pair.run("assert rank == 1 or y.isfinite().all()")
    assert_sums_are_right(pair)


def test_masks_garbage_and_what_is_dropped_again_are_no_errors(pair):
    build(pair)
    pair.run(
        "mask = torch.full((4, 4), -inf, device=device).triu(1)\n"
        "garbage = torch.full((4,), nan, device=device)\n"
        "layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).to(device)"
    )
    passes(
        pair,
        """
x, lower, through = x[None], torch.ones(4, 4, device=device).tril(), nn.Identity()
lowest = (1 - lower) * torch.finfo(torch.float32).min
for each in mask, (lower * 0).masked_fill(lower == 0, -inf), lower.log(), lowest + lowest - 1:
    each = through(each + 1)
    dist.broadcast(each, 0)
    y = layer(x, each) + layer.self_attn(x, x, x, attn_mask=each)[0]
    y = F.scaled_dot_product_attention(y, y, y, each)
    nn.LogSoftmax(-1)(y[0] @ y[0].T + each)[:, 0].sum().backward()
with torch.no_grad():
    layer.eval()(x, mask)
dist.all_reduce(ones(-inf), dist.ReduceOp.MAX)
dist.all_reduce(ones(inf), dist.ReduceOp.MIN)

y = x.clone().requires_grad_()
(torch.where(y > 0, y.log(), 0).sum() + y.relu().sqrt().sum() + (y * 0).norm()).backward()
y.sum().item()
with torch.autograd.forward_ad.dual_level():  # which makes zeros that have no memory
    model(torch.autograd.forward_ad.make_dual(x, x))

dist.all_gather_into_tensor(garbage.clone(), ones())
dist.broadcast(ones(nan), 0)
dist.scatter(ones(nan), None if rank else [ones(), ones()], 0)
dist.recv(ones(nan), 0) if rank else dist.send(ones(), 1)
torch.use_deterministic_algorithms(True)  # which fills it with NaN
padded = torch.empty(2, device=device)
torch.use_deterministic_algorithms(False)
padded[:1] = 1
dist.all_gather_into_tensor(garbage, padded)
torch.full((4,), 3e38, device=device)  # whose sum is infinite
""",
    )


@pytest.mark.parametrize("way", ["ddp", "fsdp1", "fsdp2"])
def test_a_scalers_overflow_is_no_error(pair, way):
    build(pair, way)
    passes(
        pair,
        f"""
kind = ShardedGradScaler if {way == "fsdp1"} else torch.amp.GradScaler
scaler = kind(device.type, init_scale=2.0**24, backoff_factor=2.0**-8)
norms = []
for _ in range(3):
    optimizer.zero_grad()
    with torch.autocast(device.type, torch.float16):
        loss = model(x).float().square().mean() * (1 if rank else 2.0**-20)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    clip = getattr(model, "clip_grad_norm_", None)
    norm = clip(1.0) if clip else nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    norms.append(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
    dist.all_reduce(norms[-1].clone())
    norms[-1].item()
assert not norms[0].isfinite() and norms[-1].isfinite() and state().isfinite().all(), norms
""",
    )


def test_a_fused_optimizer_may_skip_an_earlier_cells_overflow(pair):
    build(pair)
    pair.run(
        "optimizer = torch.optim.SGD(model.parameters(), fused=True)\n"
        "scaler = torch.amp.GradScaler(device.type)\nscaler.scale(model(x).sum() * inf).backward()"
    )
    passes(pair, "scaler.step(optimizer); scaler.update()")


def test_a_closure_may_replace_old_gradients(pair):
    build(pair)
    pair.run("(model(x).sum() * nan).backward()")
    passes(pair, "optimizer.step(lambda: (optimizer.zero_grad(), model(x).sum().backward()))")


def test_it_rolls_back_and_works_with_the_other_options(pair):
    build(pair, "ddp")
    pair.run("train(); optimizer.zero_grad(); expected = state()")
    finding(pair, "train()\nblocks[0].act.fault = 'log'\ntrain()", atomic=True, trace=True)
    pair.run("assert state().equal(expected); train()", timeout=99)
    assert "made by sqrt" in finding(pair, "ones(-1).sqrt().sum().item()", ranks=[1])
    with pytest.raises(nbdist.RankError, match="made by sqrt"):
        pair.run("ones(-1).sqrt().sum().item()", check_nan=True, background=True).wait()


def test_no_hook_outlives_the_cell(pair):
    build(pair)
    hooks = (
        "torch.autograd._engine_run_backward, torch.amp.GradScaler.scale, "
        "len(nn.modules.module._global_forward_hooks), torch._C._len_torch_dispatch_stack(), "
        "len(blocks[1]._forward_hooks), torch._dynamo.eval_frame._stance.stance"
    )
    pair.run(f"blocks[1].register_forward_hook(lambda *_: None)\nbefore = {hooks}")
    code = "loss = model(x).sum()\nloss.backward(retain_graph=True)\n"
    assert "shapes cannot be" in failure(pair, code + "blocks[1](x.T)", check_nan=True)
    pair.run("blocks[1].act.fault = 'log'")
    finding(pair, "model(x)")
    pair.run(
        f"assert before == ({hooks})\n"
        "(loss * nan).backward(); model(x * nan); dist.all_reduce(ones(nan))"
    )


def test_a_model_that_is_in_no_variable_goes_by_its_class(pair):
    build(pair)
    code = "def run(net): net.blocks[1].act.fault = 'log'; net(x)\nrun(Net().to(device))"
    assert "forward pass of Net.blocks.1.act (line 1" in finding(pair, code)


def test_it_works_on_a_rank_that_runs_apart_in_an_outage(pair):
    pair.run("real = dist.init_process_group\nif rank == 0: dist.init_process_group = None")
    with pytest.raises(nbdist.ClusterError, match="could not be rebuilt"):
        pair.heal()
    assert "made by sqrt" in finding(pair, "ones(-1).sqrt().sum().item()", ranks=[1])
    pair.run("dist.init_process_group = real", ranks=[0])
    pair.heal()
