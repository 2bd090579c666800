from dataclasses import replace
from types import SimpleNamespace

import fake_nvidia
import pynvml
import pytest
from made_up_timings import sites

from nbdist.rank.timings.survey import gpu_links
from nbdist.timings.links import crowded, link_between, share_a_core
from nbdist.timings.sweeps.sampling import sample


def test_a_link_is_named_for_the_way_that_its_backend_takes():
    first, neighbour, far, _, remote, *_ = sites(2, 4)
    others = (neighbour, far, remote)
    assert [link_between(first, each, "nccl") for each in others] == ["NVLink", "PCIe", "network"]
    over_gloo = [link_between(first, each, "gloo") for each in others]
    assert over_gloo == ["same NUMA node", "across sockets", "network"]
    one_socket = replace(first, numa_distances={"1": 12})
    assert link_between(one_socket, far, "gloo") == "across NUMA nodes"
    assert link_between(replace(first, numa=None), far, "gloo") == "same node"


def test_ranks_share_a_core_only_on_one_machine_with_none_to_spare():
    a, b, remote, _ = (replace(site, cores=(0,)) for site in sites(2, 2))
    assert share_a_core(a, b) and not share_a_core(a, remote)
    assert share_a_core(replace(a, boot="x"), replace(remote, boot="x"))
    assert not share_a_core(replace(a, cores=(0, 1)), replace(b, cores=(0, 1)))
    assert crowded([a, b, remote]) == [0, 1]


@pytest.mark.parametrize(("nodes", "per_node"), [(1, 64), (8, 8), (100, 4), (40, 1)])
def test_a_sample_covers_every_node_and_kind_of_link(nodes, per_node):
    machine = sites(nodes, per_node)
    pairs = sample(machine, ["nccl"], 72)
    covered = {(machine[a].node, link_between(machine[a], machine[b], "nccl")) for a, b in pairs}
    kinds = ["network"] * (nodes > 1) + ["NVLink", "PCIe"] * (per_node > 1)
    assert covered == {(node, kind) for node in range(nodes) for kind in kinds}
    assert len(pairs) <= max(72, 6 * nodes)
    assert {(b, a) for a, b in pairs} == set(pairs)
    assert pairs == sample(machine, ["nccl"], 72)


def test_a_small_cluster_is_timed_in_full():
    assert len(sample(sites(1, 8), ["gloo"], 72)) == 56


def test_nvml_tells_nvlink_from_pcie(monkeypatch):
    cards = [fake_nvidia.Card(f"0000:0{i}:00.0", fake_nvidia.uuid(i)) for i in range(5)]
    fake_nvidia.install_nvml(monkeypatch, cards)
    ancestors = {3: pynvml.NVML_TOPOLOGY_NODE, 4: pynvml.NVML_TOPOLOGY_SYSTEM}
    calls = {
        "NvLinkState": lambda card, link: link < 2,
        "NvLinkRemotePciInfo": lambda card, link: SimpleNamespace(busId="00000000:01:00.0"),
        "P2PStatus": lambda a, b, index: 0 if b is cards[2] else 5,
        "TopologyCommonAncestor": lambda a, b: ancestors[cards.index(b)],
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", call)
    kinds = list(gpu_links(cards[0].pci).values())
    assert kinds == ["NVLink ×2", "NVLink", "PCIe", "across sockets"]
