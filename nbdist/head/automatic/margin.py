"""How long before a job's end its save must begin. Pure."""

from typing import NamedTuple

_NODE_RATE = 100e6  # bytes a second, until a save has been timed: a busy shared file system
_TELLING_SIZE = 64e6  # the time of a smaller save says nothing of the rate
_STEPS_TO_STOP = 3  # the one under way, the one that all ranks agree on, and one to spare


class Margin(NamedTuple):
    """In seconds before the end."""

    ample: float  # for the first save, with room for a slow day
    tight: float  # for a cell that has begun after that one


def margin(size: int, nodes: int, rate: float | None, pace: float) -> Margin:
    writing, stopping = size / (rate or _NODE_RATE * max(1, nodes)), _STEPS_TO_STOP * pace
    return Margin(30 + stopping + 2 * writing, 12 + stopping + 1.25 * writing)


def rate_of(size: int, seconds: float) -> float | None:
    return size / seconds if size >= _TELLING_SIZE and seconds > 0 else None
