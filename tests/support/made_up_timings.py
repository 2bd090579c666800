"""Results for machines that are not here, to test what is said and drawn of them."""

import itertools

from nbdist.timings.links import RankLocation, link_between
from nbdist.timings.sweeps.measurements import PairRow, latency_fields
from nbdist.timings.sweeps.results import P2PResult


def sites(nodes, per_node):
    """Two sockets in each node, and NVLink between neighbours."""

    def site(rank):
        node, place = divmod(rank, per_node)
        return RankLocation(
            rank,
            node,
            f"node{node}",
            device=f"cuda:{place}",
            cores=(2 * place, 2 * place + 1),
            numa=2 * place // per_node,
            numa_distances={"0": 32, "1": 32},
            pci=str(place),
            gpu_links={str(i): "NVLink" if i == place ^ 1 else "PCIe" for i in range(per_node)},
        )

    return [site(rank) for rank in range(nodes * per_node)]


def row(machine, backend, src, dst, size):
    link = link_between(machine[src], machine[dst], backend)
    rate = 2.0 if backend == "gloo" else {"NVLink": 200.0, "PCIe": 20.0, "network": 10.0}[link]
    steady = (15e-6 if backend == "nccl" else 60e-6) + size / rate / 1e9
    return PairRow(
        backend,
        src,
        dst,
        size,
        link,
        shared_core=False,
        fresh=size == 40000,
        connect_s=0.002,
        warmup_s=1.3 if (backend, size) == ("nccl", 40000) else 3 * steady,
        gb_per_s=rate,
        peak_gb_per_s=rate,
        both_ways_gb_per_s=1.8 * rate,
        window=64,
        copy_s=steady / 4 if backend == "gloo" else None,
        **latency_fields([steady * (1 + i % 7 / 100) for i in range(140)]),
    )


def p2p(nodes=2, per_node=4, backends=("gloo", "nccl"), pairs=None):
    machine = sites(nodes, per_node)
    pairs = pairs or list(itertools.permutations(range(len(machine)), 2))
    rows = [row(machine, b, *pair, s) for b in backends for pair in pairs for s in (40000, 2**24)]
    return P2PResult(
        rows=tuple(rows),
        created="2026-01-01T00:00:00+00:00",
        seconds=9.0,
        machine=tuple(machine),
        software={"torch": "2.9.0"},
    )
