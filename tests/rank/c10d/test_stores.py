import os
import signal
import socket
import subprocess
import sys

import pytest
from disorder import assert_is_interrupted, assert_recovers
from hanging import failure, pids

STORES = """
import os, time; from datetime import timedelta
x = torch.ones(4)
stores = [
    dist.TCPStore("127.0.0.1", 0, is_master=True),
    dist.PrefixStore("p", dist.FileStore(f"{folder}/store", 1)),
    dist.HashStore(),
]
store = stores[rank]
"""


@pytest.fixture
def stores(cluster, tmp_path):
    """Each rank has a store of another kind."""
    cluster.push(folder=str(tmp_path))
    cluster.run(STORES)
    return cluster


def test_a_wait_for_keys_is_interrupted_and_leaves_the_store_as_it_was(stores):
    for wait in (
        "store.get('a')",
        "store.wait(['a'], timedelta(days=1))",
        "store.multi_get(['a', 'b'])",
        "import asyncio; asyncio.run(asyncio.to_thread(store.get, 'a'))",
        "store.get('a') if rank == 1 else store.queue_pop('q')",  # a file has no queues
    ):
        assert_is_interrupted(stores, wait)
    stores.run(
        "import threading; threading.Timer(0.05, store.set, ('a', 'b')).start()\n"
        "assert store.get('a') == b'b'\n"
        "if rank != 1: store.queue_push('q', 'c'); assert store.queue_pop('q') == b'c'"
    )


def test_a_wait_keeps_its_timeout(stores, free_port):
    late = "DistStoreError: wait timeout after 50ms, keys: a"
    assert f"[ranks 0-2] {late}" in failure(stores, "store.wait(['a'], timedelta(seconds=0.05))")
    assert late in failure(stores, "store.set_timeout(timedelta(seconds=0.05)); store.get('a')")
    code = f"dist.TCPStore('127.0.0.1', {free_port}, timeout=timedelta(seconds=0.05))"
    assert "DistNetworkError: The client socket has timed out" in failure(stores, code)


def test_waits_that_torch_makes_in_cpp_are_interrupted(stores):
    assert_is_interrupted(stores, "dist.ProcessGroupGloo(store, 0, 2)")
    stores.run(STORES.replace("/store", "/second"))
    code = "store.barrier('b', 2) if hasattr(store, 'barrier') else time.sleep(999)"
    assert_is_interrupted(stores, code)
    assert_is_interrupted(stores, "dist.FileStore(f'{folder}/missing/store', 1)")


def test_an_interrupted_server_and_client_leave_their_port_free(stores, free_port):
    meet = f"met = dist.TCPStore('localhost', {free_port}, 3, rank == 0)"
    assert_is_interrupted(stores, f"if rank: {meet}")
    assert_is_interrupted(stores, f"if not rank: {meet}")
    stores.run(
        f"{meet}; met.add('all', 1); dist.barrier(); assert met.get('all') == b'3'", timeout=99
    )


def test_a_server_that_does_not_answer_holds_no_rank(stores):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert_is_interrupted(stores, f"dist.TCPStore(*{mute.getsockname()})")
    stores.run("port = store.port", ranks=0)  # not printed: torch now logs that its server is gone
    stores.run(f"client = dist.TCPStore('localhost', {stores.pull('port', rank=0)})", ranks=1)
    server = pids(stores)[0]
    code = (
        f"os.kill({server}, {signal.SIGSTOP.value}); time.sleep(0.1)\n"
        f"try: client.get('a')\nfinally: os.kill({server}, {signal.SIGCONT.value})"
    )
    try:
        assert "Timed out" in failure(stores, code, ranks=1, timeout=1)
    finally:
        os.kill(server, signal.SIGCONT)
    assert stores.pull("rank") == [0, 1, 2]


def test_freeing_a_rank_spares_another_host_with_the_stores_port(stores):
    stores.run(
        "import socket; address = '127.0.0.2', int(os.environ['MASTER_PORT'])\n"
        "server = socket.create_server(address); client = socket.create_connection(address)",
        ranks=0,
    )
    assert "will never join" in failure(stores, "if rank == 0: dist.new_group()")
    stores.run("client.send(b'a'); assert server.accept()[0].recv(1) == b'a'", ranks=0)


@pytest.mark.parametrize("raiser", [0, 1])
@pytest.mark.parametrize("method", ["tcp://localhost:{port}", "file://{folder}/store", "env://"])
def test_an_init_that_one_rank_never_reaches_can_be_run_again(
    restarted, method, raiser, free_port, tmp_path
):
    ranks = restarted("none")
    init = (
        "dist.init_process_group('nccl' if device.type == 'cuda' else 'gloo', "
        f"'{method.format(port=free_port, folder=tmp_path)}', rank=rank, world_size=3)\n"
        "dist.all_reduce(x.clone())"
    )
    before = pids(ranks)
    assert "ZeroDivisionError" in failure(ranks, f"1 / (rank - {raiser})\n{init}", timeout=2)
    assert pids(ranks) == before
    ranks.run(init, timeout=60)
    if raiser:
        assert_recovers(ranks)


def test_a_group_in_a_file_may_have_other_numbers_and_members_from_outside(cluster, tmp_path):
    cluster.restart(backend="none")
    init = f"dist.init_process_group('gloo', 'file://{tmp_path}/%s', rank=%s, world_size=%s)\n"
    meet = "dist.barrier(); dist.destroy_process_group()"
    cluster.run(init % ("a", "2 - rank", 3) + meet, timeout=60)
    script = "import torch.distributed as dist\n" + init % ("b", 3, 4) + meet
    with subprocess.Popen([sys.executable, "-c", script]) as outsider:
        try:
            cluster.run(init % ("b", "rank", 4) + meet, timeout=60)
        finally:
            outsider.kill()


def test_an_alarm_ends_the_wait_for_a_server_that_does_not_answer(cluster):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as server:
        address = server.getsockname()
        with socket.create_connection(address):  # its queue is full, so the next connect waits
            message = failure(
                cluster,
                "import signal; from datetime import timedelta\n"
                "def ring(*_): raise TimeoutError('the alarm')\n"
                "before = signal.signal(signal.SIGALRM, ring); signal.alarm(1)\n"
                f"try: dist.TCPStore(*{address}, timeout=timedelta(seconds=9))\n"
                "finally: signal.signal(signal.SIGALRM, before)",
            )
    assert "TimeoutError: the alarm" in message
