"""Reads torch's flight recorder: which collectives this rank has begun, and which are open."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from nbdist.rank import ledger, torch_private
from nbdist.rank.ledger import Book
from nbdist.waits import Exchange

Entry = dict[str, Any]

# The longer names come first. Variants of one collective may rightly pair with each other.
_FAMILIES = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "barrier",
    "reduce",
    "gather",
    "scatter",
)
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
_NCCL_POST = re.compile(r"nccl:(send|recv) \d+(?:->|<-)(\d+)")


@dataclass
class Reading:
    """What the recorder holds about one backend of one group."""

    unfinished: list[Exchange] = field(default_factory=list)
    last: Exchange | None = None
    last_operation_id: int = 0  # counts sends and receives too
    unfinished_posts: set[tuple[str, int]] = field(default_factory=set)  # NCCL's: verb and peer


def read(entries: Iterable[Entry], book: Book, backend: str, threads: Collection[int]) -> Reading:
    """`threads` are those of the user's that outlive a cell."""
    batches: dict[tuple[bool, int], list[Entry]] = {}
    for entry in entries:
        ours = entry["pg_id"] > book.recorder_floor.get(backend, -1)
        if ours and entry["process_group"][0] == book.name:
            number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
            batches.setdefault((entry["is_p2p"], number), []).append(entry)

    reading = Reading()
    newest = max((number for pairwise, number in batches if not pairwise), default=None)
    for (pairwise, number), batch in batches.items():
        # NCCL records each part of a batch, then the batch. Only that last entry ever finishes.
        unfinished = not batch[-1]["retired"] and batch[-1]["state"] != "completed"
        if pairwise:
            posts = (_NCCL_POST.match(entry["profiling_name"]) for entry in batch if unfinished)
            reading.unfinished_posts.update((post[1], int(post[2])) for post in posts if post)
        elif unfinished or number == newest:
            first = batch[0]
            operation = Exchange(
                name=family(first["profiling_name"]),
                members=book.members,
                channel=f"{book.key}/{backend}",
                number=number,
                tensors=describe_tensors(first["input_sizes"], first["input_dtypes"]),
                background=int(first["thread_id"]) in threads,
                over_sockets=backend == "gloo",
            )
            if unfinished:
                reading.unfinished.append(operation)
            if number == newest:
                reading.last, reading.last_operation_id = operation, first["op_id"]
    return reading


def may_be_busy(backend: str) -> bool:
    """Whether a collective may be under way. Cheap, and it errs towards yes."""
    with suppress(*torch_private.CHANGED, KeyError):
        for number, status in torch_private.recorder_status(backend).items():
            behind = status["last_completed_collective"] != status["last_enqueued_collective"]
            if behind and int(number) > ledger.recorder_floor(backend):
                return True
    return False


def family(name: str) -> str:
    """The public name of a collective, from any of torch's spellings."""
    letters = name.replace("_", "").lower()
    if "barrier" in letters:  # NCCL's is all_reduce_barrier
        return "barrier"
    known = (each for each in _FAMILIES if each.replace("_", "") in letters)
    return next(known, name.rpartition(":")[2])


def describe_tensors(shapes: Sequence[Sequence[int]], dtypes: Sequence[object]) -> str:
    """As in `float32[2, 3]`."""
    names = (str(dtype).removeprefix("torch.") for dtype in dtypes)
    return ", ".join(
        f"{_DTYPES.get(name, name.lower())}{list(shape)}"
        for name, shape in zip(names, shapes, strict=False)
    )
