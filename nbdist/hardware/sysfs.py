"""Reads CPUs, caches and NUMA nodes from Linux's /sys under a root."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from nbdist.errors import OptionError
from nbdist.placement.machine import NO_NODE, Cpus, NumaNode
from nbdist.system.files import read_text
from nbdist.text.ranges import parse_ranges

_CPUS = "sys/devices/system/cpu"


def read_cpus(path: Path) -> Cpus:
    try:
        return tuple(sorted(parse_ranges(read_text(path), path.name)))
    except OptionError:
        return ()


def online_cpus(root: Path) -> Cpus:
    return read_cpus(root / _CPUS / "online")


def numa_nodes(root: Path, cpus: Cpus) -> tuple[NumaNode, ...]:
    folders = root.glob("sys/devices/system/node/node[0-9]*")
    free = set(cpus)
    nodes = []
    for number, folder in sorted((int(f.name[4:]), f) for f in folders if f.name[4:].isdigit()):
        own = tuple(cpu for cpu in read_cpus(folder / "cpulist") if cpu in free)
        free.difference_update(own)
        distances = read_text(folder / "distance").split()
        nodes.append(NumaNode(number, own, tuple(int(d) for d in distances if d.isdigit())))
    return tuple(nodes)


def cores(root: Path, cpus: Cpus) -> tuple[Cpus, ...]:
    """The threads of each core, for those CPUs that say."""
    return tuple(_groups(root, cpus, "topology/thread_siblings_list"))


def l3_caches(root: Path, cpus: Cpus) -> tuple[Cpus, ...]:
    for cpu in cpus[:1] + cpus[-1:]:
        for cache in (root / _CPUS / f"cpu{cpu}/cache").glob("index*"):
            if read_text(cache / "level") == "3":
                return tuple(_groups(root, cpus, f"cache/{cache.name}/shared_cpu_list"))
    return ()


def _groups(root: Path, cpus: Iterable[int], file: str) -> Iterator[Cpus]:
    """Disjoint groups of CPUs, at one read for each group."""
    free = set(cpus)
    for cpu in sorted(free):
        if cpu in free:
            group = tuple(c for c in read_cpus(root / _CPUS / f"cpu{cpu}" / file) if c in free)
            if group:
                free.difference_update(group)
                yield group


def pci_place(root: Path, pci: str) -> tuple[int, Cpus]:
    """The NUMA node and the local CPUs of a PCI device."""
    device = root / "sys/bus/pci/devices" / pci
    node = read_text(device / "numa_node")
    return int(node) if node.isdigit() else NO_NODE, read_cpus(device / "local_cpulist")
