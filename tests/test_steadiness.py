"""Interrupts at any moment, and unkind machines."""

import os
import random
import subprocess
import time

import pytest
from live_kernel import Kernel, is_gone, wait_until

SUM = "%%distributed\nx = torch.ones(1); dist.all_reduce(x); assert x.item() == world_size == 2"
START = "%nbdist start --nproc 2 --device cpu"
STEPS = {
    "start": START,
    "restart": "%nbdist restart",
    "run": "%%distributed\nfor _ in range(100): dist.all_reduce(torch.ones(9)); print(rank)",
    "push": "%nbdist push big",
    "heal": "%nbdist heal",
    "stop": "%nbdist stop",
}

# An interrupt that lands in ipykernel's own code, around the cell, can lose the cell's reply.
FENCED = """
import signal
code = get_ipython().transform_cell({step!r})
try:
    print("begun", flush=True)
    exec(code)
finally:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
"""


@pytest.mark.parametrize("step", STEPS)
def test_an_interrupt_at_any_moment_leaves_a_working_cluster_or_none(new_kernel, step):
    kernel, chance = new_kernel, random.Random(step)
    kernel.run("import nbdist; big = bytes(30_000_000)")
    longest = None
    for _ in range(4 if step in ("start", "stop") else 10):
        kernel.run("%nbdist stop" if step == "start" else START)
        began = time.monotonic()
        cell = kernel.begin(FENCED.format(step=STEPS[step]))
        kernel.follow(cell, lambda cell: cell.stdout)
        if longest:  # the first round only measures the step
            time.sleep(chance.uniform(0, longest))
            kernel.interrupt()
        kernel.finish(cell)
        longest = longest or time.monotonic() - began
        assert "nbdist has a bug" not in cell.text
        assert cell.status == "ok" or "nterrupt" in cell.error, cell.text

        if kernel.run("nbdist.current() is None").text == "True\n":
            assert all(map(is_gone, kernel.process.children(recursive=True)))
        else:
            kernel.run(SUM)


def test_a_long_path_with_spaces_and_a_home_that_cannot_be_written_work(tmp_path):
    scratch = tmp_path / ("a folder with spaces and 'quotes' " * 4)
    scratch.mkdir()
    homeless = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"), "/proc/nowhere")
    with Kernel(cwd=scratch, env={"TMPDIR": str(scratch), **homeless}) as kernel:
        kernel.run(f"%load_ext nbdist\n{START}")
        kernel.run(SUM)
        kernel.run("import nbdist; assert nbdist.current().client[:]['rank'] == [0, 1]")
        processes = kernel.process.children(recursive=True)
    wait_until(lambda: all(map(is_gone, processes)))
    assert list(scratch.glob("nbdist*")) == []


@pytest.fixture
def small_disk(tmp_path):
    if os.geteuid():
        pytest.skip("mounting a small disk needs root")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_costs_only_the_logs_and_says_so(small_disk):
    with Kernel(env={"TMPDIR": str(small_disk)}) as kernel:
        kernel.run(f"%load_ext nbdist\n{START}")
        flood = kernel.run("%%distributed\nfor i in range(300_000): print(rank, i)")
        assert "[rank 1] 1 299999" in flood.text
        assert "No space left on device" in flood.text
        kernel.run(SUM)
        kernel.run("%nbdist restart")
        kernel.run("%nbdist stop")

        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(2**21))
        error = kernel.fail(START).error
        assert "No space left on device" in error
        assert "TMPDIR" in error
