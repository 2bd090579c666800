from dataclasses import replace
from xml.etree import ElementTree

import pytest
from machines import NAMES, real

from nbdist.display.topology import Topology
from nbdist.placement.layout import Observed, observed_layout, planned_layout
from nbdist.placement.plan import PlacementRequest, plan
from nbdist.text.ranges import format_ranges


def texts(topology):
    picture = ElementTree.fromstring(topology._repr_svg_())
    return [element.text for element in picture.iter("{http://www.w3.org/2000/svg}text")]


def live(host, first_rank, **rank_1):
    machine = replace(real("perlmutter-gpu"), name=host)
    planned = plan(machine, PlacementRequest())
    seen = [Observed(s.cpus, s.threads, s.gpu, s.pci, s.memory_node) for s in planned.placements]
    seen[1] = replace(seen[1], **rank_1)
    ranks = zip(range(first_rank, first_rank + 4), planned.placements, seen, strict=True)
    return observed_layout(host, machine, planned, list(ranks))


@pytest.mark.parametrize("name", NAMES)
def test_the_picture_and_the_text_show_every_rank(name):
    machine = real(name)
    planned = plan(machine, PlacementRequest())
    topology = Topology([planned_layout(machine, planned)], live=False)
    words = texts(topology)
    for placement in planned.placements:
        assert words.count(str(placement.local_rank)) > len(machine.cores_of(placement.cpus))
        assert words[words.index(f"GPU {placement.gpu}") + 1] == f"rank {placement.local_rank}"
        assert format_ranges(placement.cpus) in repr(topology)


def test_like_nodes_are_drawn_once_and_an_odd_one_by_itself():
    topology = Topology([live("a", 0), live("b", 4), live("c", 8, cpus=(32,))], live=True)
    assert texts(topology).count("NUMA 0") == 2
    assert "The same on b (ranks 4-7)." in repr(topology)
    assert "Rank 9 runs on CPUs 32, not the planned 32-47,96-111" in repr(topology)


def test_a_rank_on_another_gpu_than_planned_is_shown_there_and_warned_of():
    shown = Topology([live("a", 0, pci="0000:c1:00.0")], live=True).to_json()
    assert (shown["ranks"][1]["pci"], shown["ranks"][1]["numa"]) == ("0000:c1:00.0", 0)
    assert "chosen for 0000:41:00.0" in shown["warnings"][0]


def test_a_host_name_stays_text():
    name = "</text><script>&"
    assert any(text.startswith(name) for text in texts(Topology([live(name, 0)], live=True)))


def test_a_note_is_not_drawn_as_a_warning_whatever_it_says():
    layout = replace(live("a", 0), warnings=("far",), notes=("Warning lights are on.",))
    picture = ElementTree.fromstring(Topology([layout], live=True)._repr_svg_())
    assert [each.text for each in picture.findall("*[@class='warning']")] == ["Warning: far"]
