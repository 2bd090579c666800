"""What the head knows of the ranks' models. It outlasts their processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from nbdist.head.ranks import Rank
from nbdist.protocol.replicas import Marks, Members


@dataclass
class Legacy:
    """What is known of the process that a rank has replaced, and of the refills since."""

    heirs: Mapping[str, Members] = field(default_factory=dict)  # by model, who has a replica
    groups: frozenset[str] = frozenset()  # its variables that were process groups
    died: bool = False  # or else the rank is new to the cluster, or was never replaced
    by_name: bool = False  # its refills have all been of named variables


class Lineage:
    def __init__(self) -> None:
        self.marked: list[tuple[Rank, int]] = []  # who was last asked for marks, and its runs then
        self.marks: WeakKeyDictionary[Rank, Marks] = WeakKeyDictionary()
        self.legacies: WeakKeyDictionary[Rank, Legacy] = WeakKeyDictionary()
        self.troubled = False  # the last comparison has found something
