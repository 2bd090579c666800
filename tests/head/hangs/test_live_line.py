"""A wait that gets no verdict gets a line that says who waits, where and why, on gloo and NCCL."""

import os
import re
import signal

import pytest
from hanging import CONNECT, assert_sums_are_right, failure, open_gate, pids

import nbdist
from nbdist.display.terminal_view import TerminalView
from nbdist.options.cell import CellOptions


class Reading(TerminalView):
    """Calls `then` once the live line matches."""

    def __init__(self, pattern, then):
        super().__init__()
        self.pattern, self.then = pattern, then
        self.said, self.matched = "", False

    def update(self, progress, logs):
        if progress.status and not self.matched:
            self.said = progress.status
            if re.search(self.pattern, self.said):
                self.matched = True
                self.then()


def assert_line(cluster, code, line, then):
    """`then` lets the cell end well, so a verdict would have been false. … stands for anything."""
    view = Reading(".*".join(map(re.escape, line.split("…"))), then)
    try:
        cluster.run_cell(code, CellOptions(timeout=30), view)
    finally:
        assert view.matched, view.said


@pytest.fixture
def gate(ranks, tmp_path):
    ranks.run(CONNECT + "connect(dist.group.WORLD, other := dist.new_group())")
    gate = open_gate(ranks, tmp_path)
    ranks.run(
        "import asyncio, datetime, queue\n"
        "def pause():\n    while not go(): time.sleep(0.05)\n"
        "def soon(job):\n    threading.Thread(target=lambda: (pause(), job()), name='soon').start()"
    )
    return gate


LATE = "if rank == 1: pause()\n"
WAITS = {
    "a thread, while the cell goes on": (
        f"{LATE}thread = threading.Thread(target=lambda: dist.barrier(), name='aside')\n"
        "thread.start(); thread.join(99)",
        "waited … in barrier (line 2) for rank 1 (line 1, in pause …). "
        "No verdict: it is thread aside that waits, and the cell may go on without it.",
    ),
    "an await with a deadline": (
        f"{LATE}await asyncio.wait_for(asyncio.to_thread(dist.barrier), 99)",
        "waited … in barrier (line 2) for rank 1 … No verdict: it is thread asyncio_",
    ),
    "an await": (
        f"{LATE}await asyncio.to_thread(dist.barrier)",
        "waited … in barrier (line 2) for rank 1 … No verdict: rank 1 is still running.",
    ),
    "receives beside a thread that reads a queue": (
        "jobs = queue.Queue()\n"
        "def reader(): jobs.get()()\n"
        "thread = threading.Thread(target=reader, name='reader'); thread.start()\n"
        "if rank == 2: soon(lambda: jobs.put(lambda: [dist.send(x, to) for to in (0, 1)]))\n"
        "if rank < 2: dist.recv(x, 2); x.tolist(); jobs.put(int)\n"
        "thread.join(99 * (rank < 2))",
        "Ranks 0-1 have waited … in recv (line 5) for rank 2 … thread reader or soon on rank 2",
    ),
    "a timeout of its own": (
        f"{LATE}dist.all_reduce(x, async_op=True).wait(datetime.timedelta(seconds=99))",
        "waited … in all_reduce (line 2) for rank 1 … No verdict: the wait has a timeout",
    ),
    "a receive with a timeout": (
        f"{LATE}if rank == 0: dist.irecv(x, 1).wait(datetime.timedelta(seconds=99))\n"
        "if rank == 1: dist.send(x, 0)",
        "Rank 0 has waited … in recv (line 2) for rank 1 … the wait has a timeout of its own",
    ),
    "polling": (
        f"{LATE}work = dist.all_reduce(x, async_op=True)\n"
        "while not work.is_completed(): time.sleep(0.01)\nwork.wait()",
        "waited … in a loop that polls all_reduce (line 3) for rank 1 … such a loop may give up",
    ),
    "a store": (
        "store = dist.HashStore()\n"
        "if rank == 0: soon(lambda: store.set('key', '')); store.get('key')",
        "Rank 0 has waited … in store.get (line 2). No verdict: it waits on a store",
    ),
    "a store, on another thread": (
        "store = dist.HashStore()\n"
        "if rank == 0: soon(lambda: store.set('k', '')); await asyncio.to_thread(store.get, 'k')",
        "Rank 0 has waited … in store.get (line 2). No verdict: it waits on a store",
    ),
    "polling a store": (
        "store = dist.HashStore()\n"
        "if rank == 0: soon(lambda: store.set('key', ''))\n"
        "while rank == 0 and not store.check(['key']): time.sleep(0.01)",
        "Rank 0 has waited … in a loop that polls a store (line 3). No verdict: it waits on a",
    ),
    "beside a thread that never stops communicating": (
        "on_cpu = dist.new_group(backend='gloo'); done = torch.zeros(1)\n"
        "def chat():\n"
        "    while not done: time.sleep(0.1); dist.all_reduce(done.fill_(go()), group=on_cpu)\n"
        "thread = threading.Thread(target=chat); thread.start()\n"
        f"{LATE}dist.barrier(); thread.join()",
        "waited … in barrier (line 6…) for rank 1…. No verdict: ",
    ),
}


@pytest.mark.parametrize("code, line", WAITS.values(), ids=WAITS)
def test_a_wait_without_a_verdict_gets_a_line(ranks, gate, code, line):
    assert_line(ranks, code, line, gate.touch)
    assert_sums_are_right(ranks)


AWAITS = {
    "to_thread": "await asyncio.to_thread(dist.barrier)",
    "an executor": "await asyncio.get_running_loop().run_in_executor(None, dist.barrier)",
    "asyncio.run": "asyncio.run(wait())",
}


@pytest.mark.parametrize("code", AWAITS.values(), ids=AWAITS)
def test_a_cell_that_awaits_nothing_but_a_hung_thread_gets_a_verdict(ranks, code):
    before = pids(ranks)
    wait = "import asyncio\nasync def wait(): await asyncio.to_thread(dist.barrier)\n"
    message = failure(ranks, f"{wait}if rank == 0: {code}")
    assert re.match(r"Rank 0 waits in barrier \(line [23]\), which rank", message)
    assert pids(ranks) == before
    assert_sums_are_right(ranks)


def test_stacks_show_an_await_and_its_thread(ranks, gate):
    seen = []

    def look():
        seen.append(ranks.stacks())
        gate.touch()

    assert_line(ranks, f"{LATE}await asyncio.to_thread(dist.barrier)", "Ranks 0,2 have", look)
    assert "idle" not in seen[0]
    assert "    await asyncio.to_thread(dist.barrier)\n" in seen[0]
    assert re.search(r"and its thread asyncio_\d+ at\n(  inside .*\n)+.*in barrier", seen[0])


def test_a_rank_that_does_not_answer_is_named_although_nobody_is_seen_to_wait(ranks):
    pid = pids(ranks)[1]
    code = "import signal\nif rank == 1: os.kill(os.getpid(), signal.SIGSTOP)"
    line = "Rank 1 has not answered for … stopped, or in C code that holds the GIL. No verdict"
    assert_line(ranks, code, line, lambda: os.kill(pid, signal.SIGCONT))


def test_a_wait_behind_a_closed_gate_gets_a_line(tmp_path):
    with nbdist.start(nproc=2, device="cpu", env={"NBDIST_NATIVE": "off"}) as cluster:
        gate = open_gate(cluster, tmp_path)
        code = (
            "while rank == 1 and not go(): time.sleep(0.05)\n"
            "dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()"
        )
        line = "Rank 0 has waited … in all_reduce (line 2) for rank 1 … inside torch's C++ code"
        assert_line(cluster, code, line, gate.touch)


def test_a_wait_in_a_group_that_cannot_be_watched_gets_a_line(cluster, tmp_path):
    cluster.restart(backend="none")
    gate = open_gate(cluster, tmp_path)
    cluster.run(
        f"dist.init_process_group('gloo', 'file://{tmp_path}/store', rank=(rank+1)%3, world_size=3)"
    )
    code = "while rank == 2 and not go(): time.sleep(0.05)\ndist.barrier()"
    line = "Ranks 0-1 have waited … in barrier (line 2). No verdict: your default group numbers"
    assert_line(cluster, code, line, gate.touch)


BACKEND = """
class Theirs(dist.ProcessGroup):
    def getBackendName(self): return "theirs"
    def barrier(self, opts):
        while not go(): time.sleep(0.05)
dist.Backend.register_backend("theirs", lambda store, *place: Theirs(*place[:2]), devices=["cpu"])
theirs = dist.new_group(backend="theirs")
"""


def test_a_wait_on_a_backend_that_cannot_be_watched_gets_a_line(cluster, tmp_path):
    gate = open_gate(cluster, tmp_path)
    cluster.run(BACKEND)
    line = (
        "Ranks 0-2 have waited … in barrier (line 1…). No verdict: nbdist cannot watch the backend"
    )
    assert_line(cluster, "dist.barrier(theirs)", line, gate.touch)


def test_a_bug_in_a_probe_is_not_blamed_on_torch_and_costs_only_that_round(cluster, capfd):
    cluster.run(
        "from nbdist.rank.hangs import stacks\n"
        "def once(frames, place=stacks.place): stacks.place = place; frames.missing\n"
        "stacks.place = once"
    )
    assert "will never join" in failure(cluster, "if rank == 0: dist.barrier()")
    said = "".join(capfd.readouterr())
    assert "probing rank 0 failed (AttributeError" in said and "private name" not in said
