"""What only NCCL does: its host runs ahead, it connects late, and its aborts can take long."""

import threading

import pytest
from hanging import CONNECT, HEALED, TRAINING, assert_sums_are_right, failure, pids

import nbdist
from nbdist.display.current_view import redirected
from nbdist.display.terminal_view import TerminalView

pytestmark = pytest.mark.gpu

SECOND = 10**9  # in cycles of torch.cuda._sleep: on a real GPU, somewhat less


@pytest.fixture
def connected(nccl):
    nccl.run(CONNECT + "connect(world := dist.group.WORLD, other := dist.new_group())")
    return nccl


WAYS_TO_WAIT = {
    "a truth value": "if x.sum(): pass",
    "a mask": "x[x > 0]",
    "a copy to the host": "torch.empty(4).copy_(x)",
    "a full queue": "while True: x.add_(1)",
    "the device": "torch.cuda.synchronize()",
    "an event": "torch.cuda.current_stream().record_event().synchronize()",
}


@pytest.mark.telling
@pytest.mark.parametrize("wait", WAYS_TO_WAIT.values(), ids=WAYS_TO_WAIT)
def test_a_cycle_through_hosts_that_wait_for_their_gpus(connected, wait):
    message = failure(connected, f"dist.all_reduce(x, group=other if rank else world)\n{wait}")
    assert (
        "Rank 0 waits in all_reduce (line 1), which ranks 1-2 will never join: "
        "they wait in all_reduce (line 1)."
    ) in message


NOT_WAITING = {
    "a line that only looks like a wait": "torch.tensor(time.sleep(2) or 0).item()",
    "one long call on the CPU": "torch.linalg.matrix_power(torch.eye(1200), 2**40 - 1)",
    "another stream": (
        "with torch.cuda.stream(torch.cuda.Stream()):\n"
        f"        torch.cuda._sleep({3 * SECOND}); spare.sum().item()"
    ),
}


@pytest.mark.parametrize("slowness", NOT_WAITING.values(), ids=NOT_WAITING)
def test_a_host_that_is_busy_while_its_gpu_waits_gets_no_verdict(connected, slowness):
    connected.run("spare = x.clone(); spare.sum().item()")
    connected.run(
        "if rank == 0:\n"
        "    dist.all_reduce(x)\n"
        f"    {slowness}\n"
        "dist.all_reduce(torch.ones(1))\n"  # on gloo
        "if rank: dist.all_reduce(x)",
        timeout=99,
    )


def test_a_kernel_behind_a_long_computation_is_not_behind_an_open_collective(connected):
    connected.run(
        "y = x.clone()\n"
        "if rank == 0:\n"
        f"    work = dist.all_reduce(y, group=other, async_op=True)\n"
        f"    torch.cuda._sleep({3 * SECOND})\n"
        "dist.all_reduce(x)\n"
        "work.wait() if rank == 0 else dist.all_reduce(y, group=other)\n"
        "assert (x + y).tolist() == [6] * 4"
    )


def test_a_leftover_gets_its_line_though_the_gpu_is_far_behind_the_host(connected):
    code = f"if rank == 0: torch.cuda._sleep({SECOND})\nif rank == 0: dist.all_reduce(x)"
    verdict = "Rank 0 waits in all_reduce (line 2), which ranks 1-2 will never join"
    assert verdict in failure(connected, code)


def test_a_cycle_through_events_between_streams(connected):
    code = (
        "side = torch.cuda.Stream()\n"
        "with torch.cuda.stream(side): dist.all_reduce(x, group=other if rank else world)\n"
        "torch.cuda.current_stream().wait_stream(side)\n"
        "dist.all_reduce(x, group=world if rank else other)"
    )
    assert "they wait in all_reduce (line 2)" in failure(connected, code)


MISMATCHES = {
    "a message of another size": (
        "if rank < 2: (dist.send, dist.recv)[rank](x[: 4 - rank], 1 - rank)",
        "which rank 0 will never match: it passed float32[4], not float32[3]",
    ),
    "a cycle through gloo and NCCL": (
        "if rank == 1: dist.recv(torch.ones(4))\ndist.all_reduce(x); x.tolist()",
        "which rank 1 will never join: it waits in recv (line 1)",
    ),
    "a cycle through the backward pass": (
        "y = x.clone().requires_grad_()\n"
        "y.register_hook(lambda _: dist.barrier(other if rank else world))\n"
        "y.sum().backward()",
        "Rank 0 waits in barrier (line 2), which",
    ),
    "a cycle through futures": (
        "dist.all_reduce(x, group=other if rank else world, async_op=True).get_future().wait()\n"
        "x.tolist()",
        "they wait in all_reduce (line 1)",
    ),
    "a wait that times out": (
        "import datetime\n"
        "if rank: dist.all_reduce(x, async_op=True).wait(datetime.timedelta(seconds=0.5))",
        "all_reduce (line 2) was aborted",
    ),
    "a group's own timeout": (
        "import datetime\n"
        "hasty = dist.new_group(timeout=datetime.timedelta(seconds=2))\n"
        "dist.all_reduce(x, group=hasty); x.tolist()\n"
        "if rank == 1: time.sleep(999)\n"
        "dist.all_reduce(x, group=hasty); x.tolist()",
        "the group's timeout has run out",
    ),
    "a small send that finishes without its receive": (
        "if rank == 0: dist.send(x, 1)\nif rank == 1: 1 / 0",
        "Rank 0 began send, which rank 1 will never match: it raised ZeroDivisionError",
    ),
    "collectives until the GPU's queue is full": (
        "while rank: dist.all_reduce(x)",
        "all_reduce (line 1), which rank 0 will never join",
    ),
    "a thread that is joined": (
        "import threading\n"
        "thread = threading.Thread(target=lambda: dist.all_reduce(x) or x.tolist())\n"
        "if rank == 1: thread.start(); thread.join()",
        "Rank 1 waits in all_reduce (line 2), which rank",
    ),
    "splits that do not fit": (
        "dist.all_to_all_single(x.clone(), x, [2, 1, 1], [2, 1, 1])",
        "passed split sizes that do not fit",
    ),
    "a functional collective": (
        "from torch.distributed._functional_collectives import all_reduce\n"
        "for step in range(3 - (rank == 1)): y = all_reduce(x, 'sum', world) + 1",
        "all_reduce (line 2), which rank 1 will never join: it finished the cell",
    ),
    "split_group on some ranks": (
        "if rank: dist.split_group(split_ranks=[[1, 2]])",
        "in split_group (line 1), which rank 0 will never join",
    ),
    "an error inside a batch": (
        "ops = [dist.P2POp(dist.isend, x, 1), dist.P2POp(dist.isend, x.to(torch.int16), 1)]\n"
        "if rank == 0: dist.batch_isend_irecv(ops)",
        "The process groups were rebuilt.",
    ),
}


@pytest.mark.parametrize("code, verdict", MISMATCHES.values(), ids=MISMATCHES)
def test_other_hangs(connected, code, verdict):
    assert verdict in failure(connected, code)
    assert_sums_are_right(connected)


def test_no_thread_of_nccl_is_taken_for_a_worker_of_gloo(nccl):
    nccl.run(
        "from nbdist.rank.native import gloo\n"
        "before = gloo.live_workers()\n"
        "group = dist.new_group(backend='cpu:gloo,cuda:nccl')\n"
        "dist.all_reduce(torch.ones(1, device=device), group=group)\n"
        "workers = len(gloo.live_workers() - before)"
    )
    assert set(nccl.pull("workers")) == {2}


@pytest.mark.telling
def test_what_ran_behind_an_aborted_collective_is_called_suspect(connected):
    code = "dist.all_reduce(x)\nif rank == 1: 1 / 0\ndist.all_reduce(x)\ny = x * 2\ny.tolist()"
    message = failure(connected, code)
    assert "intact" not in message
    assert "On ranks 0,2, all_reduce (line 3) was aborted" in message
    assert "all that the GPU computed from line 3 on" in message


def test_an_interrupt_lets_matched_collectives_finish(connected):
    code = f"torch.cuda._sleep({SECOND})\ndist.all_reduce(x)\nx += 1\ntime.sleep(999)"
    assert HEALED in failure(connected, code, timeout=0.5)
    connected.run("assert x.tolist() == [4] * 4")


def test_a_first_use_on_a_joined_thread_gets_a_verdict_and_the_thread_ends(nccl):
    nccl.heal()
    nccl.run("from nbdist.rank.c10d import nccl_setup; usual = nccl_setup._LONGEST_PAUSE_S")
    nccl.run("nccl_setup._LONGEST_PAUSE_S = 1")  # so that it can sleep through the heal
    assert "never join" in failure(nccl, MISMATCHES["a thread that is joined"][0])
    nccl.run("nccl_setup._LONGEST_PAUSE_S = usual")
    nccl.run("while thread.ident in sys._current_frames(): time.sleep(0.01)", timeout=99)
    assert_sums_are_right(nccl)


def test_a_failed_cell_leaves_no_message_for_its_next_run(connected):
    code = "if rank == 0: work = dist.isend(x, 1)\n1 / number\nif rank == 1: dist.recv(x, 0)"
    assert "cancelled" in failure(connected, f"number = 0; x.fill_(5)\n{code}")
    connected.run(f"number = 1; x.fill_(7 - rank)\n{code}")
    assert connected.pull("x", rank=1).tolist() == [7] * 4


def test_the_outputs_of_queued_collectives_are_not_kept_alive(connected):
    connected.run(
        "from torch.distributed._functional_collectives import all_reduce\n"
        f"torch.cuda._sleep({SECOND}); before = torch.cuda.memory_allocated()\n"
        "for _ in range(10):\n"
        "    dist.all_reduce(x.new_empty(2**16), async_op=True).wait()\n"
        "    all_reduce(x.new_empty(2**16), 'sum', other).wait()\n"
        "assert torch.cuda.memory_allocated() - before < 4 * 2**18"
    )


def test_a_cell_ends_when_its_gpu_has_finished(connected):
    connected.run(f"if rank == 0: torch.cuda._sleep({2 * SECOND})\ndist.all_reduce(x)")
    connected.run("assert torch.cuda.current_stream().query()")


class Noting(TerminalView):
    def said(self):
        return "\n".join(note.text for note in self.notes)


def test_a_transfer_that_is_left_open_on_the_gpu_is_named(connected):
    with redirected(view := Noting()):
        connected.run("if rank == 0: work = dist.irecv(x, 1)")
    assert "Rank 0 left irecv (line 1) open on the GPU. Until rank 1 matches it" in view.said()
    assert "in irecv (line 1), which rank 1" in failure(connected, "torch.cuda.synchronize()")


def test_stacks_answer_while_an_abort_is_stuck_and_the_heal_does_not_wait_for_it(connected):
    before = pids(connected)
    code = (
        f"if rank == 0: torch.cuda._sleep({14 * SECOND})\ndist.all_reduce(x)\nif rank: x.tolist()"
    )
    job = connected.run(code, background=True, timeout=0.5)
    answers = []
    while not job.done:
        answers.append(connected.stacks())
        threading.Event().wait(0.2)
    with pytest.raises(nbdist.RankError, match="On rank 0, NCCL's abort had not returned"):
        job.wait()
    assert not any("no answer" in each for each in answers)
    assert pids(connected) == before
    assert_sums_are_right(connected)


GROUPS = {
    "gloo for one rank": "dist.new_group([0], backend='gloo')",
    "made by its members alone": (
        "if rank: total(dist.new_group([1, 2], use_local_synchronization=True), 2)\n"
        "else: dist.new_group([0], use_local_synchronization=True)"
    ),
    "a mesh of some ranks": (
        "mesh = dist.device_mesh.DeviceMesh('cuda', [0, 2])\n"
        "if rank != 1: total(mesh.get_group(), 2)"
    ),
    "split off": "part = dist.split_group(split_ranks=[[0, 1], [2]]); total(part, 2 - rank // 2)",
    "a batch among some members first": (
        "fresh = dist.new_group()\n"
        "op = dist.P2POp((dist.isend, dist.irecv)[rank % 2], x, 1 - rank % 2, fresh)\n"
        "if rank < 2: dist.batch_isend_irecv([op])[0].wait()"
    ),
}


@pytest.mark.telling
def test_groups_that_work_under_torchrun_work_here_and_after_a_heal(nccl):
    nccl.run(
        "def total(group, expected):\n"
        "    dist.all_reduce(y := torch.ones(1, device=device), group=group); assert y == expected"
    )
    for _ in range(2):
        for code in GROUPS.values():
            nccl.run(code, timeout=99)
        assert nccl.heal() == HEALED
        nccl.run("total(part, 2 - rank // 2)")


def test_transfers_overtake_collectives_where_they_do_under_torchrun(connected):
    """Without `device_id`, the old backend has a communicator for each pair."""
    connected.run("is_old = world._get_backend(device).name() == 'nccl'")
    code = (
        "if rank == 0: work = dist.irecv(x.clone(), 1)\n"
        "dist.all_reduce(x)\n"
        "if rank == 1: dist.send(x, 0)\n"
        "if rank == 0: work.wait()"
    )
    if connected.pull("is_old", rank=0):
        connected.run(code, timeout=99)
    else:
        assert "Rank 0 waits in irecv (line 1), which rank 1 will never" in failure(connected, code)


def test_a_heal_keeps_a_groups_nccl_config_even_on_a_replaced_rank(nccl):
    nccl.run(
        "options = dist.ProcessGroupNCCL.Options(True); options.config.max_ctas = 4\n"
        "tuned = dist.new_group(backend='nccl', pg_options=options); del options"
    )
    failure(nccl, "import os\nif rank == 1: os._exit(1)")
    nccl.refill("tuned", rank=0, into=1)
    nccl.run(
        "options = tuned._get_backend(device).options\n"
        "assert options.config.max_ctas == 4 and options.is_high_priority_stream"
    )


OUT_OF_RANGE = "x[torch.tensor([9], device=device)]"


@pytest.mark.telling
def test_a_sticky_error_costs_only_what_that_rank_had_on_its_gpu(connected):
    connected.run("shard = torch.full((2,), rank)\ndef double(): return shard * 2")
    connected.run("own = x + 1", ranks=1)
    before = pids(connected)
    message = failure(connected, f"pass\nif rank == 1: {OUT_OF_RANGE}.item()\ndist.barrier()")
    assert "Rank 1 has lost the GPU at line 2 (CUDA error: device-side assert" in message
    kept, lost = message.split("carried over from the CPU: ")[1].split("; lost")
    assert {"shard", "double", "other"} <= set(
        kept.split(", ")
    ) and ": x, own. Ranks 0,2 kept" in lost
    assert [a == b for a, b in zip(before, pids(connected), strict=True)] == [True, False, True]
    assert "\n  %nbdist refill" in message
    connected.refill()
    connected.run("dist.all_reduce(x, group=other); assert x[0] == 3 and double()[0] == 2 * rank")


def test_a_sticky_error_after_the_cells_last_call_fails_that_cell(connected):
    connected.run("index = torch.tensor([0], device=device); note = 'kept'")
    code = f"torch.cuda._sleep({SECOND // 2}); y = x[index.add_(9)]"
    assert "lost the GPU" in failure(connected, code)
    connected.run("dist.barrier(other)")
    assert connected.pull("note") == ["kept"] * 3
    assert_sums_are_right(connected)


def test_a_sticky_error_in_what_ran_behind_an_abort_is_dealt_with_too(connected):
    connected.run("index = torch.tensor([1], device=device); note = 'kept'")
    code = "if rank == 0: dist.all_reduce(x); y = x[index.add_(9)]"
    assert "Rank 0 has lost the GPU at a line that is not known" in failure(connected, code)
    assert connected.pull("note") == ["kept"] * 3
    assert_sums_are_right(connected)


@pytest.mark.parametrize(
    "use",
    [
        "dist.all_reduce(x, group=other)",
        "if rank < 2: (dist.send, dist.recv)[rank](x, 1 - rank, group=other)",
    ],
)
def test_the_watch_keeps_no_destroyed_groups_backend(connected, use):
    """Its destructor can end a rank that has lost its GPU, before anything is carried over."""
    connected.run("import weakref; held = weakref.ref(backend := other._get_backend(device))")
    connected.run(use)
    connected.run("from nbdist.rank.hangs import gloo_watch; assert gloo_watch._readings(set())")
    connected.run("dist.destroy_process_group(other); del other, backend")
    connected.run("assert held() is None")


LEFT_TO_FREE = {
    "a transfer's tensor": "if rank < 2: (dist.send, dist.recv)[rank](x.clone(), 1 - rank)",
    "a batch's tensors": (
        "ring = (dist.isend, x.clone(), (rank + 1) % 3), (dist.irecv, x.clone(), (rank - 1) % 3)\n"
        "[work.wait() for work in dist.batch_isend_irecv([dist.P2POp(*each) for each in ring])]\n"
        "del ring"
    ),
    "a future's tensor": "dist.all_reduce(x.clone(), async_op=True).get_future().wait()",
    "a destroyed group": "dist.destroy_process_group(other); del other",
}


@pytest.mark.parametrize("code", LEFT_TO_FREE.values(), ids=LEFT_TO_FREE)
def test_variables_are_carried_over_whatever_the_cell_has_let_go_of(connected, code):
    """Without a GPU, torch ends a process that frees a tensor which two streams have used."""
    cell = f"note = 'kept'\n{code}\nif rank == 1: {OUT_OF_RANGE}.item()"
    assert "lost the GPU" in failure(connected, cell)
    assert connected.pull("note") == ["kept"] * 3
    assert_sums_are_right(connected)


class InterruptingTheRebuild(TerminalView):
    """Interrupts once, and lets the rank that holds the rebuild up go on."""

    def __init__(self, go):
        super().__init__()
        self.go = go

    def show_live(self):
        if self.status.startswith("Rebuilding") and not self.go.exists():
            self.interrupt()
            self.go.touch()


def test_what_was_carried_over_from_a_lost_gpu_outlasts_an_interrupted_heal(connected, tmp_path):
    connected.push(go=tmp_path / "go")
    connected.run("note = 'kept'")
    connected.run(
        "import time\n"
        "from nbdist.rank.recovery import heal\n"
        "confirm = heal.confirm_nccl\n"
        "def held_up(*args):\n"
        "    while not go.exists(): time.sleep(0.05)\n"
        "    return confirm(*args)\n"
        "heal.confirm_nccl = held_up",
        ranks=0,
    )
    given_up = pytest.raises(nbdist.ClusterError, match="The heal did not finish")
    with redirected(InterruptingTheRebuild(tmp_path / "go")), given_up:
        connected.run(f"if rank == 1: {OUT_OF_RANGE}.item()")
    connected.run("heal.confirm_nccl = confirm", ranks=0)  # the next test has the same ranks
    connected.heal()
    assert connected.pull("note") == ["kept"] * 3
    assert_sums_are_right(connected)


@pytest.mark.parametrize("fault", [f"{OUT_OF_RANGE}.item()", "os._exit(1)"])
def test_a_rank_that_fails_while_the_groups_connect_is_replaced(connected, fault):
    connected.run(
        f"from nbdist.rank.recovery import heal\nheal.confirm_nccl = lambda _: {fault}", ranks=1
    )
    before = pids(connected)
    assert "Rank 1 was replaced" in connected.heal()
    assert [a == b for a, b in zip(before, pids(connected), strict=True)] == [True, False, True]
    if fault != "os._exit(1)":
        connected.run("assert other.size() == 3", ranks=1)
    connected.refill("other", rank=0, into=1)
    connected.run("dist.all_reduce(y := torch.ones(1, device=device), group=other); assert y == 3")


def test_a_heal_does_not_follow_the_users_current_device(connected):
    connected.run("torch.cuda.set_device(0)")
    assert "never join" in failure(connected, "if rank: dist.all_reduce(x)")
    connected.run("dist.all_reduce(y := torch.ones(1, device=device), group=other); assert y == 3")
    connected.run("assert torch.cuda.current_device() == 0; torch.cuda.set_device(device)")


def test_an_out_of_memory_error_does_not_pin_gpu_memory(nccl):
    code = "def f():\n  y = torch.ones(2**26, device=device); y.new_empty(2**40)\nf()"
    assert "OutOfMemoryError" in failure(nccl, code)
    nccl.run("assert torch.cuda.memory_allocated() < 2**26")


def test_the_watchdog_may_not_end_the_process_or_sleep_with_a_lock(nccl):
    nccl.run("settings = dict(os.environ)")
    settings = nccl.pull("settings", rank=0)
    for name in ("ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "WAIT_TIMEOUT_DUMP_MILSEC"):
        assert settings[f"TORCH_NCCL_{name}"] == "0"


def test_a_heal_prints_nothing(connected, capfd):
    for wait in ("pass", "x.tolist()"):
        failure(connected, f"if rank: dist.all_reduce(x); {wait}")
    connected.run("import gc; gc.collect(); dist.all_reduce(x)")
    assert tuple(capfd.readouterr()) == ("", "")


def test_a_group_of_the_users_own_is_watched_from_its_first_call():
    with nbdist.start(nproc=2, device="cuda", share_gpus=True, backend="none") as cluster:
        cluster.run("dist.init_process_group('nccl'); x = torch.ones(1, device=device)")
        assert HEALED in failure(cluster, "if rank == 0: dist.all_reduce(x)")
        assert HEALED in failure(cluster, "if rank == 0: dist.send(x, 1)")
        assert_sums_are_right(cluster)


def test_ddp_over_gloo_on_gpus_gets_a_verdict():
    with nbdist.start(nproc=2, device="cuda", share_gpus=True, backend="gloo") as cluster:
        cluster.run(TRAINING + "model, optimizer = build(); train(model, optimizer, range(3))")
        assert "will never join" in failure(cluster, "train(model, optimizer, range(1 + rank))")


def test_a_hang_across_nodes(slurm):
    options = {"nnodes": 2, "nproc": 1, "device": "cuda", "share_gpus": True}
    with nbdist.start(launcher="slurm", **options) as cluster:
        assert_sums_are_right(cluster)
        cluster.run("x = torch.ones(4, device=device)")
        message = failure(cluster, "dist.recv(x, 1 - rank)")
        assert "Rank 0 waits in recv (line 1), which rank 1 will never match" in message
        assert "never join" in failure(cluster, "if rank: dist.all_reduce(x)")
        assert_sums_are_right(cluster)
