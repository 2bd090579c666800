import pytest
from hanging import assert_sums_are_right, failure

SCRIPT = """
import os
import torch.distributed as dist

dist.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=3)
dist.barrier(dist.new_group())
dist.destroy_process_group()
assert not dist.is_initialized()
"""


def test_a_script_with_its_own_init_and_destroy_runs_twice_and_leaves_a_group(cluster):
    cluster.run("earlier = dist.new_group()")
    cluster.run(SCRIPT * 2)
    cluster.run(SCRIPT)
    assert_sums_are_right(cluster)
    cluster.run("dist.barrier(earlier); assert dist.get_pg_count() == 5")


@pytest.mark.parametrize(
    "arguments, words",
    [
        ("'nccl'", "asks for the backend nccl, but the cluster's group has gloo"),
        ("world_size=8", "asks for 8 ranks, but the cluster has 3"),
        ("rank=0", "asks to be rank 0"),
    ],
)
def test_an_init_that_conflicts_with_the_cluster_is_explained(cluster, arguments, words):
    message = failure(cluster, f"dist.init_process_group({arguments})")
    assert words in message and "--backend none" in message


def test_an_argument_that_is_not_applied_is_named(cluster):
    code = "import datetime; dist.init_process_group(timeout=datetime.timedelta(seconds=5))"
    assert "without its timeout" in cluster.run(code).stderr[0]
    assert not cluster.run("dist.init_process_group('gloo', 'env://')").stderr[0]
