"""The CUDA path. Each test skips without a GPU."""

import pytest

import nbdist

pytestmark = pytest.mark.gpu

MEMORY = "torch.cuda.memory_allocated(), torch.cuda.memory_reserved()"


@pytest.fixture(scope="module")
def gpus():
    with nbdist.start(nproc=2, device="cuda", share_gpus=True) as cluster:
        yield cluster


def test_both_backends_are_timed_with_the_copies_apart(gpus):
    result = gpus.p2p(backend="gloo,nccl", sizes="40000,4MiB", pairs="0:1", window=2, budget=0.3)
    small_gloo, large_gloo, small, large = result.rows
    assert small_gloo.copy_s > 0 and large_gloo.copy_s > 0 and small.copy_s is None
    shared = gpus.status().ranks[0].placement.gpu_ranks > 1
    links = ("shared GPU",) if shared else ("NVLink", "PCIe", "across sockets", "same node")
    assert large.link.startswith(links)
    assert ("measure no link" in result.findings[0]) == shared


def test_a_round_lasts_until_the_gpu_has_done_it(gpus):
    gpus.run("""
from unittest import mock
from nbdist.rank.timings import pair

def repeat(meeting, one_round, *args, original=pair.repeat, **kwargs):
    def delayed():
        torch.cuda._sleep(10**8)
        one_round()
        done.append(torch.cuda.current_stream().query())
    return original(meeting, delayed, *args, **kwargs)

done, patch = [], mock.patch.object(pair, "repeat", repeat)
patch.start();
""")
    try:
        gpus.p2p(sizes="8", pairs="0:1", window=2, budget=0.1)
    finally:
        gpus.run("patch.stop();")
    gpus.run("assert done and all(done)")


@pytest.mark.telling
def test_timings_leave_no_noise_in_the_next_cell(gpus, capsys):
    gpus.run("import os; before = dict(os.environ)")
    capsys.readouterr()
    gpus.p2p(sizes="1KiB", window=2, budget=0.1)
    gpus.collectives(sizes="1KiB", budget=0.1)
    gpus.run("dist.all_reduce(torch.ones(1, device=device)); print('one')", trace=True)
    gpus.run("assert before == dict(os.environ); print('two')")
    said = "".join(capsys.readouterr()).splitlines()
    assert [line for line in said if line.startswith("[rank")] == [
        "[ranks 0-1] one",
        "[ranks 0-1] two",
    ]


def test_gpu_memory_and_random_state_are_left_as_they_were(gpus):
    gpus.run("x = torch.ones(1, device=device); torch.cuda.empty_cache()")
    gpus.run(f"before = {MEMORY}, torch.cuda.get_rng_state().tolist()")
    gpus.p2p(sizes="4MiB", pairs="0:1", window=2, budget=0.1)
    gpus.collectives(sizes="4MiB", ops="all_gather", budget=0.1)
    gpus.run(f"assert before == ({MEMORY}, torch.cuda.get_rng_state().tolist())")
    gpus.run("dist.all_reduce(x); assert x.item() == 2")


def test_a_size_beyond_the_gpu_is_refused(gpus):
    with pytest.raises(nbdist.OptionError, match="on cuda:"):
        gpus.p2p(sizes="1TiB")


def test_nccl_has_every_collective(gpus):
    rows = gpus.collectives(backend="gloo,nccl", sizes="64KiB", budget=0.2).rows
    assert [row.busbw_gb_per_s > 0 for row in rows if row.backend == "nccl"] == [True] * 5


@pytest.mark.parametrize(
    "call",
    [
        "dist.all_reduce(x)",
        "dist.all_reduce(x, async_op=True).wait()",
        "(dist.recv if rank else dist.send)(x, 1 - rank)",
        "op = dist.P2POp(dist.irecv if rank else dist.isend, x, 1 - rank)\n"
        "dist.batch_isend_irecv([op])[0].wait()",
    ],
)
def test_a_trace_follows_the_gpu_and_not_the_call(gpus, call):
    gpus.run(f"x = torch.ones(2**18, device=device)\n{call}\ntorch.cuda.synchronize()")
    gpus.run(f"torch.cuda._sleep(2 * 10**9 * (rank == 0))\n{call}", trace=True)
    assert gpus.trace.straggler.rank == 0
    assert not any(recording.unfinished for recording in gpus.trace.recordings)


def test_a_trace_sees_a_gather_into_one_tensor(gpus):
    gpus.run("x = torch.ones(2, device=device)")
    gpus.run("dist.gather_single(x, None if rank else x.new_empty(4), dst=0)", trace=True)
    assert gpus.trace.shared == {(1, 0): 8}
