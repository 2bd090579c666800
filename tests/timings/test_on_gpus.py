"""The CUDA path. Each test skips without its GPUs."""

import pytest

import nbdist

pytestmark = pytest.mark.gpu(count=2)

MEMORY = "torch.cuda.memory_allocated(), torch.cuda.memory_reserved()"


@pytest.fixture(scope="module")
def gpus():
    with nbdist.start(nproc=2, device="cuda") as cluster:
        yield cluster


def test_both_backends_are_timed_with_the_warm_up_and_the_copies_apart(gpus):
    result = gpus.p2p(backend="gloo,nccl", sizes="40000,256MiB", pairs="0:1", budget=2)
    small_gloo, large_gloo, small, large = result.rows
    assert small.warmup_s > 10 * small.median_s
    assert 0 < large_gloo.copy_s < large_gloo.median_s
    assert small_gloo.copy_s > 0 and small.copy_s is None
    assert large.link.startswith(("NVLink", "PCIe", "across sockets"))
    # A call that was only queued would take as long whatever its size.
    assert large.median_s > 4 * small.median_s
    assert large.gb_per_s < 2000


def test_gpu_memory_and_random_state_are_left_as_they_were(gpus):
    gpus.run("x = torch.ones(1, device=device); torch.cuda.empty_cache()")
    gpus.run(f"before = {MEMORY}, torch.cuda.get_rng_state().tolist()")
    gpus.p2p(sizes="64MiB", budget=1)
    gpus.collectives(sizes="64MiB", budget=1)
    gpus.run(f"assert before == ({MEMORY}, torch.cuda.get_rng_state().tolist())")
    gpus.run("dist.all_reduce(x); assert x.item() == 2")


def test_a_size_beyond_the_gpu_is_refused(gpus):
    with pytest.raises(nbdist.OptionError, match="on cuda:"):
        gpus.p2p(sizes="1TiB")


def test_nccl_has_every_collective(gpus):
    rows = gpus.collectives(backend="gloo,nccl", sizes="1MiB", budget=1).rows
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
    gpus.run(f"x = torch.ones(2**24, device=device)\n{call}\ntorch.cuda.synchronize()")
    gpus.run(f"torch.cuda._sleep(2 * 10**9 * (rank == 0))\n{call}", trace=True)
    assert gpus.trace.straggler.rank == 0
    assert gpus.trace.straggler.waits_s[1] > 0.3
