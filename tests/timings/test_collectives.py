"""collectives on real ranks."""

from xml.etree import ElementTree

import pytest

import nbdist

QUICK = {"sizes": 1200, "budget": 0.2}


def test_each_collective_has_the_bandwidths_of_nccl_tests(cluster, tmp_path):
    result = cluster.collectives(sizes="1200,64KiB", budget=0.5)
    factors = {row.op: row.busbw_gb_per_s / row.algbw_gb_per_s for row in result.rows}
    gathers = dict.fromkeys(("all_gather", "reduce_scatter", "all_to_all"), 2 / 3)
    assert factors == pytest.approx({"all_reduce": 4 / 3, "broadcast": 1, **gathers})
    for row in result.rows:
        assert row.algbw_gb_per_s == pytest.approx(row.bytes / row.median_s / 1e9)
    assert result.sizes == [1200, 65532]
    assert "Sizes are rounded" in " ".join(result.document().notes)
    assert "reduce_scatter" in ElementTree.fromstring(result.svg()).itertext()
    result.save(tmp_path / "run.json")
    assert len(result.compare(tmp_path / "run.json").rows) == 10


def test_a_group_of_some_ranks_can_be_timed(cluster):
    [row] = cluster.collectives(ranks=[2, 1], ops="broadcast", **QUICK).rows
    assert row.ranks == 2
    with pytest.raises(nbdist.OptionError, match="needs two"):
        cluster.collectives(ranks=1)


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("all_reduce", "all_reduce"),
        ("broadcast", "broadcast"),
        ("all_gather", "all_gather_single"),
        ("reduce_scatter", "reduce_scatter_single"),
        ("all_to_all", "all_to_all_single"),
    ],
)
def test_one_wrong_element_on_one_rank_is_caught(cluster, op, function):
    older = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}
    cluster.run(
        f"""
right = getattr(dist, "{function}", None) or dist.{older.get(op, function)}
def wrong(result, *args, **kwargs):
    right(result, *args, **kwargs)
    result[-1] += rank == 2
dist.{function} = wrong
"""
    )
    with pytest.raises(nbdist.Error, match=f"on rank 2: {op} of 1.2 kB gave a wrong result"):
        cluster.collectives(ops=op, **QUICK)


def test_an_operation_that_the_backend_lacks_is_marked(cluster):
    # gloo has all five on the CPU. These are torch's words for one that a backend lacks.
    cluster.run(
        "def lacking(*args, **kwargs):\n"
        "    raise RuntimeError('Backend gloo does not support alltoall_base')\n"
        "dist.all_to_all_single = lacking"
    )
    result = cluster.collectives(ops="all_to_all,broadcast", **QUICK)
    assert [row.median_s is None for row in result.rows] == [True, False]
    assert "not supported" in repr(result)
    assert any(each.startswith("gloo lacks all_to_all") for each in result.findings)


def test_the_magic_gives_a_result_to_keep(kernel):
    kernel.run("r = %nbdist collectives --ops all_reduce --sizes 1200 --budget 0.2")
    assert "busbw" in kernel.run("r").text
