"""Where each timed rank runs, and what lies between two of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbdist.text.table import group_by

Pair = tuple[int, int]  # source, destination

NETWORK = "network"
# NCCL's ways within a node whose ranks share GPUs. Neither is a link.
SHARED_GPU, LOOPBACK = "shared GPU", "loopback"
NO_LINK = (
    "Ranks share GPUs (--share-gpus), so these figures measure no link: the ranks on a GPU take "
    "turns, and NCCL goes through sockets."
)
NO_LINK_IN_SHORT = "shared GPUs: no link is measured"
_COPIES_TAKE_TURNS = (
    "Ranks share GPUs (--share-gpus), so these figures measure no link between GPUs: the ranks on "
    "a GPU take turns to copy."
)

_OTHER_SOCKET = 20  # NUMA distances within a socket are 10 to 16, and between sockets 20 or more


@dataclass(frozen=True)
class RankLocation:
    rank: int
    node: int
    host: str
    device: str = "cpu"
    device_name: str = ""
    cores: tuple[int, ...] = ()  # each physical core that it may run on, by its first thread
    numa: int | None = None  # where all of those are in one NUMA node
    numa_distances: Mapping[str, int] = field(default_factory=dict)  # by the other node's id
    boot: str = ""  # equal for containers on one machine, which may share its cores
    pci: str = ""
    gpu_links: Mapping[str, str] = field(default_factory=dict)  # by the other GPU's PCI address
    shares_gpus: bool = False  # whether the ranks of its node do
    sockets_only: bool = False  # whether NCCL is kept to sockets, as some node's ranks do


def link_between(a: RankLocation, b: RankLocation, backend: str) -> str:
    if a.node != b.node:
        return NETWORK
    if backend == "nccl" and a.shares_gpus:
        return SHARED_GPU if a.pci == b.pci else LOOPBACK
    if backend == "nccl":  # gloo goes through the CPUs, whatever joins the GPUs
        return a.gpu_links.get(b.pci, "same node")
    if a.numa is None or b.numa is None:
        return "same node"
    if a.numa == b.numa:
        return "same NUMA node"
    far = a.numa_distances.get(str(b.numa), 0) >= _OTHER_SOCKET
    return "across sockets" if far else "across NUMA nodes"


def sharing_caveat(locations: Sequence[RankLocation], backends: Sequence[str]) -> list[str]:
    """What shared GPUs mean for the figures of these ranks."""
    if any(location.shares_gpus for location in locations):
        return [NO_LINK if "nccl" in backends else _COPIES_TAKE_TURNS]
    between_nodes = len({location.node for location in locations}) > 1
    if between_nodes and "nccl" in backends and any(each.sockets_only for each in locations):
        return ["--share-gpus keeps NCCL to sockets between nodes, whatever faster link they have."]
    return []


def share_a_core(a: RankLocation, b: RankLocation) -> bool:
    """Whether the two must take turns. Unpinned ranks with cores to spare need not."""
    one_machine = a.node == b.node or (a.boot != "" and a.boot == b.boot)
    return one_machine and len({*a.cores, *b.cores}) == 1


def crowded(locations: list[RankLocation]) -> list[int]:
    """The ranks that must take turns on a core when all of these run at once."""
    rivals = group_by(locations, lambda each: (each.boot or each.node, each.cores))
    too_many = (own for (_, cores), own in rivals.items() if len(own) > len(cores) > 0)
    return sorted(each.rank for own in too_many for each in own)
