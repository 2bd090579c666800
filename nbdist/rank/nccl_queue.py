"""The NCCL kernels that this rank has launched, and that its GPU has not finished.

The flight recorder cannot serve here. It says "completed" of a call that is still connecting,
does not know what a kernel is queued behind, and differs between torch's two NCCL backends.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from nbdist.errors import Error
from nbdist.rank import streams
from nbdist.rank.stacks import Position
from nbdist.waits import Exchange

_CHANGE_NOTHING = ("send", "barrier")


class Aborted(Error):
    def __init__(self) -> None:
        super().__init__("nbdist has closed this process group to free the ranks.")


@dataclass(eq=False)
class Kernel:
    """One collective, one transfer, or one batch of them."""

    communicator: str  # its kernels run in order
    backend: Any
    frames: Sequence[Position]
    number: int = field(default_factory=itertools.count(1).__next__)
    thread: int = field(default_factory=threading.get_ident)
    operations: list[Exchange] = field(default_factory=list)
    after: streams.Clock = field(default_factory=dict)  # what its stream waits for
    start: torch.cuda.Event | None = None
    # Its end shows in one of these. It has none while its call is under way.
    end: torch.cuda.Event | None = None
    work: dist.Work | None = None
    result: torch.futures.Future[Any] | None = None
    launched: bool = False
    reached: bool = False
    detached: bool = False  # it is asynchronous, and nothing waits for it yet
    timed: bool = False  # the user's wait for it has a timeout

    @property
    def writes(self) -> bool:
        """Whether an abort would leave a wrong result for later work to read."""
        return any(
            each.name not in _CHANGE_NOTHING and not (each.pairwise and self.detached)
            for each in self.operations
        )


@dataclass(frozen=True)
class HostWait:
    """A thread is in a call that may wait for these kernels, or for peers to begin these calls."""

    kernels: streams.Clock
    peers: tuple[Exchange, ...] = ()
    certain: bool = False  # if not, it waits only if it stays
    since: float = field(default_factory=time.monotonic)


begun: Counter[str] = Counter()  # by channel
latest: dict[str, Exchange] = {}  # each channel's last collective
host_waits: dict[int, HostWait] = {}  # by thread
suspects: list[Kernel] = []  # those that an abort may have cut short
halted = False  # some rank may be about to abort
aborted = False
failed = False  # NCCL has reported an error or a timeout

_kernels: dict[str, deque[Kernel]] = {}  # by communicator
_changing = threading.RLock()


def add(kernel: Kernel) -> None:
    """Just before the call that launches it."""
    stream = torch.cuda.current_stream()
    line = _kernels.setdefault(kernel.communicator, deque())
    _drop_finished(line)
    kernel.after = streams.clock_of(stream.stream_id)
    kernel.start = streams.mark(stream)
    line.append(kernel)


def remove(kernel: Kernel) -> None:
    with _changing, suppress(KeyError, ValueError):
        _kernels[kernel.communicator].remove(kernel)


def unfinished() -> list[Kernel]:
    """As of the last `refresh`, in the order of their launch."""
    found = (kernel for line in list(_kernels.values()) for kernel in list(line))
    return sorted(found, key=lambda kernel: kernel.number)


def before(newest: Kernel) -> Kernel | None:
    """The unfinished kernel that was launched last before this one, on its communicator."""
    with suppress(IndexError, KeyError):
        return _kernels[newest.communicator][-2]
    return None


def is_empty() -> bool:
    return not any(list(_kernels.values()))


def kernel_of(work: dist.Work) -> Kernel | None:
    lines = (reversed(list(line)) for line in list(_kernels.values()))
    return next((kernel for line in lines for kernel in line if kernel.work is work), None)


def refresh(verified: bool = False) -> None:
    """Ask the GPU how far it is. With `verified`, a Work that ended in an error raises it."""
    for line in list(_kernels.values()):
        kernels = list(line)
        if kernels and _has_finished(kernels[-1], verified):
            _drop_through(line, kernels[-1])
        _drop_finished(line, verified)
        for first in list(line)[:1]:
            first.reached = first.reached or bool(first.start and first.start.query())


def halt() -> None:
    """Before any rank aborts. An aborted kernel may send rubbish that lets its peers' finish."""
    global halted
    halted = True
    suspects.extend(each for each in unfinished() if each not in suspects)


def begin_cell() -> None:
    global halted
    if not (aborted or failed):  # then no abort has followed the halt
        halted = False
        suspects.clear()


def is_in_doubt() -> bool:
    """Whether what the calling thread has on the GPU may come from an aborted kernel."""
    in_cell = threading.current_thread() is threading.main_thread()
    return aborted or failed or (halted and (in_cell or any(each.writes for each in suspects)))


@contextmanager
def waiting(wait: HostWait) -> Iterator[None]:
    thread = threading.get_ident()
    outer = host_waits.get(thread)
    try:
        host_waits[thread] = wait
        yield
    finally:
        if outer:
            host_waits[thread] = outer
        else:
            host_waits.pop(thread, None)


def reset() -> None:
    """Start from nothing, as the groups that are about to be made will."""
    global halted, aborted, failed
    halted = aborted = failed = False
    for table in (begun, latest, suspects, _kernels):
        table.clear()
    streams.reset()


def _drop_finished(line: deque[Kernel], verified: bool = False) -> None:
    with suppress(IndexError):  # it is empty, or another thread has just emptied it
        while _has_finished(first := line[0], verified):
            _drop_through(line, first)


def _drop_through(line: deque[Kernel], last: Kernel) -> None:
    with _changing:
        while line and line[0].number <= last.number:
            line.popleft()


def _has_finished(kernel: Kernel, verified: bool) -> bool:
    global failed
    work = kernel.work
    if aborted or not kernel.launched:
        return False
    if kernel.end is not None:
        ended = kernel.end.query()
    elif work is not None:
        ended = work.is_completed()
        if ended and verified and kernel.writes:
            # After a network error it is "completed" before the backend knows of the error.
            dist.Work.wait.__wrapped__(work)  # type: ignore[attr-defined]
    else:
        ended = kernel.result is None or kernel.result.done()
    if ended and kernel.backend.get_error().name != "SUCCESS":
        failed = True
        return False
    return bool(ended)
