from xml.etree import ElementTree

import made_up_looks
import pytest

from nbdist.values.look import Look
from nbdist.values.names import fold_names
from nbdist.values.show import present
from nbdist.values.summary import Summary


@pytest.mark.parametrize(
    ("names", "folded"),
    [
        (["h.0.w1", "h.1.w1", "h.0.w3"], ["h.0-1.w1", "h.0.w3"]),
        (["a.0.e.0", "a.0.e.1", "a.1.e.0", "a.1.e.1", "a.2.e.0"], ["a.0-1.e.0-1", "a.2.e.0"]),
        ([f"block_{i}.w" for i in range(300)], ["block_0-299.w"]),
        ([f"{2 * i}.w" for i in range(300)], ["0,2,4,…,598(300).w"]),
        (["block0.w", "block1.w", "block2.w"], ["block0-2.w"]),
        (["h.007", "h.7"], ["h.007", "h.7"]),
    ],
)
def test_names_fold_and_none_is_made_up(names, folded):
    assert list(map(str, fold_names(names))) == folded
    assert sum(each.size for each in fold_names(names)) == len(names)


@pytest.mark.parametrize(("stages", "most_lines"), [(1, 20), (8, 28), (64, 82)])
def test_a_model_of_300_layers_on_64_ranks_takes_few_lines(stages, most_lines):
    text = str(present("model", made_up_looks.model(64, 300, stages, nan_on=[5])))
    assert len(text.splitlines()) <= most_lines
    assert text.count("attn.wq") == 1 and "layers.0-299.attn.wq.weight" in text
    assert "NaN on rank 5, in layers." in text
    assert ("layers.0-37 " in text) == (stages == 8)


def test_of_too_many_rows_the_one_with_nan_stays():
    shown = present("w", made_up_looks.dtensor((32, 32), (0, 1), nan_on=[1000]))
    lines = str(shown).splitlines()
    assert len(lines) < 80 and "960 more rows" in str(shown)
    assert any(line.startswith("rank 1000  ") and "[992:1024, 128:144]" in line for line in lines)


def test_gpus_with_equal_values_share_a_row_and_a_cell_of_the_picture():
    shown = present("w", made_up_looks.dtensor((2, 4), (1, None)))
    assert [line.split()[1] for line in str(shown).splitlines() if "cuda:4-7" in line] == ["4-7"]
    texts = [each.text for each in ElementTree.fromstring(shown.svg()).findall("{*}text")]
    assert texts[1:] == ["ranks 0-3", "[0:1024, 0:256]", "ranks 4-7", "[0:1024, 256:512]"]


def test_many_different_errors_are_bounded_and_every_rank_is_named():
    looks = {rank: Look(error=f"KeyError: {rank}\x1b[2J") for rank in range(1, 1024)}
    text = str(present("x", {0: Look(Summary("int", "1", checksum=1)), **looks}))
    assert "[ranks 9-1023] Other errors." in text and "\x1b" not in text and len(text) < 1000
