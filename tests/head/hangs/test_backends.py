"""What docs/hangs.md promises of verdicts, on gloo and on NCCL."""

import os
import re
import signal
from importlib.metadata import version

import pytest
from hanging import (
    CONNECT,
    HEALED,
    assert_sums_are_right,
    failure,
    open_gate,
    pids,
    run_until_waited,
)

import nbdist

GROUPS = "world, other, pair = dist.group.WORLD, dist.new_group(), dist.new_group([0, 1])\n"

# Each with its verdict.
HANGS = {
    "an error on one rank": (
        "if rank == 1: 1 / 0\ndist.all_reduce(x)\nx.sum().item()",
        " in all_reduce (line 2), which rank 1 will never join: "
        "it raised ZeroDivisionError (line 1).",
    ),
    "a barrier on one rank": (
        "if rank == 0: dist.barrier()",
        "Rank 0 waits in barrier (line 1), which rank",
    ),
    "a recv with no send": (
        "if rank == 0: dist.recv(x, 1)",
        "Rank 0 waits in recv (line 1), which rank 1 will never match: it finished the cell.",
    ),
    "a ring where all receive first": (
        "dist.recv(x, (rank + 1) % 3)\ndist.send(x, (rank - 1) % 3)",
        "Rank 2 waits in recv (line 1), which rank 0 will never match: it waits in recv (line 1).",
    ),
    "two groups in opposite orders": (
        "for group in (other, world)[:: 1 if rank else -1]:\n  dist.all_reduce(x, group=group)",
        "will never join: they wait in all_reduce (line 2).",
    ),
    "a collective behind a subgroup's": (
        "if rank == 0: dist.all_reduce(x, group=pair)\ndist.all_reduce(x)\nfloat(x[0])",
        "Rank 0 waits in all_reduce (line 1), which rank 1 will never join: "
        "it waits in all_reduce (line 2).",
    ),
    "different sizes": (
        "dist.all_reduce(torch.ones(40 if rank == 1 else 400, device=device))",
        "passed float32[40]",
    ),
    "different collectives": (
        "if rank == 0: dist.broadcast(x, 0)\nelse: dist.all_reduce(x)",
        "which rank 0 will never join: it waits in broadcast (line 1).",
    ),
    "different roots": ("dist.broadcast(x, rank)", "another root"),
    "an early end": (
        "if rank == 2: sys.exit()\ndist.barrier()",
        "barrier (line 2), which rank 2 will never join: it finished the cell.",
    ),
    "an async collective on one rank": (
        "if rank == 1: work = dist.all_reduce(x, async_op=True)",
        "all_reduce",
    ),
    "a wait on a future": (
        "if rank == 0: dist.all_reduce(x, async_op=True).get_future().wait()",
        " all_reduce (line 1), which rank",
    ),
    "a batch that is not answered": (
        "if rank == 0: dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 2)])[0].wait()",
        "which rank 2 will never match: it finished the cell.",
    ),
    "new_group on some ranks": (
        "if rank != 1: dist.new_group([0, 1, 2])",
        "in new_group (line 1), which rank 1 will never join",
    ),
    "objects": ("if rank: dist.all_gather_object([0] * 3, rank)", "in all_gather_object (line 1)"),
}
FIRST_USE = ["an error on one rank", "a barrier on one rank", "a ring where all receive first"]

# The recorder is what the test bed's NCCL can be compared by with a real one.
DUMPING = """
from nbdist.rank.recovery import abort_nccl
halt = getattr(abort_nccl.halt, "original", abort_nccl.halt)
def dumping(halt=halt, file=f"{file}-rank{rank}.json"):
    abort_nccl.halt, c10d = halt, torch._C._distributed_c10d
    is_old = dist.group.WORLD._get_backend(device).name() == "nccl"
    with open(file, "wb") as dump:
        if is_old: dump.write(c10d._dump_nccl_trace_json())
        else: dump.write(c10d._dump_fr_trace_json(backend="nccl2"))
    halt()
dumping.original, abort_nccl.halt = dumping.__defaults__[0], dumping
"""


def is_on_gpus(cluster):
    return cluster.status().ranks[0].device != "cpu"


def assert_heals(cluster, code, verdict):
    cluster.run("kept = rank")
    before = pids(cluster)
    message = failure(cluster, code)
    assert verdict in message
    assert "The process groups were rebuilt." in message
    assert "Connection" not in message and "KeyboardInterrupt" not in message
    assert (pids(cluster), cluster.pull("kept")) == (before, [0, 1, 2])
    assert_sums_are_right(cluster)
    cluster.run(
        "dist.all_reduce(y := torch.ones(1, device=device), group=other); assert y == 3\n"
        "dist.barrier(dist.new_group())",
        timeout=99,
    )
    return message


@pytest.mark.telling
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.everyday] * (n in FIRST_USE)) for n in HANGS]
)
def test_a_hang_gets_a_verdict_and_is_healed_in_place(ranks, name, request):
    ranks.run(GROUPS + CONNECT + "connect(world, other, pair)")
    if on_gpus := is_on_gpus(ranks):
        file = request.getfixturevalue("dumps_folder") / re.sub(r"\W+", "-", name)
        ranks.push(file=str(file))
        ranks.run(DUMPING)
    message = assert_heals(ranks, *HANGS[name])
    if on_gpus:
        assert '"entries"' in file.with_name(f"{file.name}-rank0.json").read_text()
    else:
        assert HEALED in message


@pytest.mark.parametrize("name", FIRST_USE)
def test_a_hang_at_a_groups_first_use_leaves_every_tensor_as_it_was(ranks, name):
    ranks.run(GROUPS)
    ranks.heal()
    assert HEALED in assert_heals(ranks, *HANGS[name])
    if is_on_gpus(ranks):
        ranks.run("assert x.tolist() == [1] * 4")


def test_a_collective_under_ranks_names_those_left_out(ranks):
    message = failure(ranks, "dist.all_reduce(x)", ranks="0,2")
    assert "which rank 1 will never join: it is left out by --ranks." in message
    assert_sums_are_right(ranks)
    assert "Rank 1 began barrier" in failure(ranks, "work = dist.barrier(async_op=True)", ranks=1)
    assert_sums_are_right(ranks)


def test_a_verdict_does_not_wait_for_a_rank_that_computes(ranks):
    code = "if rank == 1: 1 / 0\nwhile rank == 2: pass\ndist.barrier()"
    assert "Rank 0 waits in barrier (line 3), which rank 1" in failure(ranks, code)


def test_a_hang_after_as_many_sends_as_collectives(ranks):
    ranks.heal()
    code = (
        "for step in range(3):\n"
        "    if rank < 2: (dist.send, dist.recv)[rank](x, 1 - rank)\n"
        "    if (rank, step) == (2, 2): 1 / 0\n"
        "    dist.all_reduce(x)\n"
        "    x.tolist()"
    )
    assert "all_reduce (line 4), which rank 2 will never join" in failure(ranks, code)
    assert_sums_are_right(ranks)


def test_an_interrupt_frees_a_wait_that_gets_no_verdict(ranks):
    before = pids(ranks)
    assert_sums_are_right(ranks)
    code = "if rank == 1: time.sleep(999)\ndist.all_reduce(x)\nx.tolist()"
    assert "The process groups were rebuilt." in failure(ranks, code, timeout=1)
    assert pids(ranks) == before
    assert_sums_are_right(ranks)


def test_a_dead_rank_is_replaced_and_its_peers_are_freed(ranks):
    ranks.run("kept = rank; other = dist.new_group(); dist.all_reduce(x, group=other)")
    code = "if rank == 0: os._exit(1)\ndist.all_reduce(x, group=other)\nx.tolist()"
    assert "Rank 0 was replaced and is empty. Ranks 1-2 kept" in failure(ranks, code)
    ranks.refill(rank=1, into=0)
    ranks.run("dist.all_reduce(x.fill_(kept), group=other); assert x[0] == 4")


def test_an_isend_stays_open_across_cells_until_a_heal_cancels_it(ranks):
    ranks.run(CONNECT + "connect(other := dist.new_group())")
    ranks.run("sending = dist.isend(x * 7, 1, other)", ranks=0)
    ranks.run("dist.recv(x, 0, other); assert x[0] == 7", ranks=1)
    ranks.run("sending.wait(); old = dist.irecv(x, 1, other)", ranks=0)
    assert ranks.heal() == HEALED
    assert "was cancelled" in failure(ranks, "old.wait()", ranks=0)


def test_a_wait_with_its_own_timeout_is_left_to_run_out(ranks):
    ranks.run(CONNECT + "connect(dist.group.WORLD)")
    ranks.run(
        "import datetime\n"
        "if rank == 0:\n"
        "    try: dist.irecv(x, 1).wait(datetime.timedelta(seconds=1.5))\n"
        "    except RuntimeError: gave_up = True"
    )
    assert ranks.pull("gave_up", rank=0)
    assert_sums_are_right(ranks)


@pytest.fixture
def gate(ranks, tmp_path):
    ranks.run(GROUPS + CONNECT + "connect(world, other, pair)")
    return open_gate(ranks, tmp_path)


SLOW = {
    "sleeps": "while not go(): time.sleep(0.05)",
    "computes": "while not go(): torch.ones(50, 50) @ torch.ones(50, 50)",
    "holds the GIL": "ctypes.PyDLL(None).system(f'until [ -e {gate} ]; do sleep 1; done'.encode())",
}


@pytest.mark.parametrize("slowness", SLOW.values(), ids=SLOW)
def test_a_slow_rank_is_waited_for_aloud(ranks, gate, slowness):
    said = run_until_waited(ranks, f"if rank == 1:\n  {slowness}\ndist.barrier()", gate.touch)
    assert re.match(
        r"(Ranks 0,2 have|Rank . has) waited \d+ s in barrier \(line 3\) for rank 1", said
    )


def test_a_stopped_process_is_slow(ranks, gate):
    pid = pids(ranks)[1]
    code = "import signal\nif rank == 1: os.kill(os.getpid(), signal.SIGSTOP)\ndist.all_reduce(x)"
    assert "for rank 1" in run_until_waited(ranks, code, lambda: os.kill(pid, signal.SIGCONT))


def test_a_chain_of_waits_that_ends_at_a_slow_rank_is_no_hang(ranks, gate):
    code = (
        "while rank == 0 and not go(): time.sleep(0.05)\n"
        "if rank < 2: dist.barrier(pair)\n"
        "if rank == 1: dist.send(x, 2)\n"
        "if rank == 2: dist.recv(x, 1); x.tolist()"
    )
    assert "waited" in run_until_waited(ranks, code, gate.touch)


def test_a_rank_that_computes_beside_an_async_collective_is_not_waiting(ranks, gate):
    code = (
        "if rank == 0: work = dist.all_reduce(x.clone(), group=other, async_op=True)\n"
        "while rank == 0 and not go(): time.sleep(0.05); x.sum().item()\n"
        "dist.barrier()\n"
        "work.wait() if rank == 0 else dist.all_reduce(x, group=other)"
    )
    assert "for rank 0 (line 2)" in run_until_waited(ranks, code, gate.touch)


def test_a_long_pipeline_of_batches_gets_no_verdict(ranks):
    """The middle rank's flight recorder wraps before the others' do."""
    ranks.run(
        "dist.all_reduce(x); got = torch.zeros_like(x)\n"
        "for step in range(150):\n"
        "    ops = [dist.P2POp(dist.isend, x, rank + 1)] if rank < 2 else []\n"
        "    ops += [dist.P2POp(dist.irecv, got, rank - 1)] if rank else []\n"
        "    if (rank, step) == (2, 140): time.sleep(1.5)\n"
        "    for work in dist.batch_isend_irecv(ops): work.wait()\n"
        "dist.all_reduce(got); assert got[0] == 6",
        timeout=99,
    )


def test_an_interrupt_goes_to_the_main_thread_and_to_no_other(gloo):
    code = (
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])\n"
        "while signal.SIGINT not in signal.sigpending(): time.sleep(0.05)\n"
        "was_mine = True\n"
        "signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])"
    )
    failure(gloo, code, timeout=0.5)
    assert gloo.pull("was_mine") == [True] * 3


def test_a_heal_that_cannot_be_confirmed_falls_back_to_a_new_group(gloo):
    gloo.run(
        "from nbdist.rank.recovery import heal\nworld = dist.group.WORLD\n"
        "heal.confirm_nccl = lambda group: group is not world"
    )
    report = gloo.heal()
    assert "could not be rebuilt in place: The new NCCL group 0 gave a wrong sum." in report
    assert "Make your subgroups, device meshes and DDP or FSDP wrappers again." in report
    assert_sums_are_right(gloo)


def test_a_group_can_be_split_after_a_heal(gloo):
    if version("torch").startswith("2.9."):
        pytest.skip("this torch cannot split for one kind of device")
    gloo.heal()
    # Otherwise torch connects gloo once for each kind, under the same keys, and a rank that reads
    # a peer's first address again waits for good. That happens under torchrun too.
    gloo.run(
        "part = dist.group.WORLD.split_group([0, 1, 2], group_name='part', device_types=[device])\n"
        "size = part.size()",
        timeout=99,
    )
    assert gloo.pull("size") == [3] * 3


def test_a_backend_that_cannot_be_watched_is_named_at_the_start(tmp_path, capfd):
    (tmp_path / "plugin.py").write_text(
        "import torch.distributed as dist\n"
        "from torch.testing._internal.distributed.fake_pg import _create_fake_pg\n"
        "dist.Backend.register_backend('theirs', _create_fake_pg, True, ['cpu'])"
    )
    options = {"backend": "theirs", "preload": "plugin", "env": {"PYTHONPATH": str(tmp_path)}}
    with nbdist.start(nproc=1, device="cpu", **options):
        assert "nbdist cannot watch the backend fake: a hang there" in "".join(capfd.readouterr())
