import os

import pytest

POLICIES = """
import os
from nbdist.rank.native import memory
policies = [os.sched_getscheduler(loop) for loop in memory.threads_named("gloo_tcp_loop")]
own = os.sched_getscheduler(0), int(open("/proc/self/timerslack_ns").read())
"""


def test_the_loop_of_every_group_is_a_batch_thread_and_the_cell_is_scheduled_as_before(cluster):
    cluster.heal()
    cluster.run(f"group = dist.new_group()\n{POLICIES}")
    for policies in cluster.pull("policies"):
        assert len(policies) >= 2
        assert set(policies) == {os.SCHED_BATCH}
    with open("/proc/self/timerslack_ns") as slack:
        assert cluster.pull("own") == [(os.SCHED_OTHER, int(slack.read()))] * 3


def test_a_policy_that_the_user_chose_stands(cluster):
    choose = "import os; os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))"
    cluster.run(f"{choose}\ngroup = dist.new_group()\n{POLICIES}")
    assert sorted(cluster.pull("policies", rank=0)) == [os.SCHED_BATCH, os.SCHED_IDLE]


# NCCL leaves its threads unnamed too. One taken for a worker would look like traffic when it runs.
STRANGER = """
import ctypes
from nbdist.rank.native import gloo, memory
libc, stranger = ctypes.CDLL(None), ctypes.c_ulong()
never_posted = (ctypes.c_long * 4)()
libc.sem_init(never_posted, 0, 0)
before = gloo.live_workers()
with gloo.adopting_threads():
    made = {made}
    libc.pthread_create(ctypes.byref(stranger), None, libc.sem_wait, never_posted)
workers = gloo.live_workers() - before
found = len(workers), memory.tid_of_ident(stranger.value) in workers
"""


@pytest.mark.parametrize(
    "made, workers", [("None", 0), ("dist.ProcessGroupGloo(dist.HashStore(), 0, 1)", 2)]
)
def test_a_thread_that_starts_beside_a_group_is_not_taken_for_a_worker(cluster, made, workers):
    cluster.run(STRANGER.format(made=made))
    assert cluster.pull("found") == [(workers, False)] * 3


def test_a_watchdog_that_starts_first_does_not_take_the_place_of_a_worker(cluster):
    cluster.run(
        "import _thread, threading\n"
        "from nbdist.rank.native import gloo, memory\n"
        "before, held = gloo.live_workers(), threading.Lock(); held.acquire()\n"
        "with gloo.adopting_threads():\n"
        "    ident = _thread.start_new_thread(held.acquire, (True, 999))  # unknown to threading\n"
        "    made = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)\n"
        "workers = gloo.live_workers() - before\n"
        "found = len(workers), memory.tid_of_ident(ident) in workers"
    )
    assert cluster.pull("found") == [(2, False)] * 3
