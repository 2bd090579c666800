import pytest

import nbdist
from nbdist.cli import TERMINAL
from nbdist.options.parser import read_arguments
from nbdist.text import units
from nbdist.timings.sweeps.sampling import named_pairs


def read_p2p(*argv):
    return read_arguments(argv, TERMINAL.find("p2p").options)[0]


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("1MiB,40000", (40000, 2**20)),
        ("40kB,1.5KiB,8M", (1536, 40000, 2**23)),
        ("1KiB-8KiB", (1024, 2048, 4096, 8192)),
        ("1000..5000,1000", (1000, 2000, 4000, 5000)),
    ],
)
def test_sizes_take_units_and_ranges(text, sizes):
    assert read_p2p("--sizes", text)["sizes"] == sizes


@pytest.mark.parametrize(
    ("text", "pairs"),
    [
        ("0:1", [(0, 1)]),
        ("1-2", [(1, 2), (2, 1)]),
        ("0:0-2,2:1", [(0, 1), (0, 2), (2, 1)]),
        ("all", [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]),
    ],
)
def test_pairs_name_directions_or_sets_of_ranks(text, pairs):
    assert named_pairs(read_p2p("--pairs", text)["pairs"], 3) == pairs


@pytest.mark.parametrize(
    ("command", "line", "message"),
    [
        ("p2p", "--sizes 0", "sizes in bytes such as"),
        ("p2p", "--sizes 1.5", "sizes in bytes such as"),
        ("p2p", "--sizes=-4", "sizes in bytes such as"),
        ("p2p", "--sizes 1MiB,", "sizes in bytes such as"),
        ("p2p", "--sizes 1MiB-1KiB", "runs backwards"),
        ("p2p", "--pairs 1:1", "rank 1 with itself"),
        ("p2p", "--pairs 0,1", "SOURCE:DESTINATION"),
        ("p2p", "--backend glo", "Did you mean gloo"),
        ("p2p", "--budget 0", "above zero"),
        ("p2p", "--save /no/such/folder/a.json", "cannot write"),
        ("p2p", "--compare /no/such/file.json", "Cannot read"),
        ("collectives", "--ops allreduce", "Did you mean all_reduce"),
        ("collectives", "--pairs 0:1", "no option --pairs"),
    ],
)
def test_a_bad_option_is_refused_before_anything_starts(command, line, message):
    with pytest.raises(nbdist.OptionError, match=message):
        TERMINAL.run(command, line.split(), namespace={})


def test_figures_are_spelled_in_their_units():
    assert [units.size(n) for n in (8, 40000, 2**20, 10**9)] == ["8 B", "40 kB", "1 MiB", "1 GB"]
    assert [units.duration(s) for s in (42e-6, 0.00099999, 1.3)] == ["42.0 µs", "1.00 ms", "1.30 s"]
    assert [units.rate(r) for r in (0.0125, 230.4)] == ["12.5 MB/s", "230 GB/s"]
