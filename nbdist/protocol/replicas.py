"""What ranks tell the head about the variables that several of them hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

KEY = r"[\w./:-]+"  # a dict's key that can be part of a name on a magic's line
PICKLED = "pickled"  # the layout of a value that a sync replaces whole

Members = tuple[int, ...]
Routes = Mapping[str, Members]  # by the label of each part, the ranks that it is copied into


@dataclass(frozen=True)
class Mark:
    """A model between two cells."""

    sample: int  # a checksum of some values of each parameter
    varied: bool  # they are not just zeros and ones, which any two new layers may share
    trained: bool


@dataclass(frozen=True)
class Marks:
    models: Mapping[str, Mark]
    groups: frozenset[str]  # the variables that are process groups


@dataclass(frozen=True)
class History:
    """What has become of a model since its mark."""

    before: Mark | None  # None if the cell has built it
    sample: int
    gradients: int | None  # a checksum of those of the cell's first step, or else of the present
    first_step: int | None  # the sample after that step
    optimized: bool
    steps: int  # of its optimizers, in all
    steps_in_cell: int
    turns: frozenset[int]  # the steps in this cell of each optimizer
    epoch: int  # of its schedulers
    distrusted: bool  # its last step was cut, or ran on an aborted collective
    uneven: bool  # its parameters have taken different numbers of steps
    torn: bool  # a step has written only some of its parameters

    @property
    def unchanged(self) -> bool:
        return self.before is not None and self.before.sample == self.sample


class Part(NamedTuple):
    """A parameter, a buffer, an optimizer's state for one parameter, or a whole other value."""

    label: str
    model: str = ""  # the name of the model that it belongs to
    members: Members = ()  # the ranks that torch keeps equal; empty if it says nothing
    spread: Members = ()  # the ranks that hold it or another shard of it
    layout: str = ""  # its dtype and shape
    checksum: int | None = None  # None for a buffer, which may differ between replicas
    nans: int = 0
    infinities: int = 0

    @property
    def sharded(self) -> bool:
        return self.members != self.spread

    @property
    def is_buffer(self) -> bool:
        return self.checksum is None


@dataclass(frozen=True)
class Holdings:
    """A rank's models, optimizers and schedulers, by the expressions that give them."""

    parts: Mapping[str, tuple[Part, ...]]
    histories: Mapping[str, History]
    marked: frozenset[str]  # the models that raise, of whose steps the user is told already


@dataclass(frozen=True)
class Difference:
    """The largest difference between two replicas."""

    label: str
    amount: float
    exact: bool  # or else only some of the values were compared


@dataclass(frozen=True)
class Variable:
    """What decides whether a variable may be copied into another rank."""

    refusal: str = ""  # why it cannot be copied anywhere
    members: Members | None = None  # the ranks that hold replicas of all its DDP parameters
    groups: Members | None = None  # the ranks that are in all its process groups
    models: frozenset[str] = frozenset()  # those whose other parameters it holds
    bundle: frozenset[str] = frozenset()  # the other variables that share its parameters
    non_member: bool = False  # it equals what new_group gives to a rank outside the group
    given_by: int | None = None  # the rank that a refill took it from, unless it was assigned since


class Delivery(NamedTuple):
    source: int
    targets: Members
    names: tuple[str, ...]
