"""--check: compares each collective with the other ranks' before it begins.

Each rank adds what it is about to do to a list in the store, and reads the list back. So nobody
waits who would not have, and a rank that disagrees with an earlier one never starts.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from nbdist.errors import Error
from nbdist.rank.c10d import counters, flight_recorder, hooks, operators, torch_private
from nbdist.rank.c10d.hooks import OperatorCall, Proceed
from nbdist.text.ranges import name_ranks

_STRAGGLERS_S = 1.0  # how long a disagreement waits for the other ranks, to tell who is odd


class CollectiveMismatch(Error):
    """The ranks disagree about a collective."""


@contextmanager
def checking(cell: int) -> Iterator[None]:
    """The hook for one cell, which `cell` tells from all others."""
    counts: Counter[str] = Counter()

    def check(call: OperatorCall, proceed: Proceed) -> Any:
        with torch_private.needed_for("--check"):
            if call.group in torch_private.groups():
                key = counters.of(call.group).key
                counts[key] += 1
                _compare(call.group, f"check/{cell}", counts[key], _signature(call))
        return proceed()

    with torch_private.needed_for("--check"):
        subscription = hooks.subscribe(operators.COLLECTIVES, check)
    with subscription:
        yield


def _compare(group: dist.ProcessGroup, prefix: str, number: int, signature: str) -> None:
    store, key = torch_private.group_store(group), f"{prefix}/{number}"
    store.append(key, f"{dist.get_rank()} {signature}\n")
    deadline = time.monotonic() + _STRAGGLERS_S
    while True:
        ranks_by_signature = defaultdict(list)
        lines = store.get(key).decode().splitlines()
        for line in lines:
            rank, _, said = line.partition(" ")
            ranks_by_signature[said].append(int(rank))
        complete = len(lines) == group.size()
        if len(ranks_by_signature) == 1:
            if complete:
                store.delete_key(f"{prefix}/{number - 1}")  # every rank is past that one
            return
        if complete or time.monotonic() > deadline:
            raise CollectiveMismatch(_disagreement(ranks_by_signature))
        time.sleep(0.005)


def _disagreement(ranks_by_signature: Mapping[str, list[int]]) -> str:
    *odd, (usual, most) = sorted(
        ranks_by_signature.items(), key=lambda each: (len(each[1]), -min(each[1]))
    )
    sentences = [
        f"{name_ranks(ranks).capitalize()} {'differs' if len(ranks) == 1 else 'differ'}: {said}."
        for said, ranks in odd
    ]
    return " ".join([*sentences, f"{name_ranks(most).capitalize()} called {usual}."])


def _signature(call: OperatorCall) -> str:
    text, operator, group, arguments = call.name, call.operator, call.group, call.arguments
    tensors = [] if operator == "barrier" else call.tensors
    if operator == "allgather_":
        # NCCL gathers uneven pieces, as long as each rank expects this one's rightly.
        mine, tensors = tensors[0], list(operators.tensors_in(arguments["output_tensors"]))
        even = len({tensor.shape for tensor in tensors}) == 1
        tensors = [mine] if even else [*tensors[: group.rank()], mine, *tensors[group.rank() + 1 :]]
    uneven = operator == "alltoall_" or any(
        arguments.get(f"{s}put_split_sizes") for s in ("in", "out")
    )
    if tensors and (uneven or tensors[0].is_sparse):
        text += f" of {str(tensors[0].dtype).removeprefix('torch.')}"
    elif tensors:
        shapes, dtypes = zip(*((tensor.shape, tensor.dtype) for tensor in tensors), strict=True)
        text += f" of {flight_recorder.describe_tensors(shapes, dtypes)}"
    if (reduction := operators.reduction_of(arguments)) not in ("", "SUM"):
        text += f" with {reduction}"
    if "root_rank" in arguments:
        text += f" with root {dist.get_global_rank(group, arguments['root_rank'])}"
    return text
