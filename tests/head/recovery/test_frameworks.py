"""Frameworks must take the ranks for an outside launcher's, and train in one cell after another."""

import pytest
import torch

import nbdist

PRELOAD = [
    "accelerate",
    "transformers.trainer",
    "transformers.models.gpt2.modeling_gpt2",
    "lightning",
]

COMMON = """
import os, psutil

class Tokens(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        # From inside the training: who loads the sample, and what it has started.
        seen.append((index, os.getpid(), len(psutil.Process().children())))
        ids = (torch.arange(6) + index) % 16
        return {"input_ids": ids, "labels": ids}

import transformers
config = transformers.GPT2Config(
    vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
net = transformers.GPT2LMHeadModel(config)  # each rank's has other weights
on_cpu = device.type == "cpu"
devices = world_size if on_cpu else min(world_size, torch.cuda.device_count())
where = {"accelerator": device.type, "devices": devices, "num_nodes": world_size // devices}
if devices < world_size:  # as docs/placement.md says for shared GPUs
    os.environ["LOCAL_RANK"] = str(device.index)
"""

ACCELERATE = """
import accelerate
accelerator = accelerate.Accelerator(cpu=on_cpu)
model, optimizer, loader = accelerator.prepare(
    net, torch.optim.SGD(net.parameters(), lr=0.1), torch.utils.data.DataLoader(Tokens(), 2)
)
for batch in loader:
    accelerator.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
place = accelerator.process_index, accelerator.num_processes
accelerator.end_training()
"""

TRAINER = """
arguments = transformers.TrainingArguments(
    folder, use_cpu=on_cpu, num_train_epochs=1, per_device_train_batch_size=2, learning_rate=0.1
)
transformers.Trainer(net, arguments, train_dataset=Tokens()).train()
place = arguments.process_index, arguments.world_size
"""

LIGHTNING = """
import lightning

class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

trainer = lightning.Trainer(**where, max_epochs=1, default_root_dir=folder, {})
trainer.fit(Language(), torch.utils.data.DataLoader(Tokens(), 2))
place = trainer.global_rank, trainer.world_size
"""

FABRIC = """
import lightning
fabric = lightning.Fabric(**where)
fabric.launch()
model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
for batch in fabric.setup_dataloaders(torch.utils.data.DataLoader(Tokens(), 2)):
    fabric.backward(model(**batch).loss)
    optimizer.step()
    optimizer.zero_grad()
place = fabric.global_rank, fabric.world_size
"""

CELLS = {
    "accelerate": ACCELERATE,
    "trainer": TRAINER,
    "lightning": LIGHTNING.format(""),
    "lightning ddp": LIGHTNING.format("strategy='ddp'"),
    "fabric": FABRIC,
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def two(request):
    with nbdist.start(nproc=2, device=request.param, share_gpus=True, preload=PRELOAD) as cluster:
        yield cluster


@pytest.mark.parametrize("framework", CELLS)
def test_a_framework_trains_on_the_ranks_twice(two, framework, tmp_path):
    two.restart()
    two.push(folder=str(tmp_path))
    two.run(COMMON)
    pids = [rank.pid for rank in two.status().ranks]
    for _ in range(2):
        two.run("seen, before = [], net.lm_head.weight.detach().clone()")
        two.run(CELLS[framework])
        two.run("after = net.lm_head.weight.detach(); dist.barrier()")
        place, seen, before, after = two.pull("place", "seen", "before", "after")
        assert place == [(0, 2), (1, 2)]
        assert sorted(index for each in seen for index, _, _ in each) == list(range(8))
        assert [{rest[1:] for rest in each} for each in seen] == [{(pid, 0)} for pid in pids]
        assert torch.equal(after[0], after[1])
        assert not torch.equal(after[0], before[0])
