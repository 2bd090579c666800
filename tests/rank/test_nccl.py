"""The NCCL side: on GPUs where there are some, and everywhere with gloo standing in for it."""

from collections import defaultdict

import pytest
from hanging import HEALED, TRAINING, assert_sums_are_right, failure, pids

import nbdist
from nbdist.rank import nccl, recorder
from nbdist.rank.ledger import Book

# gloo's recorder has NCCL's format. An async call returns at once as NCCL's do, and a line that
# needs the result blocks.
GLOO_AS_NCCL = """
from nbdist.rank import gloo, ledger, torch_private
c10d = torch._C._distributed_c10d
c10d._dump_nccl_trace_json = c10d._dump_fr_trace_json
ledger.watched_backends = lambda group: {"nccl": torch_private.backends(group)["cpu"]}
aborts = []
torch_private.abort_together = lambda backends: aborts.append(len(backends))
other = dist.new_group()
def launch(group=None):
    return dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
"""


@pytest.fixture
def stand_in(cluster):
    cluster.run(GLOO_AS_NCCL)
    return cluster


def test_a_rank_that_blocks_on_a_later_line_gets_a_verdict_and_all_groups_abort(stand_in):
    message = failure(stand_in, "if rank == 1: 1 / 0\nsummed = launch()\nsummed.wait()[0].item()")
    assert " in all_reduce (line 3), which rank 1 will never join" in message
    assert HEALED in message
    assert stand_in.pull("aborts", rank=0)[0] == 2
    assert_sums_are_right(stand_in)


def test_a_cycle_across_groups_is_found_from_the_recorder_alone(stand_in):
    message = failure(stand_in, "launch(other if rank else None).wait()[0].item()")
    assert "Rank 0 waits in all_reduce (line 1), which ranks 1-2 will never join" in message


def test_a_rank_that_sleeps_with_work_in_its_queue_is_slow(stand_in):
    stand_in.run(
        "import time\n"
        "if rank == 0: first = launch(other); time.sleep(2)\n"
        "launch().wait()[0].item()\n"
        "(launch(other) if rank else first).wait()"
    )


def test_a_heal_that_cannot_be_confirmed_falls_back_to_a_new_group(stand_in):
    stand_in.run(
        "from nbdist.rank import nccl\nworld = dist.group.WORLD\n"
        "nccl.confirm = lambda group, device: group is not world"
    )
    report = stand_in.heal()
    assert "could not be rebuilt in place: The new NCCL group 0 gave a wrong sum." in report
    assert "Make your subgroups, device meshes and DDP or FSDP wrappers again." in report
    assert_sums_are_right(stand_in)


def test_the_watchdog_may_not_end_the_process_unless_the_user_says_so(cluster):
    cluster.run("import os; settings = dict(os.environ)")
    assert nccl.SETTINGS.items() <= cluster.pull("settings", rank=0).items()


def entry(name, number, state="scheduled", pairwise=False):
    return {
        "pg_id": 0,
        "process_group": ["0", "default_pg"],
        "profiling_name": name,
        "collective_seq_id": 1 if pairwise else number,
        "p2p_seq_id": number if pairwise else 0,
        "op_id": number,
        "is_p2p": pairwise,
        "retired": False,
        "state": state,
        "thread_id": "1",
        "input_sizes": [[4]],
        "input_dtypes": ["BFloat16"],
    }


def test_a_batch_is_unfinished_only_while_its_closing_entry_is():
    book = Book("k", "0", (4, 5, 6), {}, defaultdict(int), {(False, "recv", 2): 3})
    entries = [
        entry("nccl:all_reduce_barrier", 1, "completed"),
        entry("nccl:send 0->1", 1, pairwise=True),
        entry("nccl:coalesced", 1, "completed", pairwise=True),
        entry("nccl:send 0->2", 2, pairwise=True),
        entry("nccl:recv 0<-2", 2, pairwise=True),
        entry("nccl:coalesced", 2, pairwise=True),
        entry("nccl:_all_gather_base", 2),
    ]
    reading = recorder.read(entries, book, "nccl", threads=())
    assert reading.unfinished_posts == {("send", 2), ("recv", 2)}
    gather, receive = nccl.unfinished(book, reading, {"k/nccl": 2}, rank=4, call="")
    assert (gather.name, gather.number, gather.tensors) == ("all_gather", 2, "bfloat16[4]")
    # The send has not been waited for, so it does not hold the rank up.
    assert (receive.channel, receive.number, receive.members) == ("k/6>4", 3, (4, 6))


@pytest.fixture
def gpus():
    with nbdist.start(nproc=2, device="cuda") as cluster:
        cluster.run(f"{TRAINING}\nx = torch.ones(4, device=device); pair = dist.new_group()")
        yield cluster


GPU_HANGS = {
    "an error": "if rank == 1: 1 / 0\ndist.all_reduce(x)\nx.sum().item()",
    "a barrier": "if rank == 0: dist.barrier()",
    "no synchronization": "if rank == 0: dist.all_reduce(x)",
    "a recv with no send": "if rank == 0: dist.recv(x, 1); torch.cuda.synchronize()",
    "a ring": "dist.recv(x, 1 - rank); torch.cuda.synchronize()",
    "two groups": "dist.all_reduce(x, group=pair if rank else None); torch.cuda.synchronize()",
    "new_group": "if rank == 0: dist.new_group()",
}


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize("code", GPU_HANGS.values(), ids=GPU_HANGS)
def test_an_nccl_hang_gets_a_verdict_and_is_healed_in_place(gpus, code):
    before = pids(gpus)
    message = failure(gpus, code)
    assert "will never" in message and HEALED in message
    assert pids(gpus) == before
    assert_sums_are_right(gpus)
    gpus.run("x.fill_(1); dist.all_reduce(x, group=pair); assert x.tolist() == [2] * 4")


@pytest.mark.gpu(count=2)
def test_a_busy_gpu_is_slow(gpus):
    gpus.run("if rank == 0: torch.cuda._sleep(6 * 10**9)\ndist.all_reduce(x); x.sum().item()")


@pytest.mark.gpu(count=2)
def test_ddp_over_nccl_trains_on_after_a_hang_and_after_a_death(gpus):
    gpus.run("model, optimizer = build(); train(model, optimizer, range(3))")
    failure(gpus, "if rank == 1: 1 / 0\nloss_of(model, 3).backward(); torch.cuda.synchronize()")
    gpus.run("train(model, optimizer, range(3)); assert_replicas_equal(model)")
    failure(gpus, "import os\nif rank == 0: os._exit(1)\ndist.barrier()")
    gpus.refill()
    gpus.run("train(model, optimizer, range(3)); assert_replicas_equal(model)")


@pytest.mark.gpu
def test_an_out_of_memory_error_does_not_pin_gpu_memory():
    with nbdist.start(nproc=1, device="cuda") as cluster:
        code = "def f():\n  x = torch.ones(2**26, device=device); x.new_empty(2**40)\nf()"
        assert "OutOfMemoryError" in failure(cluster, code)
        cluster.run("assert torch.cuda.memory_allocated() < 2**26")
