from dataclasses import replace

from made_up_timings import p2p

from nbdist.timings.sweeps import suspects


def slowed(result, pairs, factor):
    def slow(row):
        return replace(row, gb_per_s=row.gb_per_s / factor, peak_gb_per_s=row.gb_per_s / factor)

    return [slow(row) if (row.src, row.dst) in pairs else row for row in result.rows]


def test_links_of_different_kinds_are_not_held_against_each_other():
    assert suspects.find(p2p().rows) == []


def test_a_link_at_half_its_width_is_suspected():
    [found] = suspects.find(slowed(p2p(backends=["nccl"]), [(2, 3)], 2))
    assert (found.row.src, found.row.dst, found.typical.link) == (2, 3, "NVLink")


def test_one_slow_node_of_three_is_suspected_though_it_has_most_of_the_links():
    pairs = {(0, 2), (2, 0), (1, 2), (2, 1)}
    found = suspects.find(slowed(p2p(3, 1, ["nccl"]), pairs, 5))
    assert {(each.row.src, each.row.dst) for each in found} == pairs


def test_pairs_that_share_a_core_are_held_against_each_other():
    rows = slowed(p2p(4, 1, ["gloo"]), {(0, 1), (1, 0), (2, 3), (3, 2)}, 10)
    assert len(suspects.find(rows)) == 4
    assert suspects.find([replace(r, shared_core=r.src ^ r.dst == 1) for r in rows]) == []


def test_a_suspect_is_cleared_by_one_good_round_or_a_machine_that_is_slow_all_over():
    [found] = suspects.find(slowed(p2p(backends=["nccl"]), [(2, 3)], 5))
    slow, fast = found.row, found.typical
    assert suspects.still_slow(found, [slow, slow], [fast, fast])
    assert not suspects.still_slow(
        found, [slow, replace(slow, peak_gb_per_s=fast.gb_per_s)], [fast, fast]
    )
    assert not suspects.still_slow(found, [slow, slow], [slow, slow])
