"""What ranks tell the head, so that it can compare values which it never sees."""

from collections.abc import Mapping
from typing import NamedTuple

from nbdist.protocol.replicas import Members
from nbdist.values.summary import Summary

BLOCK = 2**16  # values that have a checksum of their own, and travel together

_DEVICE = Summary._fields.index("device")

Block = tuple[str, int]  # an entry's key, and the number of a block of its values
Stub = tuple[int, str, int, int]  # an entry's position, path, bytes and checksum: quick to pickle


class Tolerance(NamedTuple):
    """As in `torch.isclose`."""

    rtol: float = 0.0
    atol: float = 0.0


class Mismatch(NamedTuple):
    """Between one array on two ranks, in the blocks that were read."""

    beyond: int = 0  # how many values are further apart than the tolerance
    largest: float = 0.0  # of the differences between finite values
    at: tuple[int, ...] = ()  # the index of the first of those values
    own: str = ""  # that value
    reference: str = ""  # and the other rank's
    complete: bool = True  # every block that differs was read

    def followed_by(self, later: "Mismatch") -> "Mismatch":
        first = self if self.beyond else later
        largest = max(self.largest, later.largest)
        return first._replace(beyond=self.beyond + later.beyond, largest=largest)


class Circle(NamedTuple):
    """Ranks that should agree on some entries."""

    ranks: Members
    stages: tuple[int, ...] = ()  # if any, only those of the ranks that run these pipeline stages


class Listed(NamedTuple):
    """An entry, as far as a circle should agree on it."""

    position: int  # in the walk
    path: str
    role: str
    summary: Summary

    @property
    def compared(self) -> tuple[object, ...]:
        """Without the device, which is each rank's own, and what follows from the checksum."""
        own = self.summary
        return *own[:_DEVICE], own.unread, own.checksum


class Tally(NamedTuple):
    """A rank's entries of one circle."""

    checksum: int | None = None
    values: int = 0  # how many have values that were read


class Remarks(NamedTuple):
    """The first entry of a sort, and how many there are."""

    first: str = ""
    entries: int = 0


class Outline(NamedTuple):
    """A rank's value, in a size that does not depend on the value's."""

    tallies: Mapping[Circle, Tally]
    summary: Summary  # of the value itself
    nans: Remarks
    unread: Remarks
    empty: Remarks  # tensors that have no values yet
    partial: Remarks
    has_dtensors: bool
    passing: Remarks = Remarks()  # running statistics that DDP is about to overwrite
