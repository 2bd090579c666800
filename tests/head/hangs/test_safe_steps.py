"""No optimizer step runs on the result of an aborted collective, or stops half way."""

import pytest
from hanging import FSDP, HEALED, TRAINING, failure

import nbdist

BY_HAND = """
class Averaged(torch.nn.Linear):
    def average(self):
        for each in self.parameters(): dist.all_reduce(each.grad)

def build():
    torch.manual_seed(0)
    model = Averaged(16, 2).to(device)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(model, step).backward()
        model.average()
        optimizer.step()
"""

# As Lightning steps.
WITH_CLOSURE = """
def train(model, optimizer, steps):
    for step in steps:
        optimizer.step(closure=lambda: optimizer.zero_grad() or loss_of(model, step).backward())
"""

KINDS = {"DDP": "", "FSDP2": FSDP, "by hand": BY_HAND, "a closure": WITH_CLOSURE}


@pytest.mark.telling
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_failed_step_changes_no_weight_and_training_goes_on_bit_for_bit(ranks, kind):
    ranks.run(TRAINING + kind + "\nundisturbed, its = build(); train(undisturbed, its, range(6))")
    ranks.run("model, optimizer = build(); train(model, optimizer, range(3))")
    ranks.run("before = weights(model)")
    message = failure(ranks, "if rank == 1: 1 / 0\ntrain(model, optimizer, range(3, 6))")
    assert "will never join: it raised ZeroDivisionError" in message
    assert "differ" not in message and "different numbers" not in message
    ranks.run("assert weights(model).equal(before)")
    ranks.run("train(model, optimizer, range(3, 6))", timeout=99)
    ranks.run("assert weights(model).equal(weights(undisturbed))")


def test_a_step_on_another_thread_is_guarded_too(ranks):
    """CUDA starts a new thread on GPU 0, whatever the rank's is."""
    ranks.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(3))")
    ranks.run("from concurrent.futures import ThreadPoolExecutor; before = weights(model)")
    code = "if rank: ThreadPoolExecutor().submit(train, model, optimizer, [3]).result()"
    assert "never join" in failure(ranks, code)
    ranks.run("assert weights(model).equal(before)")


def test_a_later_cell_cannot_step_on_the_gradients_of_a_failed_one(ranks):
    ranks.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(3))")
    ranks.run("before = weights(model)")
    assert "gradients were dropped" in failure(ranks, "if rank: loss_of(model, 3).backward()")
    ranks.run("optimizer.step(); assert weights(model).equal(before)")


@pytest.mark.gpu
def test_without_the_guard_the_message_says_that_the_weights_are_suspect(nccl):
    nccl.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(3))")
    nccl.run("before = weights(model)")
    code = "if rank != 1: train(model, optimizer, [3])"
    message = failure(nccl, code, safe_steps="off")
    assert "an optimizer step ran on it, so the weights are suspect" in message
    assert "intact" not in message
    nccl.run("assert weights(model).equal(before) == (rank == 1)")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "collective", ["pass", "dist.all_reduce(x)", "loss_of(model, 3).backward()"]
)
def test_a_step_does_not_wait_for_what_follows_the_last_collective(nccl, collective):
    nccl.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(3))")
    nccl.run(
        f"{collective}\ntorch.cuda._sleep(2 * 10**9)\noptimizer.step()\n"
        "assert not torch.cuda.current_stream().query()"
    )


@pytest.mark.gpu
def test_a_step_does_not_wait_for_a_collective_that_it_does_not_depend_on(nccl):
    nccl.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(3))")
    nccl.run(
        "if rank == 0: work = dist.all_reduce(x, async_op=True)\n"
        "optimizer.step()\n"
        "dist.all_reduce(torch.ones(1))\n"
        "work.wait() if rank == 0 else dist.all_reduce(x)"
    )


@pytest.mark.gpu
def test_a_step_that_communicates_stops_at_the_aborted_collective(nccl):
    nccl.run(
        "class Syncing(torch.optim.SGD):\n"
        "    def step(self): dist.all_reduce(x); weight.data += x\n"
        "weight = torch.zeros(4, device=device); optimizer = Syncing([weight]); optimizer.step()"
    )
    assert "part of an optimizer step" in failure(nccl, "if rank: optimizer.step()")
    nccl.run("assert weight.tolist() == [3] * 4")


HALVES = """
import signal
class Halves(torch.optim.SGD):
    def step(self):
        x[:2] += 1
        os.kill(os.getpid(), signal.SIGINT); time.sleep(0.1)
        x[2:] += 1
optimizer = Halves([x])
"""


@pytest.mark.parametrize("flag, expected", [("on", [2, 2, 2, 2]), ("off", [2, 2, 1, 1])])
def test_an_interrupt_waits_for_the_end_of_a_step(gloo, flag, expected):
    gloo.run(HALVES)
    assert "KeyboardInterrupt" in failure(gloo, "optimizer.step(); x *= 0", safe_steps=flag)
    assert gloo.pull("x", rank=0).tolist() == expected


def test_the_cell_that_starts_a_cluster_sets_the_flag_and_later_ones_change_it_for_themselves(
    new_kernel,
):
    show = "from nbdist.rank.recovery import safe_steps; print(safe_steps.enabled)"
    lines = ["--nproc 1 --device cpu --safe-steps off", "", "--safe-steps on", ""]
    said = [new_kernel.run(f"%%distributed {line}\n{show}").text.split()[-1] for line in lines]
    assert said == ["False", "False", "True", "False"]
    assert "--safe-steps takes" in new_kernel.fail("%%distributed --safe-steps no\n1").error


@pytest.mark.gpu
def test_a_compiled_step_is_guarded_too(nccl):
    nccl.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(2))")
    nccl.run(
        "step = torch.compile(lambda: optimizer.step(), backend='eager')\n"
        "loss_of(model, 2).backward(); step(); before = weights(model)",
        timeout=200,
    )
    with pytest.raises(nbdist.RankError):
        nccl.run("if rank: loss_of(model, 3).backward(); step()")
    nccl.run("assert weights(model).equal(before)")


def test_fsdp2_keeps_good_gradients_through_a_heal_and_none_of_a_failed_backward_pass(ranks):
    ranks.run(TRAINING + FSDP.replace("(*model, model)", "(model[0], model)"))
    ranks.run("undisturbed, its = build(); train(undisturbed, its, range(3))")
    ranks.run("model, optimizer = build(); loss_of(model, 0).backward()")
    assert ranks.heal() == HEALED
    ranks.run("optimizer.step()")
    code = (
        "def trap(module, inputs, output): output.register_hook(lambda _: 1 / 0)\n"
        "with model[0].register_forward_hook(trap): loss_of(model, 9).backward()"
    )
    assert "gradients were dropped" in failure(ranks, code)
    ranks.run("train(model, optimizer, [1, 2]); assert weights(model).equal(weights(undisturbed))")


@pytest.mark.parametrize(
    "kind, words",
    [("", "The replicas differ"), (FSDP, "have taken different numbers of optimizer steps")],
    ids=["DDP", "FSDP2"],
)
def test_ranks_that_stop_on_different_steps_are_told_so(ranks, kind, words):
    ranks.run(TRAINING + kind + "\nmodel, optimizer = build(); train(model, optimizer, [0])")
    assert words in failure(ranks, "loss_of(model, 1).backward()\nassert rank\noptimizer.step()")


# The test bed has no CUDA graphs. As in a replay, this collective is launched unseen.
UNSEEN = """
from unittest import mock
def replay():
    with mock.patch("torch.cuda.is_current_stream_capturing", return_value=True): dist.all_reduce(x)
weight = x.clone().requires_grad_(); optimizer = torch.optim.SGD([weight], lr=1); weight.grad = x
"""


@pytest.mark.gpu
def test_a_step_behind_a_graphs_collective_is_guarded_though_it_gets_no_verdict(nccl):
    nccl.run(UNSEEN + "replay()")
    message = failure(nccl, "if rank: replay(); optimizer.step()", timeout=1)
    assert "On ranks 1-2, a CUDA graph's replay was aborted" in message
    assert "intact" not in message and "No torch.optim step ran on it" in message
    nccl.run("assert weight.tolist() == [1] * 4")


@pytest.mark.gpu
@pytest.mark.parametrize("timeout", [99, 4])  # after the wait for the GPU, and during it
def test_a_leftover_gets_its_verdict_though_the_gpu_never_reaches_it(nccl, timeout):
    nccl.run(UNSEEN + "replay(); dist.all_reduce(x)")
    message = failure(nccl, "if rank: replay(); dist.all_reduce(x)", timeout=timeout)
    assert "Ranks 1-2 began all_reduce, which rank 0 will never join" in message


def test_a_step_that_raises_postpones_no_later_interrupt(gloo):
    gloo.run(HALVES + "Halves.step = torch.optim.SGD.profile_hook_step(lambda self: 1 / 0)")
    code = (
        "try: optimizer.step()\nexcept ZeroDivisionError: pass\n"
        "os.kill(os.getpid(), signal.SIGINT); time.sleep(0.1); x *= 0"
    )
    assert "KeyboardInterrupt" in failure(gloo, code)
    assert gloo.pull("x", rank=0).tolist() == [1] * 4


@pytest.mark.gpu
def test_a_grad_scaler_goes_on_after_a_failed_step(nccl):
    nccl.run(
        TRAINING + "model, optimizer = build(); scaler = torch.amp.GradScaler()\n"
        "def step():\n"
        "    optimizer.zero_grad(); scaler.scale(loss_of(model, 0)).backward()\n"
        "    scaler.unscale_(optimizer); scaler.step(optimizer); scaler.update()\n"
        "step(); step(); step()"
    )
    failure(nccl, "if rank: step()")
    nccl.run("step(); assert_replicas_equal(model)")


@pytest.mark.gpu
def test_the_advice_never_copies_from_a_rank_whose_weights_are_suspect(nccl):
    nccl.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(3))")
    message = failure(nccl, "if rank != 1: train(model, optimizer, [3])", safe_steps="off")
    assert message.endswith("%nbdist sync model optimizer --rank 1")
