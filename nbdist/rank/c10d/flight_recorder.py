"""Reads torch's flight recorder: the collectives begun on gloo, and which of them are open."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nbdist.protocol.hang_state import CommOp
from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.c10d.counters import GroupCounters
from nbdist.rank.c10d.operators import COLLECTIVES, OPERATORS
from nbdist.rank.incompatible import TorchIncompatible

Entry = dict[str, Any]

# The longer names come first. Variants of one collective may rightly pair with each other.
_FAMILIES = sorted({OPERATORS[each][0] for each in COLLECTIVES}, key=len, reverse=True)
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
}


@dataclass
class RecorderReading:
    """What the recorder holds about one group."""

    unfinished: list[CommOp] = field(default_factory=list)
    last: CommOp | None = None
    last_operation_id: int = 0  # counts sends and receives too


def read(
    entries: Iterable[Entry], counts: GroupCounters, threads: Collection[int]
) -> RecorderReading:
    """`threads` are those of the user's that outlive a cell."""
    own = {
        entry["collective_seq_id"]: entry
        for entry in entries
        if entry["pg_id"] > counts.recorder_floor
        and entry["process_group"][0] == counts.name
        and not entry["is_p2p"]
    }
    reading, newest = RecorderReading(), max(own, default=None)
    for number, entry in own.items():
        unfinished = not entry["retired"] and entry["state"] != "completed"
        if unfinished or number == newest:
            operation = CommOp(
                name=_family(entry["profiling_name"]),
                members=counts.members,
                channel=f"{counts.key}/gloo",
                number=number,
                tensors=describe_tensors(entry["input_sizes"], entry["input_dtypes"]),
                background=int(entry["thread_id"]) in threads,
                over_sockets=True,
            )
            if unfinished:
                reading.unfinished.append(operation)
            if number == newest:
                reading.last, reading.last_operation_id = operation, entry["op_id"]
    return reading


def may_be_busy() -> bool:
    """Whether a collective may be under way. Cheap, and it errs towards yes."""
    with suppress(TorchIncompatible, KeyError):
        for number, status in torch_private.recorder_status().items():
            behind = status["last_completed_collective"] != status["last_enqueued_collective"]
            if behind and int(number) > counters.recorder_floor():
                return True
    return False


def _family(name: str) -> str:
    """The public name of a collective, from the recorder's spelling."""
    letters = name.replace("_", "").lower()
    known = (each for each in _FAMILIES if each.replace("_", "") in letters)
    return next(known, name.rpartition(":")[2])


def describe_tensors(shapes: Sequence[Sequence[int]], dtypes: Sequence[object]) -> str:
    """As in `float32[2, 3]`."""
    names = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return ", ".join(
        f"{_DTYPES.get(name, name.lower())}{list(shape)}"
        for name, shape in zip(names, shapes, strict=False)
    )
