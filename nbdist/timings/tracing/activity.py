"""What one rank keeps of a profiled cell. Times count from the start of its cell."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

CPU, GPU = "CPU", "GPU"
OPERATOR, COMMUNICATION, RANGE = "operator", "communication", "range"
WAIT = "Work.wait"  # nbdist's range around the wait for a collective

# Start and end in ns, and the places of its label and its track. Packed, as there are very many.
SLICE = struct.Struct("<qqII")

Interval = tuple[float, float]  # in seconds


class Label(NamedTuple):
    name: str
    kind: str


class OperatorTotal(NamedTuple):
    calls: int
    seconds: float  # without the operators inside it; for a range, with them


@dataclass(frozen=True)
class PeakMemory:
    """In bytes, over the whole cell. None where it was not measured."""

    cpu: int | None = None  # resident
    gpu: int | None = None  # in tensors


@dataclass(frozen=True)
class Activity:
    seconds: float  # how much of the cell all this covers
    limit: str = ""  # why that is not the whole cell
    compute_s: float = 0.0
    blocked_s: float = 0.0  # in a call, and not computing beside it
    blocked: Sequence[Interval] = ()  # the longest such, in order
    failed_waits: Sequence[Interval] = ()
    totals: Mapping[str, Mapping[Label, OperatorTotal]] = field(default_factory=dict)  # by device
    has_all_totals: bool = True
    lacks_gpu_time: bool = False
    memory: PeakMemory = PeakMemory()
    labels: Sequence[Label] = ()
    tracks: Sequence[str] = ()
    slices: bytes = b""  # the longest
    left_out: int = 0
    pace: float = 1.0  # the common clock's seconds in one of this rank's
