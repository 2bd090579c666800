import os
import signal

import pytest
from disorder import assert_is_interrupted, assert_kept, assert_recovers
from hanging import HEALED, assert_sums_are_right, failure, pids
from live_kernel import wait_until

RAISES = "def fail(*_): raise ValueError('rung')\n"
LIBC = "import ctypes; libc = ctypes.CDLL(None)\n"
DEAFENINGS = [
    "signal.signal(signal.SIGINT, signal.SIG_IGN)",
    "signal.signal(signal.SIGINT, signal.SIG_DFL)",
    "signal.signal(signal.SIGINT, lambda *_: None); signal.siginterrupt(signal.SIGINT, False)",
    "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "import asyncio; asyncio.get_event_loop().add_signal_handler(signal.SIGINT, int)",
    LIBC + "libc.signal(signal.SIGINT, 0)",
    LIBC + "libc.signal(signal.SIGINT, 1)",
    LIBC + "libc.signal(signal.SIGINT, libc.getpid)",
    "os.system('sleep 999')",
]


def test_an_interrupt_reaches_a_cell_whatever_it_has_done_to_sigint(ranks):
    for code in DEAFENINGS:
        assert_is_interrupted(ranks, f"{code}\nif rank: time.sleep(999)\ndist.barrier()")
        ranks.run("signal.pthread_sigmask(signal.SIG_SETMASK, []); time.sleep(0.01)")
    assert_sums_are_right(ranks)


def test_a_cells_own_handler_has_the_interrupt_and_the_time_to_save(cluster):
    code = (
        "import signal, time; stop = []\n"
        "signal.signal(signal.SIGINT, lambda *_: stop.append(1))\n"
        "while not stop: time.sleep(0.01)\n"
        "time.sleep(6); stop.append('saved')"
    )
    failure(cluster, code, timeout=1)
    assert cluster.pull("stop") == [[1, "saved"]] * 3


# A call that no signal ends, as a long operation of torch's.
IN_C = (
    "libc.pthread_mutex_lock(lock := ctypes.create_string_buffer(64)); "
    "libc.pthread_mutex_timedlock(lock, (ctypes.c_long * 2)(int(time.time()) + 4))"
)


@pytest.mark.parametrize("wait", ["pass", IN_C], ids=["in Python", "in C"])
def test_a_cell_that_cleans_up_after_its_interrupt_gets_no_second(cluster, wait):
    code = f"import time; {LIBC}try: {wait}; time.sleep(999)\n"
    failure(cluster, code + "finally: time.sleep(1.5); cleaned = True", timeout=1)
    assert cluster.pull("cleaned") == [True] * 3


def test_an_interrupt_that_was_blocked_does_not_wait_for_a_later_cell(cluster):
    cluster.run(
        "import signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n"
        "signal.raise_signal(signal.SIGINT)"
    )
    cluster.run("signal.pthread_sigmask(signal.SIG_SETMASK, []);")


@pytest.mark.parametrize(
    "code, number, said",
    [
        (RAISES + "signal.signal(signal.SIGALRM, fail)", signal.SIGALRM, "ValueError: rung"),
        ("signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))", signal.SIGTERM, "SystemExit: 3"),
        ("signal.signal(signal.SIGALRM, signal.SIG_DFL)", signal.SIGALRM, "would have ended"),
    ],
)
def test_a_signal_fails_a_cell_and_between_cells_is_only_reported(cluster, code, number, said):
    cluster.run(f"import signal, sys, time; x = torch.ones(4)\n{code}")
    os.kill(pids(cluster)[1], number)
    wait_until(lambda: said in cluster.connection.process.log("rank-1"))
    assert f"{number.name} came outside a cell" in cluster.connection.process.log("rank-1")
    assert said in failure(cluster, f"signal.raise_signal({number.value}); time.sleep(999)")
    assert_kept(cluster)


def test_a_timer_that_raises_all_the_time_spoils_no_heal_or_pull(ranks):
    ranks.run(
        "def ring(_, frame):\n"
        "    while frame and '<cell' not in frame.f_code.co_filename: frame = frame.f_back\n"
        "    if not frame: raise ValueError('rung')\n"
        "signal.signal(signal.SIGALRM, ring); signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)"
    )
    assert HEALED in ranks.heal()
    assert_recovers(ranks)
    ranks.run("assert signal.getsignal(signal.SIGALRM) is ring")


def test_other_dispositions_and_a_closed_loop_change_no_heal(ranks):
    ranks.run(
        "for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:\n"
        "    signal.signal(number, signal.SIG_DFL)\n"
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "reading, writing = os.pipe(); os.close(reading)\n"
        "os.set_blocking(writing, False); signal.set_wakeup_fd(writing)\n"
        "import asyncio; asyncio.get_event_loop().close()"
    )
    assert "BrokenPipeError" in failure(ranks, "os.write(writing, b'.')")
    assert_recovers(ranks)


def test_a_forked_child_has_the_dispositions_that_the_user_sees(cluster):
    cluster.run(
        "import os, signal\n"
        "signal.signal(signal.SIGINT, signal.SIG_DFL)\n"
        "signal.signal(signal.SIGPIPE, signal.SIG_DFL)\n"
        "for number in signal.SIGINT, signal.SIGALRM, signal.SIGPIPE:\n"
        "    if not (child := os.fork()):\n"
        "        try: signal.raise_signal(number)\n"
        "        finally: os._exit(0)\n"
        "    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -number"
    )
