import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nbdist
from nbdist.options.cell import CELL_OPTIONS
from nbdist.options.cluster import CLUSTER_OPTIONS, spell_options
from nbdist.options.parser import read_arguments, read_keywords, split_line
from nbdist.options.presets import resolve
from nbdist.text.ranges import format_ranges, parse_ranges

ALL = (*CELL_OPTIONS, *CLUSTER_OPTIONS)


def read(line):
    return read_arguments(split_line(line), ALL)[0]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--nproc 8", {"nproc": 8}),
        ("--nproc=8  # eight of them", {"nproc": 8}),
        ("--nproc_per_node 8", {"nproc": 8}),
        ("--nproc-per-node=8 --nproc 8", {"nproc": 8}),
        ("--nproc\u00a08\r", {"nproc": 8}),
        ("--ranks 0,2-3 --show none", {"ranks": (0, 2, 3), "show": "none"}),
        ("--env A=1 --env 'B=x y#z' --env C=", {"env": {"A": "1", "B": "x y#z", "C": ""}}),
        ("--preload a,b.c --preload d", {"preload": ("a", "b.c", "d")}),
        ("--setup 'echo \u201c--x\u201d'", {"setup": "echo \u201c--x\u201d"}),
        ("--backend cpu:gloo,cuda:NCCL", {"backend": "cpu:gloo,cuda:nccl"}),
        ("--start-timeout 2m", {"start_timeout": 120}),
    ],
)
def test_a_line_gives_checked_values(line, expected):
    assert read(line) == expected


@pytest.mark.parametrize(
    ("line", "cause", "fix"),
    [
        ("--nproc 0", "from 1 to", "--nproc 1"),
        ("--nproc -2", "not -2", "--nproc 1"),
        ("--nproc 100000", "not 100000", "--nproc 512"),
        ("--nproc eight", "'eight'", "--nproc 8"),
        ("--nproc-per-node gpu", "'gpu'", "Leave --nproc out"),
        ("--nproc $n", "'$n'", "exists in the notebook"),
        ("--npoc 8", "no option --npoc", "Did you mean --nproc?"),
        ("-nproc", "needs a value", "--nproc N"),
        ("--nproc 2 --nproc 3", "twice", "Keep one"),
        ("--ranks 3-1", "backwards", "1-3"),
        ("--ranks 0-99999999999", "99999999999", "up to"),
        ("--ranks 0, 1", "'0,'", "0,2-3"),
        ("--show al", "'al'", "Did you mean all?"),
        ("--device gpu", "'gpu'", "cuda"),
        ("--env DEBUG", "NAME=VALUE", "NCCL_DEBUG=INFO"),
        ("--env RANK=3", "cannot set RANK", "Leave it out"),
        ("--preload a.class", "'a.class'", "module names"),
        ("--preload a-b", "'a-b'", "module names"),
        ("--setup 'module load", "never closed", "'"),
        ("--setup module load", "'load'", "needs quotes"),
        ("\u2014nproc 2", "EM DASH", "plain hyphens"),
        ("--env \u201cA=b\u201d", "LEFT DOUBLE QUOTATION MARK", "straight quotes"),
        ("--nproc 2\u200b", "ZERO WIDTH SPACE", "Type them again"),
    ],
)
def test_a_bad_line_names_the_cause_and_the_fix(line, cause, fix):
    with pytest.raises(nbdist.OptionError) as refusal:
        read(line)
    assert cause in str(refusal.value)
    assert fix in str(refusal.value)
    assert len(str(refusal.value).splitlines()) <= 3


def test_python_values_mean_the_same_as_their_text():
    keywords = {"nproc": 2, "gpus": [3, 1], "env": {"A": 1}, "preload": ["a", "b"], "setup": None}
    assert read_keywords(keywords, ALL) == read("--nproc 2 --gpus 3,1 --env A=1 --preload a,b")


@pytest.mark.parametrize("keywords", [{"nproc": True}, {"nproc": 2.5}, {"npoc": 2}, {"gpus": []}])
def test_bad_python_values_are_refused(keywords):
    with pytest.raises(nbdist.OptionError):
        nbdist.start(**keywords)


def test_spelled_options_read_back_the_same():
    given = read("--nproc 2 --env 'A=x y' --env B=$c --setup=-x --gpus 3,1 --preload a,b")
    assert read(spell_options(given)) == given


@given(st.sets(st.integers(0, 300), min_size=1))
def test_range_lists_read_back_the_same(numbers):
    assert parse_ranges(format_ranges(numbers), "--ranks") == tuple(sorted(numbers))


awkward = st.text("0123456789-,:=. eEkMiB'\"\\#$[]\u0663\u00b2\n\0") | st.text()


@given(st.lists(st.sampled_from([each.flag for each in ALL]) | awkward, max_size=5))
def test_any_line_gives_values_or_our_own_error(words):
    with contextlib.suppress(nbdist.Error):
        assert set(read(" ".join(words))) <= {each.name for each in ALL}


anything = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.binary() | awkward,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward, inner, max_size=2),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from([o.name for o in CLUSTER_OPTIONS]), anything, max_size=3))
def test_any_keywords_give_options_or_our_own_error(keywords):
    with contextlib.suppress(nbdist.Error):
        options = resolve(read_keywords(keywords, CLUSTER_OPTIONS))
        assert set(options.sources) == set(keywords)


def test_gpus_cannot_be_chosen_for_ranks_on_the_cpu():
    with pytest.raises(nbdist.OptionError, match="--device cpu uses none"):
        resolve(read("--device cpu --gpus 0"))
