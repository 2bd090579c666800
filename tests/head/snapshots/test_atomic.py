"""A cell under --atomic happens on all ranks or on none."""

import re
import time

import pytest

import nbdist

BUILD = """
import os, time
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
torch.manual_seed(0)
layers = torch.nn.Linear(5, 7), torch.nn.Dropout(), torch.nn.Linear(7, 5)
model, mesh = torch.nn.Sequential(*layers).to(device), init_device_mesh(device.type, (world_size,))
for each in (model[0], model): fully_shard(each, mesh=mesh)
optimizer, steps = torch.optim.AdamW(model.parameters()), 0
torch.manual_seed(rank)
def step():
    global steps
    model(torch.randn(4, 5, device=device)).square().sum().backward()
    optimizer.step(); optimizer.zero_grad(); steps += 1
step()
"""
GO_ON = "step(); step(); print(steps, [each.to_local().tolist() for each in model.parameters()])"
FAULTS = {
    "error": ("if rank == 1: raise ValueError('mine')", "ValueError: mine"),
    "hang": ("if rank: dist.all_reduce(torch.ones(1, device=device))", "will never join"),
    "death": ("if rank == 1: os.kill(os.getpid(), 9)\nstep()", "Rank 1 was killed"),
    "all dead": ("os._exit(3)", "Ranks 0-2 were replaced"),
    "torn": (
        "model(torch.ones(5).to(device)).sum().backward(); 1 / rank; optimizer.step()",
        "Zero",
    ),
    "timeout": ("while True: step()", "Timed out"),
    "sticky": (
        "if rank == 2: torch.ones(1).cuda()[torch.tensor([5]).cuda()].item()",
        "lost the GPU",
    ),
}
ON_GPUS = [pytest.param("cuda", fault, marks=pytest.mark.gpu) for fault in FAULTS]


@pytest.fixture(scope="module")
def trainer():
    """Gives a cluster with a model that has taken a step, and what two more make of it."""
    started = {}

    def on(device):
        if device not in started:
            options = {"share_gpus": True, "preload": "torch._dynamo,torch.distributed.fsdp"}
            cluster = nbdist.start(nproc=3, device=device, **options)
            cluster.run(BUILD)
            started[device] = cluster, cluster.run(GO_ON).stdout
        started[device][0].run(BUILD)
        return started[device]

    yield on
    for cluster, _ in started.values():
        cluster.stop()


@pytest.mark.parametrize(("device", "fault"), [*(("cpu", f) for f in [*FAULTS][:-1]), *ON_GPUS])
def test_a_failed_cell_has_not_happened(trainer, device, fault):
    (cluster, unbroken), (code, said) = trainer(device), FAULTS[fault]
    with pytest.raises(nbdist.RankError, match=said) as caught:
        timeout = {"timeout": 1} if fault == "timeout" else {}
        cluster.run(f"made = 1; step()\n{code}", atomic=True, **timeout)
    assert (
        "The cell was rolled back on all ranks.\nRemoved" in caught.value.report or "all" in fault
    )
    assert not re.search("refill|nbdist sync|empty|suspect|intact|checkpoint", caught.value.report)
    assert cluster.run(f"assert 'made' not in dir(); {GO_ON}").stdout == unbroken


def test_a_cell_that_passes_stays_and_a_rollback_undoes_it(trainer):
    cluster, unbroken = trainer("cpu")
    assert cluster.run(GO_ON, atomic=True, trace=True).stdout == unbroken
    assert cluster.pull("steps") == [3, 3, 3] and cluster.trace
    cluster.rollback()
    assert cluster.pull("steps") == [1, 1, 1]


def test_an_interrupted_cell_is_rolled_back(trainer, tmp_path):
    cluster, unbroken = trainer("cpu")
    loop = f"while True: step(); open({str(tmp_path / 'began')!r}, 'w').close()"
    job = cluster.run(loop, atomic=True, background=True)
    while not (tmp_path / "began").exists():
        time.sleep(0.01)
    job.interrupt()
    with pytest.raises(KeyboardInterrupt, match="rolled back on all ranks"):
        job.wait()
    assert cluster.run(GO_ON).stdout == unbroken


def test_a_torn_model_is_not_passed_off_as_whole(trainer):
    cluster, _ = trainer("cpu")
    with pytest.raises(nbdist.RankError):
        cluster.run(FAULTS["torn"][0])
    assert re.search(r"Not in the snapshot.*model \(torn by a failed cell\)", cluster.snapshot())
    cluster.rollback()
    with pytest.raises(nbdist.RankError, match="model cannot be used"):
        cluster.run("step()")


def test_a_failed_steps_gradients_stay_out_of_the_step_after_a_rollback(cluster):
    cluster.run("net = torch.nn.Linear(1, 1); optimizer = torch.optim.SGD(net.parameters())")
    with pytest.raises(nbdist.RankError):
        cluster.run("net(torch.ones(1)).backward(); 1 / 0")
    cluster.snapshot()
    cluster.rollback()
    cluster.run("net(torch.ones(1)).backward(); assert net.bias.grad == 1")


@pytest.mark.gpu
def test_a_snapshot_takes_no_gpu_memory_and_a_rollback_reuses_the_tensors_own(trainer):
    cluster, _ = trainer("cuda")
    cluster.run("""
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024).to(device))
for _ in range(2): net(torch.ones(1024, device=device)).sum().backward()
import gc; gc.collect()
before = torch.cuda.memory_allocated(); torch.cuda.reset_peak_memory_stats()
""")
    cluster.snapshot()
    cluster.run("assert torch.cuda.max_memory_allocated() < before + 2**20")
    cluster.rollback()
    # DDP's new bucket of 4 MiB is made beside the old one. The weights and gradients are not.
    cluster.run("assert torch.cuda.max_memory_allocated() < before + 5 * 2**20")


def test_the_post_mortem_sees_the_variables_of_the_cell_that_was_rolled_back(kernel):
    kernel.run("%%distributed\nkept = 'before'")
    code = "kept, made = 'during', 7\ndef f(inner): return 1 / (2 - rank)\nf(40 + rank)"
    failed = kernel.fail(f"%%distributed --atomic\n{code}")
    assert "ZeroDivisionError" in failed.error and "rolled back" in failed.error
    cell = kernel.begin("%nbdist debug")
    kernel.answer("p inner, kept, made")
    kernel.answer("quit")
    assert kernel.finish(cell).status == "ok", cell.text
    assert "(42, 'during', 7)" in cell.stdout
    assert kernel.run("%%distributed\nkept, 'made' in dir()").text.endswith("('before', False)\n")


def test_an_interrupt_does_not_cut_a_rollback(kernel, tmp_path):
    began, go_on = tmp_path / "began", tmp_path / "go on"
    kernel.run(f"""%%distributed
import os, time
class Slow:
    def __setstate__(self, state):
        open({str(began)!r}, "w").close()
        while not os.path.exists({str(go_on)!r}): time.sleep(0.01)
slow = Slow(); slow.x = x = 1
""")
    kernel.run("%nbdist snapshot\nimport nbdist; nbdist.current().run('x = 2')")
    cell = kernel.begin("%nbdist rollback")
    while not began.exists():
        time.sleep(0.01)
    kernel.interrupt()
    kernel.follow(cell, lambda _: "Finishing this step" in cell.text)
    go_on.touch()
    kernel.finish(cell)
    assert "All ranks are back" in cell.text and "have not stopped" not in cell.text
    kernel.run("%%distributed\nassert x == 1")


@pytest.mark.gpu
def test_a_gpu_without_room_for_a_second_copy_is_rolled_back_and_refuses_a_load(trainer, tmp_path):
    cluster, _ = trainer("cuda")
    cluster.run("""
torch.cuda.empty_cache()
limit = torch.cuda.memory_reserved() + 100 * 2**20
torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
large = torch.ones(2**24, device=device)
""")
    cluster.save(tmp_path / "save")
    with pytest.raises(nbdist.RankError, match="rolled back on all ranks"):
        cluster.run("del large; large = torch.zeros(2**24 + 1, device=device); 1 / 0", atomic=True)
    with pytest.raises(nbdist.Error, match=r"(?s)%nbdist restart.*no variable has changed"):
        cluster.load(tmp_path / "save")
    cluster.run("assert large.sum() == len(large) == 2**24; del large; step()")
    cluster.run("torch.cuda.set_per_process_memory_fraction(1.0)")
