import os
import signal

import psutil
import pytest
from live_kernel import Kernel, is_gone, wait_until

LEAVE_CHILDREN = """%%distributed --nproc 2 --device cpu
import subprocess, tempfile
subprocess.Popen(["sleep", "600"])
subprocess.run("setsid sleep 600 &", shell=True)
folder = tempfile.TemporaryDirectory()
unflushed = open(f"rank{rank}.txt", "w")
unflushed.write("kept");
"""


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "tmp").mkdir()
    return tmp_path / "tmp"


@pytest.fixture
def lone_kernel(tmp_path, scratch):
    with Kernel(cwd=tmp_path, env={"TMPDIR": str(scratch)}) as kernel:
        kernel.run("%load_ext nbdist")
        yield kernel


@pytest.mark.parametrize("ending", ["stop", "restart the kernel", "kill the kernel"])
def test_nothing_outlives_the_cluster(lone_kernel, tmp_path, scratch, ending):
    lone_kernel.run(LEAVE_CHILDREN)
    processes = lone_kernel.process.children(recursive=True)
    assert sum(process.name() == "sleep" for process in processes) == 4
    if ending == "stop":
        lone_kernel.run("%nbdist stop")
        assert all(map(is_gone, processes))
        lone_kernel.run("import nbdist; assert nbdist.current() is None")
    elif ending == "restart the kernel":
        lone_kernel.manager.restart_kernel()
    else:
        lone_kernel.run("%%distributed\nimport signal; signal.signal(15, signal.SIG_IGN);")
        lone_kernel.begin("%%distributed\nopen('busy', 'w')\nwhile True: pass")
        wait_until((tmp_path / "busy").exists)
        lone_kernel.process.kill()
    wait_until(lambda: all(map(is_gone, processes)), "the processes to end", 15)
    assert list(scratch.iterdir()) == []
    assert (tmp_path / "rank1.txt").read_text() == "kept"


@pytest.mark.parametrize("generations_up", [1, 2, 3], ids=["forkserver", "agent", "head"])
def test_a_lost_process_is_reported_and_a_restart_works(lone_kernel, generations_up):
    lone_kernel.run(LEAVE_CHILDREN)
    processes = lone_kernel.process.children(recursive=True)
    pid = lone_kernel.run("import nbdist; print(nbdist.current().status().ranks[0].pid)").stdout
    family = [psutil.Process(int(pid)), *psutil.Process(int(pid)).parents()]
    os.kill(family[generations_up].pid, signal.SIGKILL)
    below = [process for process in processes if process not in family[generations_up:]]
    wait_until(lambda: all(map(is_gone, below)), "the processes below it to end", 15)

    error = lone_kernel.fail("%%distributed\npass").error
    assert "was killed by SIGKILL" in error
    assert "%nbdist restart" in error
    lone_kernel.run("%nbdist restart")
    assert lone_kernel.run("%%distributed\ndist.barrier(); world_size").text == "[ranks 0-1] 2\n"


def test_the_heads_log_shows_while_the_head_is_stuck_and_after_its_death(lone_kernel):
    lone_kernel.run("%%distributed --nproc 1 --device cpu\npass")
    pid = lone_kernel.run("import nbdist; print(nbdist.current().connection.process.pid)").stdout
    head = psutil.Process(int(pid))
    head.suspend()
    try:
        log = lone_kernel.run("%nbdist logs --head").stdout
    finally:
        head.kill()
    assert log.splitlines()[0].endswith("/head.log") and "-> READY" in log
    assert "was killed by SIGKILL" in lone_kernel.fail("%%distributed\npass").error
    assert lone_kernel.run("%nbdist logs head").stdout == log
    for line in ("--head 0", "--head --ranks 0", "head --rank 0"):
        assert "Leave out --head or the ranks" in lone_kernel.fail(f"%nbdist logs {line}").error


def test_a_start_shows_its_progress_and_can_be_interrupted(lone_kernel, tmp_path, scratch):
    (tmp_path / "slow.py").write_text("import time; time.sleep(600)")
    cell = lone_kernel.begin("%%distributed --preload slow\npass")
    lone_kernel.follow(cell, lambda cell: "Importing torch, slow" in cell.text)
    processes = lone_kernel.process.children(recursive=True)
    lone_kernel.interrupt()
    assert lone_kernel.finish(cell).error == "The start was interrupted."
    assert all(map(is_gone, processes))
    assert list(scratch.iterdir()) == []
    assert lone_kernel.run("%nbdist status").text == "No cluster is running.\n"


def test_stop_gives_up_a_start_that_a_thread_began(lone_kernel, tmp_path):
    (tmp_path / "slow.py").write_text("import time; open('importing', 'w'); time.sleep(600)")
    lone_kernel.run(
        "import concurrent.futures, nbdist\n"
        "start = concurrent.futures.ThreadPoolExecutor().submit(nbdist.start, preload='slow')"
    )
    wait_until((tmp_path / "importing").exists)
    processes = lone_kernel.process.children(recursive=True)
    assert "given up" in lone_kernel.run("%nbdist stop").text
    assert all(map(is_gone, processes))
    lone_kernel.run("assert isinstance(start.exception(), nbdist.Error) and not nbdist.current()")
