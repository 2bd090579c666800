"""The store and its chart, from made-up points."""

import math
import pickle
import xml.etree.ElementTree as ET
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.metrics import series
from nbdist.metrics import store as store_module
from nbdist.metrics.plots import chart_of
from nbdist.metrics.store import MetricStore
from nbdist.metrics.table import Metrics


def add(store, rank, name, steps, values):
    store.add(rank, name, array("d", steps), array("d", values))


def shown(store):
    return Metrics(store, store.clear)


def text(store):
    return " ".join(repr(shown(store)).split())


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(store_module, "MOST_POINTS", 4000)
    return MetricStore(limit=4000)


def test_thinning_keeps_spikes_nans_and_the_true_mean_and_says_so(small):
    add(small, 0, "seldom", range(0, 50_000, 1000), range(50))
    for start in range(0, 50_000, 500):
        for rank in range(4):
            steps = range(start, start + 500)
            odd = {(1, 12_345): 99.0, (2, 23_456): -99.0, (3, 34_567): math.nan}
            add(small, rank, "x", steps, [odd.get((rank, s), s % 4 == 0) for s in steps])
        assert small.kept <= 4000
    rows = list(shown(small))
    assert len(rows) == small.kept
    assert {(1, 12_345, "x", 99.0), (2, 23_456, "x", -99.0), (0, 49_999, "x", 0.0)} <= set(rows)
    assert [row[:2] for row in rows if math.isnan(row[3])] == [(3, 34_567)]
    assert len(shown(small)["seldom"]) == 50
    # The extremes that are kept would give 0.5.
    assert chart_of(small, ["x"]).plots[0].mean[0][1] == 0.25
    assert "x is NaN on rank 3 at step 34567." in text(small)
    assert "The points of x are thinned, from 200,000 to" in text(small)
    assert "99 (rank 1, step 12345)" in text(small)


def test_a_nan_is_named_where_it_began_and_breaks_the_mean():
    store = MetricStore()
    for rank in range(3):
        add(store, rank, "loss", range(4), [1, math.nan if rank == 2 else 1, 1, math.nan])
    add(store, 1, "norm", [7], [-math.inf])
    assert "loss is NaN on rank 2 at step 1, and 3 more times (in all on ranks 0-2)." in text(store)
    assert "norm is -inf on rank 1 at step 7." in text(store)
    mean = chart_of(store, ["loss"]).plots[0].mean
    assert [math.isnan(value) for _, value in mean] == [False, True, False, True]
    assert "NaN or infinity" in shown(store).svg()


def test_a_live_mean_waits_for_ranks_that_lag_and_a_final_one_names_its_ranks(monkeypatch):
    monkeypatch.setattr(series, "_LAG_S", math.inf)
    store = MetricStore()
    add(store, 0, "loss", range(2), [0, 0])
    add(store, 1, "loss", range(4), [8, 8, 8, 8])
    (live,) = chart_of(store, ["loss"], live=True).plots
    assert (live.mean, live.spell_last()) == ([(0, 4), (1, 4)], "4")
    assert chart_of(store, ["loss"]).plots[0].spell_last() == "8 (rank 1)"


def test_a_step_that_goes_back_begins_a_run_with_a_mean_of_its_own():
    store = MetricStore()
    for rank in (0, 1):
        add(store, rank, "loss", [0, 1, 2], [10, math.nan, 10])
    assert store.begin_cell() == {"loss": 3}
    for rank in (2, 0, 1):  # rank 2 has come with a resize
        add(store, rank, "loss", [0, 1], [rank, rank])
    (plot,) = chart_of(store, ["loss"]).plots
    assert (plot.mean, len(plot.earlier)) == ([(0, 1), (1, 1)], 1)
    assert len(shown(store)) == 12
    assert store.begin_cell() == {"loss": 2}
    assert "went back" in text(store)
    assert "loss was NaN on ranks 0-1 at step 1 of an earlier run" in text(store)


def test_endless_runs_and_names_are_bounded_and_that_is_said(small):
    for rank in (0, 1):
        add(small, rank, "down", range(1000, 0, -1), [1] * 1000)
    assert len(shown(small)) == 2 * store_module.MOST_RUNS
    assert "dropped to make room, with 1,800 points" in text(small)
    for number in range(300):
        add(small, 0, f"layer {number}", [0], [math.inf if number == 200 else 0])
    assert "Dropped: 45 points" in text(small)
    assert "12 of 256 names are drawn" in text(small)
    assert "layer 200" in shown(small).svg()


@pytest.mark.parametrize("ranks", [64, 1024])
def test_the_size_of_a_chart_does_not_grow_with_the_ranks(ranks):
    store = MetricStore()
    for rank in range(ranks):
        add(store, rank, "loss", range(200), [math.sin(rank * step) for step in range(200)])
    assert len(pickle.dumps(chart_of(store, ["loss"]))) < 400_000
    assert len(shown(store).svg()) < 150_000
    assert len(repr(shown(store))) < 500


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.sampled_from(["a", "</text><script>&"]),
            st.integers(-5, 5) | st.integers(-(10**15) + 1, 10**15 - 1),
            st.floats(),
        ),
        min_size=1,
        max_size=30,
    )
)
def test_any_few_points_are_kept_exactly_and_can_be_drawn(points):
    store = MetricStore()
    for rank, name, step, value in points:
        add(store, rank, name, [step], [value])
    expected = [(rank, step, name, value) for rank, name, step, value in points]
    assert sorted(map(repr, shown(store))) == sorted(map(repr, expected))
    bundle = shown(store).bundle()
    assert not any(each.tag.endswith("script") for each in ET.XML(bundle["image/svg+xml"]).iter())
    assert "</text><script>" not in bundle["text/html"]
    assert ("NaN on" in text(store)) <= any(math.isnan(each[3]) for each in points)


def test_the_frame_has_its_four_columns_even_when_empty():
    store = MetricStore()
    assert list(shown(store).to_pandas().columns) == ["rank", "step", "name", "value"]
    assert "Nothing has been logged" in text(store)
    add(store, 3, "loss", [5], [0.25])
    frame = shown(store).to_pandas()
    assert frame.to_dict("records") == [{"rank": 3, "step": 5, "name": "loss", "value": 0.25}]
    with pytest.raises(KeyError, match="Did you mean loss"):
        shown(store)["los"]
