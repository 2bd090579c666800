"""An interrupt or --timeout stops a training loop between steps, on the same one everywhere."""

import pytest
from hanging import PRELOAD, failure, pids

import nbdist
from nbdist.display.current_view import redirected
from nbdist.display.terminal_view import TerminalView

BETWEEN = "The loop stopped between optimizer steps, after step"
WAITING = "Waiting for the optimizer step to end. Interrupt again to stop at once."


class User(TerminalView):
    """Interrupts on reading "ready", and does something more on reading that nbdist waits."""

    def __init__(self, when_told):
        super().__init__()
        self.when_told, self.has_asked, self.told = when_told, False, False

    def update(self, progress, logs):
        if not self.has_asked and "ready" in repr(progress.outputs):
            self.has_asked = True
            self.interrupt()
        if not self.told and any(note.text == WAITING for note in progress.notes):
            self.told = True
            self.when_told(self)


def interrupted(cluster, code, when_told=lambda user: None, **options):
    with redirected(user := User(when_told)), pytest.raises(nbdist.Interrupted) as caught:
        cluster.run(code, **options)
    return str(caught.value), user.told


def again(user):
    user.interrupt()


@pytest.fixture(scope="module")
def warm():
    with nbdist.start(nproc=3, device="cpu", preload=PRELOAD) as cluster:
        yield cluster


@pytest.fixture
def cluster(warm):
    warm.restart()
    return warm


def hold_at(cluster, point, visits, gate):
    waiting = f"while not os.path.exists({str(gate)!r}): time.sleep(0.01)"
    cluster.push(planned=point, visits=visits, fault=f"if rank == 1:\n print('ready')\n {waiting}")


@pytest.mark.parametrize(
    "way, point, visits",
    [
        ("ddp, accumulating", "forward", 1),  # before any step has shown that the loop trains
        ("fsdp2, accumulating, bf16", "backward", 11),
        ("closure", "forward", 1),
        ("zero", "stepped", 1),
        ("ZBVZeroBubble", "reduced", 2),
    ],
)
def test_it_says_that_it_waits_and_carrying_on_equals_a_clean_run(
    training, tmp_path, way, point, visits
):
    cluster = training(way)
    hold_at(cluster, point, visits, gate := tmp_path / "gate")
    message, told = interrupted(cluster, "train(6)", lambda _: gate.touch())
    assert told and BETWEEN in message and "Your variables are intact." in message
    assert "gradients" not in message
    cluster.run("place = step, steps_taken(), scheduler.last_epoch")
    ((step, *counts),) = set(cluster.pull("place"))
    assert counts == [step, step] and 0 < step < 5 and f"after step {step} of" in message
    cluster.run("assert all(each.grad is None for each in model.parameters()); train(2)")


@pytest.mark.parametrize("point", ["forward", "reduced"])
def test_a_second_interrupt_stops_at_once_and_replaces_nobody(training, tmp_path, point):
    cluster = training("fsdp2")
    before = pids(cluster)
    hold_at(cluster, point, 2, tmp_path / "never")
    message, told = interrupted(cluster, "train(6)", again)
    assert told and "stopped at once" in message and pids(cluster) == before
    if "--ranks 1." in message:  # the others have taken the step
        cluster.run("optimizer.step(); scheduler.step(); optimizer.zero_grad()", ranks=1)
    cluster.run("train(2)")


LOOP = """
import time
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(
    torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
))
optimizers = [torch.optim.AdamW([each]) for each in model.parameters()]
batches, done = (torch.randn(8, 4) + rank for _ in range(10**9)), 0

def train(until):
    global done
    for data in batches:
        model(data).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        done += 1
        if done == until: break
"""


def test_many_timeouts_equal_one_run_bit_for_bit(cluster):
    cluster.run(LOOP + "train(1)")
    for _ in range(3):
        assert BETWEEN in failure(cluster, "%%time\ntrain(None)", timeout=1)
    (done,) = set(cluster.pull("done"))
    cluster.run("stopped = model.state_dict()" + LOOP + f"train({done})")
    cluster.run("assert all(v.equal(stopped[name]) for name, v in model.state_dict().items())")


@pytest.mark.parametrize(
    "code",
    [
        "while True: print('ready'); time.sleep(99)",
        "for _ in range(9): model(next(batches)).sum().backward(); print('ready'); time.sleep(99)",
        "train(2); dist.barrier(); print('ready'); time.sleep(99)",
    ],
    ids=["no model", "no step", "training is over"],
)
def test_a_cell_that_is_not_training_stops_at_once(cluster, code):
    cluster.run(LOOP)
    message, told = interrupted(cluster, code, again)
    assert not told and "optimizer" not in message and "time.sleep(99)" in message


def test_without_safe_steps_a_training_loop_stops_at_once(cluster):
    cluster.run(LOOP)
    code = "while True: optimizers[0].step(); print('ready'); time.sleep(99)"
    assert not interrupted(cluster, code, again, safe_steps="off")[1]


def test_a_clean_up_can_communicate_and_gets_no_second_interrupt(cluster):
    cluster.run(LOOP)
    code = (
        "try:\n    while True: train(done + 1); done == 3 and print('ready')\n"
        "finally:\n    time.sleep(1); dist.barrier(); optimizers[0].step(); saved = True"
    )
    assert BETWEEN in interrupted(cluster, code)[0]
    assert cluster.pull("saved") == [True] * 3


HANDLER = "import signal; stop = []; signal.signal(signal.SIGINT, lambda *_: stop.append(done))\n"


def test_a_cells_own_handler_ends_its_loop_on_one_step_and_it_can_save(cluster):
    cluster.run(LOOP)
    code = HANDLER + (
        "while not stop: train(done + 1); done == 3 and print('ready')\n"
        "time.sleep(rank); dist.barrier(); stop.append('saved')"
    )
    interrupted(cluster, code)
    stops, (done,) = cluster.pull("stop"), set(cluster.pull("done"))
    assert stops in ([[done, "saved"]] * 3, [[done - 1, "saved"]] * 3)


def test_a_loop_that_ignores_its_own_handler_is_stopped_between_steps(cluster):
    cluster.run(LOOP + "train(1)")
    code = f"if rank == 0: {HANDLER}train(None)"
    assert BETWEEN in failure(cluster, code, timeout=1)
    (done,) = set(cluster.pull("done"))
    cluster.run(f"assert stop == [{done - 2}]", ranks=0)


def test_a_second_interrupt_stops_a_cell_whose_handler_took_the_first(cluster):
    class Impatient(User):
        def update(self, progress, logs):
            super().update(progress, logs)
            if not self.told and any("again to replace" in each.text for each in progress.notes):
                self.told = True
                self.interrupt()

    before = pids(cluster)
    code = f"done = 0; import time; {HANDLER}print('ready')\nwhile not stop: time.sleep(0.01)\n"
    with redirected(Impatient(None)), pytest.raises(nbdist.Interrupted):
        cluster.run(code + "time.sleep(999)")
    assert pids(cluster) == before


def test_a_hang_in_the_awaited_step_gets_its_verdict(cluster, tmp_path):
    cluster.run(LOOP + f"import os; gate = {str(tmp_path / 'gate')!r}")
    code = (
        "while True:\n"
        "    print('ready')\n"
        "    while not os.path.exists(gate): time.sleep(0.01)\n"
        "    1 / rank; train(done + 1)"
    )
    message, _ = interrupted(cluster, code, lambda _: (tmp_path / "gate").touch())
    assert "never join: it raised ZeroDivisionError" in message


def test_a_rank_that_does_not_train_is_stopped_once_the_others_have(cluster):
    cluster.run(LOOP + "alone = torch.optim.SGD([torch.ones(1)])")
    code = (
        "while rank: alone.step(); done += 1; done == 2 and print('ready'); time.sleep(0.01)\n"
        "time.sleep(99)"
    )
    assert BETWEEN in interrupted(cluster, code)[0]
    assert len(set(cluster.pull("done")[1:])) == 1


def test_a_timeout_does_not_wait_for_good(cluster):
    cluster.run(LOOP)
    message = failure(cluster, "while True: time.sleep(999); optimizers[0].step()", timeout=1)
    assert "stopped at once" in message and "time.sleep(999)" in message


def test_a_second_interrupt_cuts_an_update_that_does_not_end_and_says_so(cluster):
    cluster.run(
        "import time\n"
        "class Slow(torch.optim.SGD):\n"
        "    def step(self): print('ready'); time.sleep(999)\n"
        "model = torch.nn.Linear(1, 1); optimizer = Slow(model.parameters())"
    )
    message, _ = interrupted(cluster, "while True: optimizer.step()", again)
    assert "model and optimizer may be partly updated" in message and "intact" not in message


def test_a_sweep_stops_in_the_run_that_it_is_in(cluster):
    code = (
        "import time\n"
        "for run, steps in enumerate([10**4, 9999, 1]):\n"
        "    optimizer = torch.optim.SGD([torch.ones(1)])\n"
        "    for number in range(steps):\n"
        "        optimizer.step()\n"
        "        if run: print('ready'); time.sleep(0.05)"
    )
    assert BETWEEN in interrupted(cluster, code)[0]
    assert cluster.pull("run") == [1] * 3


def test_a_gan_stops_after_both_of_its_models_have_stepped(cluster):
    code = (
        "critic, generator = optimizers[:2]; log = ''\n"
        "while True:\n"
        "    for _ in range(3):\n"
        "        model(next(batches)).sum().backward(); critic.step(); log += 'c'\n"
        "        if len(log) == 9: print('ready')\n"
        "    model(next(batches)).sum().backward(); generator.step(); log += 'g'"
    )
    assert BETWEEN in interrupted(cluster, LOOP + code)[0]
    (log,) = set(cluster.pull("log"))
    assert log.endswith("cccg")


def test_a_loop_whose_steps_are_all_skipped_stops_at_once(cluster):
    code = (
        "for number, data in enumerate(batches):\n"
        "    model(data).sum().backward()\n"
        "    if number < 2: optimizers[0].step()\n"
        "    if number == 30: print('ready')"
    )
    assert not interrupted(cluster, LOOP + code)[1]
