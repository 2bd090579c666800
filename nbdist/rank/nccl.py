"""NCCL's side of a hang. A call returns at once, and the rank blocks later, wherever it next
needs the GPU. So what it waits for comes from the flight recorder, not from its stack."""

from __future__ import annotations

import linecache
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType

import torch
import torch.distributed as dist

from nbdist.rank import ledger, pinning, recorder, stacks, torch_private
from nbdist.rank.ledger import Book, Route
from nbdist.rank.recorder import Reading
from nbdist.waits import Exchange, Phase

# By default torch's watchdog ends the process, and its variables with it.
SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}

_WATCHDOG_ROUNDS_S = 0.3  # it notes what has finished ten times a second
_LONGEST_QUEUE_S = 10.0
_NEEDS_THE_GPU = re.compile(r"\.(item|cpu|tolist|numpy|synchronize)\(")
_TORCH_WAITS = ("/torch/cuda/", "/torch/_tensor_str.py", "/torch/distributed/distributed_c10d.py")


def apply_settings() -> None:
    """Before the first group is made. What the user has set stands."""
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)


def phase_at(frame: FrameType, asleep: bool) -> Phase:
    """What a thread that stands still at this frame does, given that it has work unfinished."""
    file = frame.f_code.co_filename
    if file == ledger.__file__ or any(part in file for part in _TORCH_WAITS):
        return Phase.WAITING
    if _NEEDS_THE_GPU.search(linecache.getline(file, frame.f_lineno)):
        return Phase.WAITING
    # CUDA spins while it waits, and a backward pass sleeps while another thread does.
    return Phase.STALLED if not asleep or "/torch/autograd/" in file else Phase.RUNNING


def posts_begun(book: Book, rank: int) -> dict[str, int]:
    """NCCL ignores tags: the nth send to a peer pairs with the nth receive there."""
    routes = ((Route(*key), count) for key, count in list(book.posted.items()))
    return {_channel(book, route, rank): count for route, count in routes if not route.on_cpu}


def unfinished(
    book: Book, reading: Reading, begun: Mapping[str, int], rank: int, call: str
) -> list[Exchange]:
    """What the rank's GPU waits for in one group. `call` is the function that the rank is in."""
    operations = list(reading.unfinished)
    channel = f"{book.key}/nccl"
    recorded = (reading.last.number or 0) if reading.last else 0
    if call and begun[channel] == recorded + 1:
        # Counted and not yet recorded: it is waiting for its peers to make the communicator.
        operations.append(Exchange(recorder.family(call), book.members, channel, recorded + 1))
    # An isend has a stream of its own, and holds the rank up only after wait().
    for key, number in list(book.awaited.items()):
        route = Route(*key)
        if not route.on_cpu and (route.verb, route.peer) in reading.unfinished_posts:
            operations.append(post(book, route, number, rank))
    return operations


def is_connecting(frames: Sequence[FrameType]) -> bool:
    """Whether a thread may be making a communicator, which the recorder does not show."""
    inside = frames[-1].f_code.co_filename == ledger.__file__ or stacks.library_call(frames)[0]
    return bool(inside) and in_use()


def in_use() -> bool:
    return any("nccl" in ledger.watched_backends(group) for group in torch_private.groups())


def post(book: Book, route: Route, number: int, rank: int) -> Exchange:
    members = (rank, book.members[route.peer])
    return Exchange(route.verb, members, _channel(book, route, rank), number, binding=True)


def abort(groups: Iterable[dist.ProcessGroup]) -> None:
    """End the kernels that wait for a peer. Safe beside a main thread that is blocked in CUDA."""
    found = (ledger.watched_backends(group).get("nccl") for group in groups)
    if backends := [backend for backend in found if backend is not None]:
        pinning.select_device()
        _let_matched_work_finish()
        torch_private.abort_together(backends)


def confirm(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether a group's new communicator gives the right sum."""
    if device.type != "cuda" or "nccl" not in ledger.watched_backends(group):
        return True
    ones = torch.ones(1, device=device)
    dist.all_reduce(ones, group=group)
    return bool(ones.item() == group.size())


def _let_matched_work_finish() -> None:
    """The CPU runs steps ahead of the GPU, and an abort would garble every one in the queue."""
    deadline, seen = time.monotonic() + _LONGEST_QUEUE_S, None
    while recorder.may_be_busy("nccl") and time.monotonic() < deadline:
        if seen == (seen := torch_private.recorder_status("nccl")):
            return
        time.sleep(_WATCHDOG_ROUNDS_S)


def _channel(book: Book, route: Route, rank: int) -> str:
    peer = book.members[route.peer]
    source, target = (rank, peer) if route.verb == "send" else (peer, rank)
    return f"{book.key}/{source}>{target}"
