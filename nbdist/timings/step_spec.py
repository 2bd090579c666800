"""What the head tells the ranks of one step."""

from dataclasses import dataclass

from nbdist.errors import Error


@dataclass(frozen=True)
class StepSpec:
    store: tuple[str, int]
    key: str  # used once, so that the group is fresh
    members: tuple[int, ...]
    backend: str
    device: str = ""  # of the data; empty for each rank's own


class Stopped(Error):
    """A step was called off, by the user or because another member failed."""


class WrongData(Error):
    """What arrived is not what was sent."""
