"""How the profiler's events become a profile, without ranks."""

import json
import pickle
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up_profiles import Kineto, assert_slices_nest, merged, recorded, with_a_straggler, words

import nbdist
from nbdist.timings.sweeps.results import load_sweep
from nbdist.timings.tracing.recording import ClockReading, aligned

NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


def highest(trace, device="CPU"):
    rows = trace.profile.operators
    return {r.name: (r.calls, round(r.highest_s, 6)) for r in rows if r.device == device}


def test_an_operator_has_its_own_time_and_a_range_all_inside_it():
    events = [
        Kineto("step", 0, 9, annotation=True),
        Kineto("aten::linear", 1, 6),
        Kineto("aten::addmm", 2, 5),
        Kineto("aten::addmm", 3, 4),  # as a DTensor dispatches again
    ]
    trace = merged([recorded(0, 10, events)])
    assert highest(trace) == {"step": (1, 9), "aten::linear": (1, 2), "aten::addmm": (1, 3)}
    assert trace.profile.ranks[0].parts == (5, 0, 0, 5)


def test_overlap_counts_once_and_a_wait_inside_an_operator_is_no_compute():
    early = [
        Kineto("aten::mm", 0, 3),
        Kineto("gloo:all_reduce", 1, 8, resource=7, overlaps=True, annotation=True),
        Kineto("gloo:all_reduce", 2, 8, resource=8, overlaps=True, annotation=True),
        Kineto("aten::copy_", 7, 8, resource=7),
        Kineto("SomeBackward", 3, 9),
        Kineto("Work.wait", 3, 8, annotation=True),
    ]
    late = [Kineto("aten::mm", 0, 6)]
    trace = merged([recorded(0, 10, early, [(1, 8), (2, 8)]), recorded(1, 10, late, [(6, 8)] * 2)])
    assert [row.parts for row in trace.profile.ranks] == [(4, 2, 3, 1), (6, 2, 0, 2)]
    assert [row.caused_s for row in trace.profile.ranks] == [0, 3]
    assert highest(trace)["gloo:all_reduce"] == (2, 7)
    assert "Work.wait" not in highest(trace)


def test_kernels_are_the_compute_of_a_gpu_and_go_to_the_operator_that_launched_them():
    """CUPTI numbers its calls apart from torch's operators. A kernel is linked to the latter."""
    events = [
        Kineto("forward", 0, 0.5, annotation=True, id=1),
        Kineto("aten::mm", 0.1, 0.2, id=2),
        Kineto("cudaLaunchKernel", 0.15, 0.16, id=2, link=2),
        Kineto("record_param_comms", 0.3, 0.4, id=3),
        Kineto("forward", 1, 6, resource=7, on_gpu=True, annotation=True, id=1),
        Kineto("ampere_sgemm_128x64_nn", 1, 4, resource=7, on_gpu=True, id=90, link=2),
        Kineto("Memset (Device)", 4, 4.5, resource=7, on_gpu=True, id=91, link=2),
        Kineto("of_a_graph", 7, 8, resource=7, on_gpu=True, id=92),
        Kineto(NCCL, 2, 6, resource=20, on_gpu=True, id=93, link=3),
    ]
    trace = merged([recorded(0, 6, events, [(2, 6)], size=1, on_gpu=True)])
    assert highest(trace, "GPU") == {NCCL: (1, 4), "aten::mm": (2, 3.5), "of_a_graph": (1, 1)}
    assert trace.profile.ranks[0].parts == (4.5, 1.5, 0, 2)
    assert "by GPU time" in repr(trace) and "not measured" not in repr(trace)
    saved = trace.to_perfetto()["traceEvents"]
    assert_slices_nest(saved)
    tracks = {e["tid"]: e["args"]["name"] for e in saved if e["name"] == "thread_name"}
    assert [tracks[e["tid"]] for e in saved if e["name"] == NCCL] == ["GPU stream 20, id"]


def test_a_gpu_without_kernels_is_not_shown_as_idle():
    with_kernel = [Kineto("gemm", 1, 2, resource=7, on_gpu=True)]
    without = [Kineto("aten::item", 0, 4)]
    trace = merged(
        [
            recorded(0, 4, with_kernel, [(3, 4)], on_gpu=True),
            recorded(1, 4, without, [(1, 4)], on_gpu=True),
        ]
    )
    assert trace.profile.operators[0].lowest_s == 1
    assert trace.profile.ranks[1].parts == (1, 1, 2, 0)
    assert "GPU time was not measured on rank 1" in words(trace)


def test_a_rank_counts_as_zero_only_where_it_is_known_not_to_have_run_the_operator():
    many = [Kineto(f"op{i}", i, i + 0.9) for i in range(300)]
    ranks = [[Kineto("rare", 0, 5)], [*many, Kineto("rare", 300, 300.1)], []]
    rare = merged([recorded(rank, 301, own) for rank, own in enumerate(ranks)]).profile.operators[0]
    assert (rare.lowest_s, rare.lowest_rank, rare.median_s, rare.highest_rank) == (0, 2, 2.5, 0)


def test_only_the_covered_part_counts_and_the_longest_events_are_saved():
    events = [Kineto("outer", 0, 9), Kineto("inner", 1, 2), Kineto("late", 7, 8)]
    trace = merged([recorded(0, 10, events, most_slices=1, cut_at=5, limit="it was full")])
    assert highest(trace) == {"outer": (1, 4), "inner": (1, 1)}
    assert "covers only the first 5.00 s of 10.0 s: it was full" in words(trace)
    assert [e["name"] for e in trace.to_perfetto()["traceEvents"] if "cat" in e] == ["outer"]
    assert "leaves out the shortest 1 event" in words(trace)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 9), st.booleans()), max_size=20))
def test_any_events_nest_in_the_file_on_a_clock_that_drifts(times):
    events = [Kineto("op", a / 7, (a + b) / 7, overlaps=overlaps) for a, b, overlaps in times]
    readings = [ClockReading(0, -1000, 0), ClockReading(10, -1000.013, 0)]
    trace = merged([aligned(recorded(0, 5, events), readings)])
    saved = trace.to_perfetto()["traceEvents"]
    assert_slices_nest(saved)
    starts = sorted(each["ts"] / 1e6 for each in saved if each["name"] == "op")
    assert starts == pytest.approx(sorted(1000 + a / 7 * 1.0013 for a, _, _ in times), abs=1e-6)
    assert sum(trace.profile.ranks[0].parts) == pytest.approx(5)


@pytest.mark.parametrize("size", [64, 1024])
def test_many_ranks_are_folded_around_the_straggler(size):
    trace = with_a_straggler(size, late=37)
    lines = repr(trace).splitlines()
    assert len(lines) < 30 and max(map(len, lines)) <= 100
    assert any(line.startswith("rank 37 ") for line in lines)
    assert any("others, median" in line for line in lines)
    assert "rank 37" in ElementTree.fromstring(trace.svg()).itertext()
    assert len(trace.html()) < 100_000 and len(pickle.dumps(trace)) < 1000 * size


def test_a_saved_profile_loads_whole_and_a_damaged_one_is_refused(tmp_path):
    trace, file = with_a_straggler(20, late=3), tmp_path / "profile.json"
    trace.save(file)
    assert nbdist.load_timings(file) == trace.profile
    with pytest.raises(nbdist.OptionError, match="holds a profile, which cannot be compared"):
        load_sweep(file)
    for damage in (None, {"seconds": 1}, replace(trace.profile, ranks=()).to_json()):
        file.write_text(json.dumps({**trace.to_perfetto(), "profile": damage}))
        with pytest.raises(nbdist.OptionError, match="damaged"):
            nbdist.load_timings(file)
