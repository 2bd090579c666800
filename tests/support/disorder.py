"""What must still hold after a cell has changed something about its process."""

from hanging import HEALED, assert_sums_are_right, failure, pids


def assert_kept(cluster):
    assert [each.tolist() for each in cluster.pull("x")] == [[1.0] * 4] * 3


def assert_is_interrupted(cluster, code):
    """By one interrupt, and at no cost."""
    before = pids(cluster)
    message = failure(cluster, code, timeout=1)
    assert "Timed out" in message and pids(cluster) == before
    assert_kept(cluster)
    return message


def assert_recovers(cluster):
    """From a hang and from an interrupt."""
    message = failure(cluster, "if rank == 0: dist.barrier()")
    assert "will never join" in message and HEALED in message
    assert "time.sleep(999)" in assert_is_interrupted(cluster, "dist.barrier(); time.sleep(999)")
    assert_sums_are_right(cluster)
