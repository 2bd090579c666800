"""What users build with libraries comes back on a replaced rank, and trains on bit for bit."""

import pytest

import nbdist

BY_HAND = """
import argparse, collections, functools, logging, tqdm.auto, typing
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel, get_linear_schedule_with_warmup

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=99))
model.gradient_checkpointing_enable()
for each in (*model.transformer.h, model): fully_shard(each)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = get_linear_schedule_with_warmup(optimizer, 2, 100)
data = TensorDataset(torch.randint(99, (16, 8)))
loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1)
lasting = DataLoader(data, 4, num_workers=1, persistent_workers=True); list(lasting)
work = dist.all_reduce(torch.ones(1), async_op=True); work.wait()
logger, add, total = logging.getLogger("mine"), torch.ops.aten.add.Tensor, dist.ReduceOp.SUM

@functools.lru_cache
def cached(x): return x

def go():
    global bar, out
    for (x,) in (bar := tqdm.auto.tqdm(loader)):
        (out := model(x, labels=x, output_hidden_states=True)).loss.backward()
        assert len(out.hidden_states) == 3
        optimizer.step(); scheduler.step(); optimizer.zero_grad()
    work.wait(); assert len(list(lasting)) == cached(4)
    return out.loss.item()
"""
TRAINER = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=99))
data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
options = {"use_cpu": True, "max_steps": 2, "save_strategy": "no", "disable_tqdm": True}
trainer = Trainer(model, TrainingArguments(folder, **options), train_dataset=data)
def go():
    trainer.train()
    return model.lm_head.weight.sum().item()
"""
ACCELERATE = """
from accelerate import Accelerator
accelerator, net = Accelerator(cpu=True, gradient_accumulation_steps=2), torch.nn.Linear(3, 3)
loader = torch.utils.data.DataLoader(torch.randn(16, 3), 2, shuffle=True)
net, optimizer, loader = accelerator.prepare(net, torch.optim.Adam(net.parameters()), loader)
def go():
    for x in loader:
        with accelerator.accumulate(net):
            accelerator.backward(net(x).square().sum()); optimizer.step(); optimizer.zero_grad()
    return net.module.weight.sum().item()
"""
LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self): super().__init__(); self.net = torch.nn.Linear(3, 3)
    def training_step(self, x): return self.net(x).square().sum()
    def configure_optimizers(self): return torch.optim.Adam(self.parameters())
module, loader = Module(), torch.utils.data.DataLoader(torch.randn(8, 3), 2)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=3, strategy="ddp", max_epochs=0, **quiet)
def go():
    trainer.fit_loop.max_epochs += 1
    trainer.fit(module, loader)
    return module.net.weight.sum().item()
"""
LIBRARIES = {"transformers": BY_HAND, "Trainer": TRAINER, "Accelerate": ACCELERATE}
LIBRARIES["Lightning"] = LIGHTNING


@pytest.mark.parametrize("library", LIBRARIES)
def test_training_goes_on_as_if_no_rank_had_died(cluster, library, tmp_path):
    cluster.run(f"folder = {str(tmp_path)!r}\n{LIBRARIES[library]}\nfirst = go()")
    assert "\n" not in cluster.snapshot()
    cluster.run("second = go(); assert second != first")
    unbroken = cluster.pull("second")
    with pytest.raises(nbdist.RankError):
        cluster.run("import os; rank == 1 and os._exit(1)")
    assert "Missing" not in cluster.rollback()
    cluster.run("second = go()")
    assert cluster.pull("second") == unbroken


def test_an_optimizer_stays_with_a_model_that_cannot_be_kept(cluster):
    cluster.run("""
class Native(torch.nn.Linear):
    def __getstate__(self): raise TypeError("a part of it is in C++")
net = Native(2, 2); sgd = torch.optim.SGD(net.parameters())
""")
    assert "net (a Native)" in cluster.snapshot()
    cluster.rollback()
    cluster.run("assert sgd.param_groups[0]['params'][0] is net.weight")
