"""What a result says, draws and saves."""

import csv
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from made_up_timings import p2p

import nbdist
from nbdist.timings.sweeps.measurements import SlowLink


def test_the_findings_give_the_warm_up_the_copies_and_the_faster_backend():
    gloo, nccl, rivalry, evenness = p2p(1, 4).findings
    assert "Copies through the CPU are 24% of the time at 16 MiB" in gloo
    assert "takes 1.30 s and later ones 17.5 µs" in nccl
    assert "7,400 times too high" in nccl
    assert rivalry == (
        "Once warm, nccl is 4.7 times as fast as gloo at 40 kB, and 9.9 times as fast at 16 MiB."
    )
    assert evenness == "No link stands out from the others of its kind."


def test_a_link_with_no_other_of_its_kind_is_not_called_even():
    assert "stands out" not in repr(p2p(2, 1))


def test_slow_pairs_between_two_nodes_are_named_as_one_link():
    slow = [SlowLink("nccl", src, 4, "network", 2**24, "gb_per_s", 1.0, 10.0) for src in (0, 1)]
    said = [each for each in replace(p2p(), slow_links=tuple(slow)).findings if "link" in each]
    assert len(said) == 1
    assert "node0 → node1 (ranks 0 → 4, 1 → 4) is 10 times slower" in said[0]


@pytest.mark.parametrize(("nodes", "per_node"), [(1, 2), (2, 4), (8, 8)])
def test_the_picture_has_a_cell_for_every_pair_in_both_heatmaps(nodes, per_node):
    result = p2p(nodes, per_node, ["nccl"])
    cells = ElementTree.fromstring(result.svg()).findall(".//*[@data-cell]")
    assert len(cells) == 2 * len(result.pairs)
    assert len(repr(result).splitlines()) < 60


def test_two_backends_side_by_side_have_one_scale_of_colours():
    svg = ElementTree.fromstring(p2p(1, 2).svg())
    assert [each.text for each in svg.findall(".//*[@data-low]")] == ["200 GB/s"] * 2
    assert [each.text for each in svg.findall(".//*[@data-high]")] == ["2.00 GB/s"] * 2
    assert len({each.get("fill") for each in svg.findall(".//*[@data-cell]")}) == 2


def test_a_name_from_a_file_stays_text():
    result = p2p(1, 2)
    name = "</script><b>x"
    named = replace(
        result,
        machine=tuple(replace(site, host=name) for site in result.machine),
        rows=tuple(replace(row, link=name) for row in result.rows),
    )
    assert name not in named.html()
    assert name in "".join(ElementTree.fromstring(named.svg()).itertext())


def test_a_result_comes_back_from_json_as_it_was(tmp_path):
    result = replace(p2p(), slow_links=(SlowLink("nccl", 0, 4, "network", 8, "median_s", 2, 1),))
    result.save(tmp_path / "run.json")
    assert nbdist.load_timings(tmp_path / "run.json") == result


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(format=2), "has format 2"),
        (lambda data: data.update(rows=[]), "damaged"),
        (lambda data: data.update(machine=data["machine"][:1]), "damaged"),
        (lambda data: data["rows"][0].update(median_s="fast"), "damaged"),
        (lambda data: data["rows"][1].update(gb_per_s=0), "damaged"),
        (lambda data: data.pop("kind"), "holds no timings"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, change, message):
    change(data := p2p(1, 2).to_json())
    (tmp_path / "run.json").write_text(json.dumps(data))
    with pytest.raises(nbdist.Error, match=message):
        nbdist.load_timings(tmp_path / "run.json")


def test_rows_export_to_csv_and_pandas(tmp_path):
    result = p2p(1, 2)
    result.save(tmp_path / "run.csv")
    medians = [row.median_s for row in result.rows]
    lines = csv.DictReader((tmp_path / "run.csv").read_text().splitlines())
    assert [float(line["median_s"]) for line in lines] == medians
    assert list(result.to_pandas().median_s) == medians


def test_a_comparison_names_what_has_changed(tmp_path):
    before = p2p(backends=["nccl"])
    before.save(tmp_path / "before.json")
    slower = {("network", 40000): 3}
    rows = [replace(r, median_s=r.median_s * slower.get((r.link, r.bytes), 1)) for r in before.rows]
    rows[1] = replace(rows[1], median_s=rows[1].median_s * 9)
    now = replace(before, rows=tuple(rows), software={"torch": "2.10.0"})
    largest, pair, software = now.compare(tmp_path / "before.json").document().findings
    assert "network at 40 kB over nccl is 3.0 times slower" in largest
    assert "0 → 1 at 16 MiB" in pair
    assert "torch was 2.9.0 and is 2.10.0" in software
    assert "No median time" in repr(before.compare(before))
    with pytest.raises(nbdist.Error, match="no measurement in common"):
        before.compare(p2p(backends=["gloo"]))
