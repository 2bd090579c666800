"""After a hang, an interrupt or a death, what the user had goes on working."""

import os
import re
import shlex
import signal
from importlib.metadata import version

import psutil
import pytest
from hanging import FSDP, HEALED, PRELOAD, TRAINING, assert_sums_are_right, failure, pids
from live_kernel import is_gone, wait_until

import nbdist


@pytest.fixture(scope="module")
def warm_trainer():
    with nbdist.start(nproc=3, device="cpu", preload=PRELOAD) as cluster:
        yield cluster


@pytest.fixture
def trainer(warm_trainer):
    warm_trainer.restart()
    warm_trainer.run(TRAINING)
    return warm_trainer


FAULTS = {
    "before the step": "if rank == 1: 1 / 0\nloss_of(model, 9).backward()",
    "before backward": "loss = loss_of(model, 9)\nif rank == 1: 1 / 0\nloss.backward()",
    "inside backward, on all ranks": (
        "def trap(module, inputs, output): output.register_hook(lambda _: 1 / 0)\n"
        "with getattr(model, 'module', model)[0].register_forward_hook(trap):\n"
        "    loss = loss_of(model, 9)\n"
        "loss.backward()"
    ),
    "against another size": (
        "dist.all_reduce(torch.ones(3_000_000)) if rank == 1 else loss_of(model, 9).backward()"
    ),
}


@pytest.mark.parametrize("wrapper", ["", FSDP], ids=["DDP", "FSDP2"])
def test_training_after_a_heal_equals_training_without_one(trainer, wrapper):
    if wrapper and version("torch").startswith("2.9."):
        pytest.skip("this torch cannot reset an FSDP2 model")
    trainer.run(wrapper + "\nundisturbed, its = build(); train(undisturbed, its, range(11))")
    trainer.run("model, optimizer = build(); train(model, optimizer, range(3))")
    for index, fault in enumerate(FAULTS.values()):
        assert "differ:" not in failure(trainer, fault)
        trainer.run(f"train(model, optimizer, range({3 + 2 * index}, {5 + 2 * index}))", timeout=99)
    trainer.run("assert weights(model).equal(weights(undisturbed))")


def test_a_heal_after_the_first_step_changes_no_bit_either(trainer):
    trainer.run("undisturbed, its = build(); train(undisturbed, its, range(4))")
    trainer.run("model, optimizer = build(); train(model, optimizer, range(1))")
    assert trainer.heal() == HEALED
    trainer.run("train(model, optimizer, range(1, 4))")
    trainer.run("assert weights(model).equal(weights(undisturbed))")


@pytest.mark.parametrize("options", ["", "static_graph=True", "find_unused_parameters=True"])
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_uneven_batches_get_a_verdict_and_ddp_trains_on(trainer, options, steps):
    trainer.run(f"model, optimizer = build({options})")
    message = failure(trainer, f"train(model, optimizer, range({steps} + (rank == 2)))")
    assert re.search(r"Rank 2 waits in \w+ \(line 1, .* will never join", message)
    trainer.run("train(model, optimizer, range(3)); assert_replicas_equal(model)", timeout=99)


def test_ddp_join_and_compiled_code_run_as_ever_under_the_watch_and_check(trainer):
    trainer.run(
        "model, optimizer = build()\n"
        "with model.join(): train(model, optimizer, range(2 + rank))\n"
        "def exchange(x):\n"
        "    work = dist.all_reduce(x := x + 1, async_op=True); work.wait()\n"
        "    if rank < 2: (dist.send, dist.recv)[rank](x, 1 - rank)\n"
        "    return x * 2\n"
        "assert torch.compile(exchange, backend='eager')(torch.ones(2)).tolist() == [12, 12]",
        check=True,
    )


def test_replicas_on_different_steps_are_named_with_the_line_that_mends_them(trainer):
    trainer.run("model, optimizer = build()")
    message = failure(trainer, "loss_of(model, 0).backward()\nassert rank != 0\noptimizer.step()")
    assert "model and optimizer on rank 0 against ranks 1-2" in message
    assert message.endswith("%nbdist sync model optimizer --rank 1")
    trainer.sync("model", "optimizer", rank=1)
    trainer.run("train(model, optimizer, range(3)); assert_replicas_equal(model)")


def test_drift_is_found_in_dicts_schedulers_and_models_whose_wrapper_is_gone(trainer):
    trainer.run(
        "net = build()[0].module\n"
        "state = {'model': DDP(torch.nn.Linear(2, 2))}\n"
        "sgd = torch.optim.SGD(state['model'].parameters(), lr=0.1)\n"
        "schedule = torch.optim.lr_scheduler.StepLR(sgd, 1)"
    )
    code = "dist.barrier()\nassert rank != 1\nnet[0].bias.data += 1\n"
    code += "state['model'].module.bias.data += 1; sgd.step(); schedule.step()"
    names = shlex.split(failure(trainer, code).rpartition("%nbdist sync")[2])[:-2]
    assert sorted(names) == ["net", "schedule", "sgd", "state['model']"]
    trainer.sync(*names)
    assert "differ" not in failure(trainer, "dist.barrier(); 1 / 0")


def test_shards_on_different_steps_are_named(trainer):
    trainer.run(FSDP + "\nmodel, optimizer = build()")
    message = failure(trainer, "loss_of(model, 0).backward()\nassert rank != 0\noptimizer.step()")
    assert "The shards of model and optimizer have taken different numbers" in message
    with pytest.raises(nbdist.RankError, match="it is sharded"):
        trainer.sync("model")


def test_modules_that_are_meant_to_differ_are_not_named(trainer):
    trainer.run("own = torch.nn.Linear(3, 3); its = torch.optim.SGD(own.parameters())")
    assert failure(trainer, "if rank: dist.barrier()").endswith(HEALED)


def test_subgroups_and_meshes_work_after_heals_and_a_death(cluster):
    cluster.restart(nproc=4)
    cluster.run(
        "from torch.distributed.device_mesh import init_device_mesh\n"
        "world, odd = dist.group.WORLD, dist.new_group([1, 3])\n"
        "mesh = init_device_mesh('cpu', (2, 2), mesh_dim_names=('row', 'column'))\n"
        "def total(group):\n"
        "    dist.all_reduce(x := torch.tensor([10**rank]), group=group); return x.item()"
    )
    failure(cluster, "if rank == 1: dist.barrier(odd)")
    cluster.heal()
    cluster.run("sums = total(world), total(mesh.get_group('row')), rank % 2 and total(odd)")
    assert cluster.pull("sums") == [(1111, 101, 0), (1111, 1010, 1010)] * 2
    failure(cluster, "import os\nif rank == 3: os._exit(1)")
    assert "Not copied: mesh" in cluster.refill(rank=1)
    cluster.run(
        "if rank % 2: assert total(odd) == 1010\ndist.barrier(dist.new_group())", timeout=99
    )


def test_no_message_from_before_a_heal_arrives_after_it(cluster):
    cluster.run("old = dist.isend(torch.tensor([1]), 1)", ranks=0)
    cluster.heal()
    cluster.run(
        "x = torch.tensor([2 - rank]); (dist.send, dist.recv)[rank](x, 1 - rank)", ranks="0-1"
    )
    assert cluster.pull("x", rank=1).item() == 2
    assert "was cancelled" in failure(cluster, "old.wait()", ranks=0)


def test_heals_do_not_run_out_or_pile_up_threads_and_descriptors(cluster):
    cluster.restart(nproc=2)
    cluster.run("world = dist.group.WORLD")
    rank = psutil.Process(pids(cluster)[0])
    threads, descriptors = rank.num_threads(), rank.num_fds()
    for _ in range(270):  # more than BackendType has values
        cluster.heal()
    wait_until(lambda: rank.num_threads() <= threads and rank.num_fds() <= descriptors)
    cluster.run("dist.monitored_barrier(world); assert dist.get_backend() == 'gloo'")


@pytest.mark.parametrize("seconds", [0.3, 0.45, 0.6])
def test_a_timeout_frees_ranks_in_the_middle_of_large_transfers(cluster, seconds):
    before = pids(cluster)
    cluster.run("x = torch.zeros(20_000_000)")
    message = failure(cluster, "while True: dist.all_reduce(x)", timeout=seconds)
    assert message.startswith(f"Timed out after {seconds} s on ranks 0-2.\n{HEALED}")
    assert pids(cluster) == before
    assert_sums_are_right(cluster)


def test_a_timeout_frees_a_rank_that_waits_on_the_store(cluster):
    code = "dist.group.WORLD.get_group_store().get('never set')"
    assert HEALED in failure(cluster, code, timeout=0.5)
    assert_sums_are_right(cluster)


@pytest.mark.parametrize(
    "name",
    [
        "dist.ProcessGroup._get_backend",
        "torch._C._distributed_c10d.Backend._get_sequence_number_for_group",
    ],
)
def test_a_torch_that_cannot_be_watched_still_runs_cells_and_is_freed(cluster, name):
    cluster.run(f"kept = 1; del {name}")
    assert_sums_are_right(cluster)
    assert "Your variables are intact" in failure(cluster, "if rank: dist.barrier()", timeout=1)
    assert cluster.pull("kept") == [1, 1, 1]
    assert_sums_are_right(cluster)


def test_a_group_of_the_users_own_is_watched_and_healed(cluster):
    cluster.restart(backend="none")
    assert "in init_process_group" in failure(cluster, "if rank: dist.init_process_group('gloo')")
    for _ in range(2):
        cluster.run("dist.init_process_group('gloo'); dist.barrier(); dist.destroy_process_group()")
    cluster.run("dist.init_process_group('gloo'); world = dist.group.WORLD")
    assert failure(cluster, "if rank: dist.barrier()").endswith(HEALED)
    cluster.run("dist.barrier(world)")


def test_a_group_with_other_rank_numbers_gets_no_false_verdict(cluster):
    cluster.restart(backend="none")
    cluster.run(
        "dist.init_process_group('gloo', 'env://', rank=2 - rank, world_size=3)\n"
        "import time\n"
        "if rank == 0: time.sleep(1.5); dist.send(torch.ones(1), 1)\n"
        "if rank == 1: dist.recv(torch.ones(1), 2)"
    )
    assert "could not be rebuilt in place" in cluster.heal()


def test_a_torch_that_cannot_heal_in_place_gets_a_new_group_and_says_what_to_rebuild(cluster):
    cluster.run("del dist.ProcessGroup._id")
    message = failure(cluster, "if rank: dist.barrier()")
    assert "could not be rebuilt in place" in message and "DDP or FSDP wrappers again" in message
    assert_sums_are_right(cluster)


def test_an_interrupt_frees_the_ranks_and_shows_their_stacks(kernel):
    kernel.run("%%distributed\nimport time; kept = rank")
    cell = kernel.begin("%%distributed\nif rank == 0: time.sleep(999)\ndist.barrier()")
    kernel.follow(cell, lambda _: "have waited" in str(cell.messages[-1:]))
    kernel.interrupt()
    error = kernel.finish(cell).error
    assert error.startswith(f"Interrupted ranks 0-2.\n{HEALED}\n[rank 0] at")
    assert "[ranks 1-2] at\n  <cell 2>, line 2\n    dist.barrier()" in error
    assert "[ranks 0-2] idle" in kernel.run("%nbdist stacks").text
    assert HEALED in kernel.run("%nbdist heal").text
    kernel.run("%%distributed\ndist.barrier(); assert kept == rank")


def test_a_rank_that_ignores_the_interrupt_is_reported_and_a_second_replaces_it(kernel):
    kernel.run("%%distributed\nkept = 7")
    cell = kernel.begin("%%distributed\nif rank == 1: sum(range(10**15))\ndist.barrier()")
    kernel.follow(cell, lambda _: "have waited" in str(cell.messages[-1:]))
    kernel.interrupt()
    kernel.follow(cell, lambda _: "Rank 1 has not stopped" in str(cell.messages[-1:]))
    kernel.interrupt()
    error = kernel.finish(cell).error
    assert "Rank 1 was replaced and is empty. Ranks 0,2 kept their variables." in error
    assert (
        "[ranks 0,2] True\n[rank 1] False"
        in kernel.run("%%distributed\nprint('kept' in dir())").text
    )
    assert "into rank 1: kept." in kernel.run("%nbdist refill").text
    kernel.run("%%distributed\nkept += rank")
    kernel.run("%nbdist sync kept --rank 2")
    assert "[ranks 0-2] 9" in kernel.run("%%distributed\nprint(kept)").text


DEATHS = {
    "killed": ("os.kill(os.getpid(), 9)", "was killed by SIGKILL.\nLast output:\n  last words"),
    "exits": ("os._exit(3)", "exited with status 3."),
    "segfaults": ("ctypes.string_at(0)", 'last):\n  File "<cell 2>", line 1, in <module>'),
}


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("code, account", DEATHS.values(), ids=DEATHS)
def test_a_dead_rank_is_reported_and_replaced(cluster, code, account, victim):
    cluster.run("import ctypes, os; kept = rank")
    before = pids(cluster)
    message = failure(cluster, f"if rank == {victim}: print('last words'); {code}\ndist.barrier()")
    assert message.startswith(f"Rank {victim} ") and account in message
    assert f"Rank {victim} was replaced and is empty." in message and "%nbdist refill" in message
    assert "Connection" not in message and "out-of-memory" not in message
    assert [rank for rank, pid in enumerate(pids(cluster)) if pid != before[rank]] == [victim]
    cluster.run(f"assert ('kept' in dir()) == (rank != {victim})")
    assert_sums_are_right(cluster)


def test_a_death_between_cells_is_reported_before_the_next_runs(cluster):
    victim = psutil.Process(pids(cluster)[1])
    victim.kill()
    wait_until(lambda: cluster.status().ranks[1].state == "dead")
    message = failure(cluster, "ran = True")
    assert message.startswith("Rank 1 was killed by SIGKILL before this cell.")
    cluster.run("assert 'ran' not in dir(); dist.barrier()")


def test_when_all_ranks_die_all_are_replaced(cluster):
    code = "import os\ntry: dist.barrier()\nfinally: os._exit(1)"
    assert "Ranks 0-2 were replaced" in failure(cluster, code)
    assert_sums_are_right(cluster)


def test_sys_exit_ends_the_cell_and_not_the_rank(cluster):
    before = pids(cluster)
    assert "SystemExit: 3" in failure(cluster, "import sys; sys.exit(3)")
    assert pids(cluster) == before


def test_an_error_does_not_pin_the_tensors_in_its_frames(cluster):
    code = (
        "import gc, weakref; gc.disable()\n"
        "def step():\n"
        "    global watched\n"
        "    activations = torch.ones(9); watched = weakref.ref(activations)\n"
        "    if rank == 0: raise torch.OutOfMemoryError('CUDA out of memory')\n"
        "    dist.barrier()\n"
        "step()"
    )
    assert "OutOfMemoryError" in failure(cluster, code)
    cluster.run("assert watched() is None")


@pytest.mark.parametrize("which", ["store", "fork server", "agent", "head"])
def test_the_death_of_a_process_behind_the_ranks_is_told_and_a_restart_works(which):
    with nbdist.start(nproc=2, device="cpu") as cluster:
        server, *above = psutil.Process(pids(cluster)[0]).parents()
        ours = above[: [each.pid for each in above].index(os.getpid())]
        [store] = [each for each in server.children() if each.pid not in pids(cluster)]
        victim = {"store": store, "fork server": server, "agent": ours[0], "head": ours[-1]}[which]
        victim.send_signal(signal.SIGKILL)
        wait_until(lambda: is_gone(victim))

        def error_of_next_cell():
            try:
                cluster.run("pass")
            except nbdist.ClusterError as error:
                return str(error)

        message = wait_until(error_of_next_cell)
        assert which in message and "%nbdist restart" in message
        cluster.restart()
        assert_sums_are_right(cluster)


def test_refill_gives_a_replaced_rank_a_model_that_trains_with_the_others(trainer):
    trainer.run(
        "from torch.distributed.algorithms.ddp_comm_hooks import default_hooks\n"
        "calls = 0\n"
        "def hook(group, bucket):\n"
        "    global calls; calls += 1\n"
        "    return default_hooks.allreduce_hook(group, bucket)\n"
        "group = dist.new_group()\n"
        "model, optimizer = build(process_group=group); model.register_comm_hook(group, hook)\n"
        "sampler = torch.utils.data.DistributedSampler(range(9)); lines = (x for x in 'ab')\n"
        "train(model, optimizer, range(3))"
    )
    failure(trainer, "import os\nif rank == 0: os._exit(1)\ntrain(model, optimizer, range(1))")
    assert "Not copied: lines (it is or holds a live iterator)." in trainer.refill()
    trainer.run(
        "calls, old = 0, weights(model); train(model, optimizer, range(3))\n"
        "assert_replicas_equal(model); assert not weights(model).equal(old)\n"
        "assert calls and sampler.rank == rank == dist.get_rank()",
        timeout=99,
    )


@pytest.mark.parametrize(
    "line, words",
    [
        ("refill", "No rank is empty"),
        ("refill --into 7", "only ranks 0-2"),
        ("refill --into 1 --rank 1", "no rank to copy from"),
        ("refill missing --into 1", "Rank 0 has no variable missing"),
        ("sync", "Nothing to sync"),
        ("sync f()", "names such as model"),
        ("sync missing", "name 'missing' is not defined"),
        ("heal now", "now"),
    ],
)
def test_bad_repair_commands_say_what_is_wrong(kernel, line, words):
    assert words in kernel.fail(f"%nbdist {line}").error


IN_CALLBACKS = """
import time

def hold_a_worker():
    '''As PowerSGD's hook does: the callback waits for another collective.'''
    def callback(_):
        entered.append(True)
        while not queued: time.sleep(0.01)
        queued[0].wait()
    count = len(entered)
    if rank: dist.recv(torch.ones(1), 0)
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(callback if rank == 0 else id)
    if rank == 0:
        for peer in 1, 2: dist.send(torch.ones(1), peer)
        while len(entered) == count: time.sleep(0.01)

entered, queued = [], []
"""


@pytest.mark.parametrize(
    "other_worker",
    ["hold_a_worker()", "dist.all_reduce(torch.ones(400 if rank else 40), async_op=True)"],
    ids=["in a callback too", "in a size mismatch"],
)
def test_ranks_come_back_while_a_callback_waits_for_a_queued_collective(cluster, other_worker):
    before = pids(cluster)
    cluster.run(IN_CALLBACKS)
    code = (
        f"hold_a_worker()\n{other_worker}\n"
        "queued.append(dist.all_reduce(torch.ones(1), async_op=True).get_future())\n"
        "queued[0].wait()"
    )
    assert HEALED in failure(cluster, code, timeout=3)
    assert pids(cluster) == before
    assert_sums_are_right(cluster)


INTERRUPTED_IN_TORCH = """
import sys

def interrupt(frame, event, _):
    if frame.f_code.co_name == "__init__" and frame.f_locals.get("mode") is True:
        raise KeyboardInterrupt  # as torch is about to turn gradients back on

optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
sys.settrace(interrupt)
"""


@pytest.mark.parametrize("code", ["with torch.no_grad(): pass", "optimizer.step()"])
def test_an_interrupt_in_torchs_clean_up_does_not_leave_gradients_off(cluster, code):
    with pytest.raises(nbdist.Error, match="nterrupt"):
        cluster.run(INTERRUPTED_IN_TORCH + code, ranks=[0])
    cluster.run("assert torch.is_grad_enabled()")
    with pytest.raises(nbdist.Error, match="nterrupt"):
        cluster.run("torch.set_grad_enabled(False); raise KeyboardInterrupt")
    cluster.run("assert not torch.is_grad_enabled()")


def test_the_advice_spares_a_rank_that_was_replaced_earlier(cluster):
    failure(cluster, "import os\nif rank == 1: os._exit(1)")
    message = failure(cluster, "import os; own = rank\ndist.barrier()\nif rank == 2: os._exit(1)")
    assert message.endswith("\n  %nbdist refill")
    assert "Left as they are on rank 1: os and own." in cluster.refill()
    assert cluster.pull("own") == [0, 1, 0]


DIES_AFTER_GIVING_ITS_ADDRESS = """
import os, time
from nbdist.rank.c10d import counters

class Fatal(dist.Store):
    def set(self, key, value): store.set(key, value)
    def wait(self, *_): time.sleep(0.1); os._exit(1)
    get = multi_get = wait
    def clone(self): return self

def fresh_prefix(*arguments, original=counters.fresh_prefix):
    global store
    store = original(*arguments)
    return fatal

fatal, counters.fresh_prefix = Fatal(), fresh_prefix
"""


def test_a_death_while_a_heal_connects_costs_the_others_nothing(cluster):
    cluster.run("kept = rank")
    for _ in range(3):  # chance decides which end of a connection waits for the other
        cluster.run(DIES_AFTER_GIVING_ITS_ADDRESS, ranks=1)
        assert "Rank 1 was replaced and is empty. Ranks 0,2 kept" in cluster.heal()
        assert_sums_are_right(cluster)
    assert cluster.pull("kept", rank=2) == 2
