from importlib.metadata import version

import pytest
from hanging import assert_sums_are_right, failure

MISMATCHES = {
    "shape": (
        "dist.all_reduce(torch.ones((2, 3) if rank == 1 else (3, 2)))",
        "Rank 1 differs: all_reduce of float32[2, 3]. "
        "Ranks 0,2 called all_reduce of float32[3, 2].",
    ),
    "dtype": (
        "dist.all_reduce(torch.ones(4, dtype=torch.int32 if rank == 0 else None))",
        "Rank 0 differs: all_reduce of int32[4].",
    ),
    "operation": (
        "dist.barrier() if rank == 2 else dist.broadcast(torch.ones(1), 0)",
        "Rank 2 differs: barrier. Ranks 0-1 called broadcast of float32[1] with root 0.",
    ),
    "reduction": (
        "dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM)",
        "Rank 1 differs: all_reduce of float32[1] with MAX.",
    ),
}


@pytest.mark.parametrize("code, words", MISMATCHES.values(), ids=MISMATCHES)
def test_check_names_the_rank_that_differs(cluster, code, words):
    if "MAX" in code and version("torch").startswith("2.9."):
        pytest.skip("this torch does not say which reduction it is")
    assert words in failure(cluster, f"dist.barrier()\n{code}", check=True)
    assert_sums_are_right(cluster)


def test_check_passes_what_is_right_and_leaves_nothing_behind(cluster):
    cluster.run(
        "x, pair = torch.ones(3), dist.new_group([0, 2])\n"
        "if rank != 1: dist.broadcast(x, 2, pair)\n"
        "if rank == 0: work = dist.all_reduce(x, async_op=True); dist.send(torch.ones(1), 1)\n"
        "if rank == 1: dist.recv(torch.ones(1), 0)\n"
        "work.wait() if rank == 0 else dist.all_reduce(x)\n"
        "assert x.tolist() == [3, 3, 3]\n"
        "dist.all_gather_object([None] * 3, 'x' * rank)\n"
        "dist.gather(x, [x.clone() for _ in range(3)] if rank == 1 else None, 1)\n"
        "dist.scatter(x, [x.clone() for _ in range(3)] if rank == 1 else None, 1)\n"
        "dist.reduce_scatter_tensor(torch.ones(1), x)\n"
        "dist.all_to_all_single(torch.ones(6), torch.ones(3 * rank + 3), "
        "[1, 2, 3], [rank + 1] * 3)\n"
        "keys = dist.group.WORLD.get_group_store().num_keys()\n"
        "for _ in range(50): dist.barrier()\n"
        "assert dist.group.WORLD.get_group_store().num_keys() < keys + 5",
        check=True,
        timeout=99,
    )
    cluster.run("dist.all_reduce(torch.ones((2, 3) if rank == 1 else (3, 2)))")
