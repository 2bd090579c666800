"""Reads CPUs, caches, NUMA nodes and cgroup limits from Linux's /sys and /proc under a root."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from nbdist.errors import OptionError
from nbdist.placement.machine import NO_NODE, Cpus, NumaNode
from nbdist.text.ranges import parse_ranges

_CPUS = "sys/devices/system/cpu"


def read_text(path: Path) -> str:
    """A file's text, or nothing if it is missing or forbidden."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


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


def cpu_quota(root: Path) -> float | None:
    """The tightest CPU limit on this process's cgroup or any above it, in CPUs."""
    limits = []
    for line in read_text(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = PurePosixPath(path.lstrip("/"))
        # A container sees its own cgroup at the top of the mount, whatever the path says.
        for group in (own, *own.parents):
            if controllers:
                folder = root / "sys/fs/cgroup/cpu" / group
                words = [read_text(folder / f"cpu.cfs_{key}_us") for key in ("quota", "period")]
            else:
                words = read_text(root / "sys/fs/cgroup" / group / "cpu.max").split()
            if len(words) == 2 and all(word.isdigit() and int(word) for word in words):
                limits.append(int(words[0]) / int(words[1]))
    return min(limits, default=None)
