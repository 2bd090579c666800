"""A cell for four ranks, which trains one small model in any of the ways that people do.

    build("fsdp2"); train(3)      takes three more steps
    record_clean_run(folder)      keeps each step's gradients, which `train` then compares with

`reach` marks the places where chaos.py and the tests put their faults.
"""

import contextlib
import os
import time
import uuid
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel

import nbdist
from nbdist.rank.c10d import torch_private

CLEAN_STEPS = 24
WIDTH = 16

planned, visits, fault = None, 0, ""  # `fault` runs at that visit to the planned point
pause = 0.0  # in each step, so that a fault from outside finds the loop running
clean_runs, recording = "", None


@torch.compiler.disable
def reach(point):
    global planned, visits
    if point == planned:
        visits -= 1
        if not visits:
            planned = None
            exec(fault, globals())


class Trap(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        reach("forward")
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        reach("backward")
        return gradient


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(Trap.apply(self.up(x).tanh()))


def blocks(count=3):
    torch.manual_seed(0)
    return torch.nn.Sequential(*(Block() for _ in range(count))).to(nbdist.context().device)


def batch(number, part=0, of=None):
    seed = (number * 8 + part) * 64 + (dist.get_rank() if of is None else of)
    data = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed))
    return data.to(nbdist.context().device)


def loss_of(output, target=None):
    return output.float().square().mean()


def mesh(*shape):
    # DTensor's caches would take it for an earlier mesh, whose groups `build` has destroyed.
    names = tuple(str(uuid.uuid4()) for _ in shape)
    return init_device_mesh(nbdist.context().device.type, shape, mesh_dim_names=names)


def outer_and_inner():
    grid = mesh(2, 2)
    return [grid[name] for name in grid.mesh_dim_names]


def shard(net, **options):
    for part in (*net, net):
        fsdp.fully_shard(part, **options)
    return net


# A way gives its model, and a function that makes the gradients of a numbered step.


def whole_batch(number):
    loss_of(model(batch(number))).backward()


def with_no_sync(number):
    for part in range(3):
        with model.no_sync() if part < 2 else contextlib.nullcontext():
            loss_of(model(batch(number, part))).backward()


def switching(setter, number):
    """Odd steps do not accumulate, and rely on the switch being on."""
    for part in range(2 * (1 - number % 2)):
        getattr(model, setter)(False)
        loss_of(model(batch(number, part + 1))).backward()
    if number % 2 == 0:
        getattr(model, setter)(True)
    whole_batch(number)


def ddp(bucket_cap_mb=0.001):
    return DistributedDataParallel(blocks(), bucket_cap_mb=bucket_cap_mb)


def fsdp1(**options):
    policy, device = fsdp.wrap.ModuleWrapPolicy([Block]), nbdist.context().device
    return fsdp.FullyShardedDataParallel(
        blocks(), auto_wrap_policy=policy, device_id=device, **options
    )


def tensor_parallel():
    (outer, inner), net = outer_and_inner(), blocks()
    for block in net:
        styles = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, inner, styles)

    def backward(number):
        loss_of(model(batch(number, of=dist.get_rank() // 2))).backward()

    return shard(net, mesh=outer), backward


def pipeline(name, layout="one", sharded=False):
    outer, inner = outer_and_inner() if sharded else (None, None)
    group = outer.get_group() if sharded else dist.group.WORLD
    me, size = group.rank(), group.size()
    own = {"one": [me], "looped": [me, me + size], "v": [me, 2 * size - 1 - me]}[layout]
    net, device = blocks(count := size * len(own)), nbdist.context().device
    parts = [fsdp.fully_shard(net[i], mesh=inner) if sharded else net[i] for i in own]
    stages = [pipelining.PipelineStage(net[i], i, count, device, group=group) for i in own]
    schedule = getattr(pipelining, name)(stages[0] if layout == "one" else stages, 8, loss_of)

    def backward(number):
        data = batch(number, of=inner.get_local_rank() if sharded else 0)
        target = {"target": data, "losses": []} if count - 1 in own else {}
        schedule.step(*[data] * (0 in own), **target)

    return torch.nn.ModuleList(parts), backward


HALF = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
WAYS = {
    "ddp": lambda: (ddp(), whole_batch),
    "ddp, accumulating": lambda: (ddp(), with_no_sync),
    "ddp, compiled": lambda: (torch.compile(ddp(None), backend="aot_eager"), whole_batch),
    "zero": lambda: (ddp(), whole_batch),
    "closure": lambda: (ddp(), whole_batch),
    "fsdp2": lambda: (shard(blocks(), mesh=mesh(4)), whole_batch),
    "fsdp2, accumulating, bf16": lambda: (
        shard(blocks(), mesh=mesh(4), mp_policy=fsdp.MixedPrecisionPolicy(**HALF)),
        partial(switching, "set_requires_gradient_sync"),
    ),
    "hsdp, accumulating": lambda: (
        shard(blocks(), mesh=mesh(2, 2)),
        partial(switching, "set_requires_all_reduce"),
    ),
    "fsdp1": lambda: (fsdp1(), whole_batch),
    "fsdp1, accumulating, bf16": lambda: (
        fsdp1(use_orig_params=True, mixed_precision=fsdp.MixedPrecision(**HALF)),
        with_no_sync,
    ),
    "tensor parallel": tensor_parallel,
    "GPipe": partial(pipeline, "ScheduleGPipe"),
    "1F1B": partial(pipeline, "Schedule1F1B"),
    "Interleaved1F1B": partial(pipeline, "ScheduleInterleaved1F1B", "looped"),
    "LoopedBFS": partial(pipeline, "ScheduleLoopedBFS", "looped"),
    "InterleavedZeroBubble": partial(pipeline, "ScheduleInterleavedZeroBubble", "looped"),
    "ZBVZeroBubble": partial(pipeline, "ScheduleZBVZeroBubble", "v"),
    "DualPipeV": partial(pipeline, "ScheduleDualPipeV", "v"),
    "Interleaved1F1B, fsdp2": partial(pipeline, "ScheduleInterleaved1F1B", "looped", True),
    "lightning": lambda: (blocks(), None),
    "trainer": lambda: (blocks(), None),
}


def build(name, tidy=True):
    global way, model, backward, optimizer, scheduler, everyone, step
    for group in torch_private.groups()[::-1]:  # or each heal would have more to rebuild
        if tidy and group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    way, step, (model, backward) = name, 0, WAYS[name]()
    # With the usual eps, rounding would decide which way a weight with no gradient goes.
    settings = {"lr": 1e-2, "eps": 1e-3}
    if way == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **settings)
    else:
        optimizer = torch.optim.Adam(model.parameters(), **settings)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    everyone = dist.new_group()


def steps_taken():
    states = getattr(optimizer, "optim", optimizer).state.values()
    return int(next(iter(states), {}).get("step", 0))


def train(steps):
    """It zeroes gradients after the step, so that any which a failure has left would count."""
    global step
    step = steps_taken()
    until = min(step + steps, CLEAN_STEPS)
    if way in ("lightning", "trainer"):
        return (in_lightning if way == "lightning" else in_trainer)(range(step, until))
    while step < until:
        reach("start")
        time.sleep(pause)
        if way == "closure":
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        reach("stepped")
        scheduler.step()
        optimizer.zero_grad()
        step += 1


def closure():
    backward(step)
    before_update()


def before_update():
    """Compare the gradients with a clean run's."""
    reach("reduced")
    found = [each.grad for group in optimizer.param_groups for each in group["params"]]
    found = [each.to_local() if hasattr(each, "to_local") else each for each in found]
    found = [each if each is None else each.cpu().clone() for each in found]
    if recording is not None:
        recording.append(found)
    else:
        expected = torch.load(clean_run_file())[steps_taken()]
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5, msg="WRONG GRADIENT")


def clean_run_file():
    return os.path.join(clean_runs, f"{way} {dist.get_rank()}.pt")


def record_clean_run(name):
    global recording
    build(name)
    recording = []
    train(CLEAN_STEPS)
    assert len(recording) == CLEAN_STEPS and any(e is not None and e.any() for e in recording[-1])
    torch.save(recording, clean_run_file())
    recording = None


def count_step():
    global step
    step += 1


def in_lightning(numbers):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, number):
            reach("start")
            time.sleep(pause)
            return loss_of(self.net(batch(int(number))))

        def on_before_optimizer_step(self, _):
            before_update()

        def on_train_batch_end(self, *_):
            count_step()

        def configure_optimizers(self):
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    device = nbdist.context().device
    devices = 4 if device.type == "cpu" else min(4, torch.cuda.device_count())
    os.environ["LOCAL_RANK"] = str(dist.get_rank() % devices)
    where = {"accelerator": device.type, "devices": devices, "num_nodes": 4 // devices}
    trainer = lightning.Trainer(
        **where,
        **quiet,
        strategy="ddp",
        max_epochs=1,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(numbers))


def in_trainer(numbers):
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, wrapped, inputs, **_):
            reach("start")
            time.sleep(pause)
            return loss_of(wrapped(batch(steps_taken())))

    class Checks(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            before_update()

        def on_step_end(self, *_, **__):
            count_step()

    arguments = transformers.TrainingArguments(
        clean_runs,
        use_cpu=nbdist.context().device.type == "cpu",
        max_steps=len(numbers),
        per_device_train_batch_size=1,
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    data, optimizers = [{"x": 0}] * 4 * len(numbers), (optimizer, scheduler)
    Trainer(model, arguments, train_dataset=data, optimizers=optimizers, callbacks=[Checks]).train()
