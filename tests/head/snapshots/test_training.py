"""After a rollback, every way of training goes on bit for bit."""

import pytest

import nbdist

WEIGHTS = """
import hashlib
held = [each for group in optimizer.param_groups for each in group["params"]]
held = [each.detach().to_local() if hasattr(each, "to_local") else each.detach() for each in held]
print(step, hashlib.sha1(b"".join(each.cpu().numpy().tobytes() for each in held)).hexdigest())
"""
WAYS = [
    *("ddp", "ddp, compiled", "zero", "fsdp2", "fsdp2, accumulating, bf16", "hsdp, accumulating"),
    *("fsdp1", "fsdp1, accumulating, bf16", "tensor parallel", "1F1B", "Interleaved1F1B, fsdp2"),
]


def trained(cluster, steps=2):
    return [each.splitlines()[-1] for each in cluster.run(f"train({steps})\n{WEIGHTS}").stdout]


@pytest.mark.parametrize(("way", "before"), [*((way, 2) for way in WAYS), ("ddp", 1), ("fsdp2", 0)])
def test_a_killed_rank_gets_its_own_part_back(training, way, before):
    cluster = training(way)
    trained(cluster, before)
    assert cluster.snapshot().count("\n") == 0  # it names nothing as left out
    unbroken = trained(cluster)
    with pytest.raises(nbdist.RankError, match="%nbdist rollback takes all ranks back"):
        cluster.run("if rank == 1: os.kill(os.getpid(), 9)")
    assert "Missing" not in cluster.rollback()
    assert trained(cluster) == unbroken


@pytest.mark.parametrize("way", ["ddp", "tensor parallel"])
def test_a_snapshot_outlives_a_restart_and_its_groups_are_made_again(training, way):
    cluster = training(way)
    trained(cluster, 1)
    cluster.snapshot()
    unbroken = trained(cluster)
    cluster.restart()
    cluster.run("others = [dist.new_group([0, 3]) for _ in range(9)]" * (way == "ddp"))
    cluster.rollback()
    assert trained(cluster) == unbroken
    made = "dist.barrier(everyone); dist.barrier(dist.new_group()); assert 'others' not in dir()"
    cluster.run(made)
