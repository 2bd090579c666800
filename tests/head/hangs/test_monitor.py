"""Hangs and slow ranks on gloo alone. What every backend does is in tests/hangs."""

import pytest
from hanging import HEALED, assert_sums_are_right, failure, open_gate, pids, run_until_waited

HANGS = {
    "a recv from anyone": ("if rank == 0: dist.recv(torch.ones(2))", "Rank 0 waits in recv"),
    "tags that differ": (
        "if rank == 0: dist.send(torch.ones(2), 1, tag=1)\n"
        "if rank == 1: dist.recv(torch.ones(2), 0, tag=2)",
        "Rank 0 waits in send (line 1), which rank 1 will never match: it waits in recv (line 2).",
    ),
    "an isend whose handle is dropped": (
        "if rank == 0: dist.isend(torch.ones(2), 1)\ndist.barrier()\n"
        "if rank == 1: dist.recv(torch.ones(2), 0)",
        "Rank 1 waits in recv (line 3)",
    ),
    "async collectives that differ": (
        "x = torch.ones(4)\n"
        "w = dist.all_reduce(x, async_op=True) if rank else dist.broadcast(x, 0, async_op=True)",
        "it called broadcast in its place",
    ),
    "a monitored barrier": ("if rank == 1: dist.monitored_barrier()", "in monitored_barrier"),
    "a thread that is joined": (
        "import threading\nthread = threading.Thread(target=dist.barrier)\n"
        "if rank == 0: thread.start(); thread.join()",
        "Rank 0 waits in barrier (line 3)",
    ),
    "a job in a pool": (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "with ThreadPoolExecutor(1) as pool:\n"
        "    if rank == 0: pool.submit(dist.barrier).result()",
        "Rank 0 waits in barrier (line 3)",
    ),
    "idle library threads": (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor(); pool.submit(int).result()\n"
        "batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))\n"
        "if rank == 0: dist.barrier()",
        "Rank 0 waits in barrier (line 4)",
    ),
    "a monitor thread of the user's": (
        "import threading, time\n"
        "def beat():\n    while True: time.sleep(0.1)\n"
        "threading.Thread(target=beat, daemon=True).start()\n"
        "if rank == 0: dist.barrier()",
        "Rank 0 waits in barrier (line 5)",
    ),
    "tensors of different sizes": (
        "dist.all_reduce(torch.ones(40 if rank == 1 else 400))",
        "Rank 1 passed float32[40] to all_reduce (line 1).",
    ),
    "a message longer than its receiver": (
        "if rank == 0: dist.send(torch.ones(40), 1)\nif rank == 1: dist.recv(torch.ones(4), 0)",
        "rank 1 was sent more than its tensor holds",
    ),
    "a message that overflows before its recv has returned": (
        "from nbdist.rank.c10d import counters; from nbdist.rank.native import gloo\n"
        "def late(*arguments, track=counters.track):\n"
        "    while rank == 1 and not gloo.stopped_by: pass\n"
        "    track(*arguments)\n"
        "counters.track = late\n"
        "if rank == 0: dist.send(torch.ones(40), 1)\nif rank == 1: dist.recv(torch.ones(4), 0)",
        "rank 1 was sent more than its tensor holds",
    ),
    "a send on a connection that has overflowed": (
        "from nbdist.rank.native import gloo\n"
        "if rank == 0: dist.send(torch.ones(40), 1)\n"
        "if rank == 1:\n"
        "    work = dist.irecv(torch.ones(4), 0)\n"
        "    while not gloo.stopped_by: pass\n"
        "    dist.send(torch.ones(4), 0)",
        "differ in size",
    ),
}


@pytest.mark.parametrize("code, verdict", HANGS.values(), ids=HANGS)
def test_a_hang_gets_a_verdict_and_costs_nothing(cluster, code, verdict):
    cluster.run("kept = rank")
    before = pids(cluster)
    message = failure(cluster, code)
    assert verdict in message
    assert HEALED in message
    assert "Connection" not in message and "KeyboardInterrupt" not in message
    assert pids(cluster) == before
    assert cluster.pull("kept") == [0, 1, 2]
    assert_sums_are_right(cluster)
    cluster.run("dist.barrier(dist.new_group())", timeout=99)


def test_the_root_error_comes_first_and_alone(kernel):
    cell = kernel.fail("%%distributed\nif rank == 1: 1 / 0\ndist.all_reduce(torch.ones(2))")
    assert cell.error.index("ZeroDivisionError: division") < cell.error.index("will never join")
    assert cell.text.count("Traceback") == 1


def test_freeing_a_rank_from_the_store_prints_nothing(kernel):
    cell = kernel.fail("%%distributed\nif rank == 0: dist.new_group()")
    assert "[rank" not in cell.text
    assert "from C" in kernel.run("%%distributed\nimport os; os.write(2, b'from C\\n');").text


def test_a_hang_in_an_earlier_cells_function_names_both_lines(cluster):
    cluster.run("def total():\n    dist.barrier()")
    assert "(line 2, in total at line 2 of cell 1)" in failure(cluster, "pass\nif rank: total()")


@pytest.fixture
def gate(cluster, tmp_path):
    return open_gate(cluster, tmp_path)


def test_a_loop_of_short_waits_is_not_one_long_wait(cluster):
    code = (
        "import time\n"
        "for _ in range(40):\n"
        "    if rank == 0: time.sleep(0.1); dist.send(torch.ones(1), 1)\n"
        "    if rank == 1: dist.recv(torch.ones(1), 0)"
    )
    assert run_until_waited(cluster, code, lambda: None) == ""


def test_a_thread_may_join_after_its_rank_has_ended_the_cell(cluster, gate):
    code = (
        "def late():\n    while not go(): time.sleep(0.05)\n    dist.barrier()\n"
        "threading.Thread(target=late, name='late').start() if rank == 1 else dist.barrier()"
    )
    assert "its thread late is still running" in run_until_waited(cluster, code, gate.touch)


def test_a_slow_callback_of_a_collective_is_slow(cluster, gate):
    code = (
        "def callback(_):\n    while rank == 1 and not go(): time.sleep(0.05)\n"
        "work = dist.all_reduce(torch.ones(2), async_op=True)\n"
        "work.get_future().then(callback).wait()\n"
        "dist.barrier()"
    )
    assert "waited" in run_until_waited(cluster, code, gate.touch)


def test_the_verdict_warns_of_a_tensor_that_is_partly_reduced(cluster):
    message = failure(cluster, "if rank: dist.all_reduce(torch.ones(12))")
    assert message.endswith("given to all_reduce may be partly reduced: compute it again.")


def test_a_failed_cell_leaves_no_message_for_its_next_run(cluster):
    code = "if rank == 0: work = dist.isend(x, 1)\n1 / number\nif rank == 1: dist.recv(x, 0)"
    assert "cancelled" in failure(cluster, f"number = 0; x = torch.tensor([1])\n{code}")
    cluster.run(f"number = 1; x = torch.tensor([2 - rank])\n{code}")
    assert cluster.pull("x", rank=1).item() == 2


def test_a_checkpoint_saved_in_the_background_is_left_alone(cluster, tmp_path):
    cluster.run(
        "import torch.distributed.checkpoint as dcp, threading\n"
        "go = threading.Event()\n"
        "class Late(dcp.FileSystemWriter):\n"
        "    def prepare_local_plan(self, plan):\n"
        "        if rank == 1: go.wait()\n"
        "        return super().prepare_local_plan(plan)\n"
        f"saving = dcp.async_save({{'x': torch.ones(9)}}, storage_writer=Late({str(tmp_path)!r}))"
    )
    cluster.run("import time; time.sleep(0.5)")
    cluster.run("go.set(); saving.result()")


def test_a_wait_with_its_own_timeout_is_left_to_run_out(cluster):
    code = (
        "import datetime\n"
        "if rank == 0:\n"
        "    try: dist.irecv(torch.ones(1), 1).wait(datetime.timedelta(seconds=1.5))\n"
        "    except RuntimeError: gave_up = True"
    )
    cluster.run(code)
    assert cluster.pull("gave_up", rank=0)
    assert_sums_are_right(cluster)  # although gloo closes its connections on a timeout


def test_an_isend_stays_open_across_cells_and_ordinary_errors(cluster):
    cluster.run("sending = dist.isend(torch.arange(2e7), 1)", ranks=0)
    assert_sums_are_right(cluster)
    assert "rebuilt" not in failure(cluster, "dist.barrier(); 1 / 0")
    cluster.run("x = torch.zeros(20_000_000); dist.recv(x, 0); assert x[77] == 77", ranks=1)
    cluster.run("sending.wait()", ranks=0)


def test_uneven_sends_and_monitored_barriers_are_not_taken_for_collectives(cluster):
    cluster.run("dist.monitored_barrier()")
    cluster.run(
        "if rank < 2: [(dist.send, dist.recv)[rank](torch.ones(1), 1 - rank, tag=t)"
        " for t in (1, 2)]"
    )
    # Straight to the backend, past the wrappers that count.
    cluster.run(
        "backend = dist.group.WORLD._get_backend(device)\n"
        "if rank < 2: (backend.send, backend.recv)[rank]([torch.ones(1)], 1 - rank, 0).wait()"
    )
    assert_sums_are_right(cluster)


def test_a_subgroup_made_under_ranks_does_not_upset_later_ones(cluster):
    cluster.run("pair = dist.new_group([0, 1]); dist.barrier(pair)", ranks="0-1")
    cluster.run("dist.barrier(dist.new_group())", timeout=99)


def test_a_torch_without_the_flight_recorder_loses_only_the_verdict(kernel):
    kernel.run("%%distributed\ndel torch._C._distributed_c10d._dump_fr_trace_json")
    cell = kernel.begin("%%distributed\nif rank == 0: dist.barrier()")
    kernel.follow(
        cell, lambda _: any("Hangs go unnoticed" in str(m["content"]) for m in cell.messages)
    )
    kernel.interrupt()
    assert HEALED in kernel.finish(cell).error
    kernel.run("%%distributed\ndist.barrier()")


def test_stacks_fold_equal_ranks_during_a_cell(cluster, gate):
    seen = []

    def look():
        seen.append(cluster.stacks())
        gate.touch()

    assert cluster.stacks() == "[ranks 0-2] idle"
    cluster.run("def step():\n    dist.barrier()")
    run_until_waited(cluster, "while rank == 1 and not go(): time.sleep(0.05)\nstep()", look)
    lines = seen[0].splitlines()
    assert lines[:5] == [
        "[ranks 0,2] at",
        "  <cell 3>, line 2",
        "    step()",
        "  <cell 2>, line 2, in step",
        "    dist.barrier()",
    ]
    assert "[rank 1] at" in lines and "nbdist" not in seen[0]


RANDOM_PROGRAM = """
import random, time
shared, own = random.Random(seed), random.Random(seed * 10 + rank)
teams = [(None, [0, 1, 2]), *((dist.new_group(each), each) for each in ([0, 1], [1, 2]))]
open_works = []
for _ in range(12):
    group, members = shared.choice(teams)
    kind = shared.choice(["all_reduce", "broadcast", "reduce", "send", "isend", "async", "new"])
    (first, second), x = shared.sample(members, 2), torch.ones(shared.choice([1, 2_000_000]))
    time.sleep(own.choice([0, 0, 0, 0, 0.6]))
    if kind == "new":
        fresh = dist.new_group(members)
        if rank in members: dist.barrier(fresh); dist.destroy_process_group(fresh)
    elif rank not in members: pass
    elif kind == "all_reduce": dist.all_reduce(x, group=group)
    elif kind == "broadcast": dist.broadcast(x, first, group)
    elif kind == "reduce": dist.reduce(x, first, group=group)
    elif kind == "async": open_works.append(dist.all_reduce(x, group=group, async_op=True))
    elif rank == second: dist.recv(x, first, group)
    elif rank == first and kind == "send": dist.send(x, second, group)
    elif rank == first: open_works.append(dist.isend(x, second, group))
"""


@pytest.mark.parametrize("seed", range(2))
def test_a_random_program_that_matches_gets_no_verdict(cluster, seed):
    cluster.push(seed=seed)
    cluster.run(RANDOM_PROGRAM)
    cluster.run("for work in open_works: work.wait()")
