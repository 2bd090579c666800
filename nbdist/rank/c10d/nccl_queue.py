"""The NCCL kernels that this rank has launched, and that its GPU has not finished.

The flight recorder cannot serve here. It says "completed" of a call that is still connecting,
does not know what a kernel is queued behind, and differs between torch's two NCCL backends.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from nbdist.protocol.hang_state import CommOp
from nbdist.rank.c10d import streams
from nbdist.rank.call_stack import Position

_CHANGE_NOTHING = ("send", "barrier")
_TIMED_OUT = 1  # of c10d's WorkResult, where 0 is success


@dataclass(eq=False)
class Kernel:
    """One collective, one transfer, or one batch of them."""

    communicator: str  # its kernels run in order
    backend: Any
    frames: Sequence[Position]
    number: int = field(default_factory=itertools.count(1).__next__)
    thread: int = field(default_factory=threading.get_ident)
    operations: list[CommOp] = field(default_factory=list)
    after: streams.Clock = field(default_factory=dict)  # what its stream waits for
    start: torch.cuda.Event | None = None
    # Its end shows in any of these. It has none while its call is under way.
    end: torch.cuda.Event | None = None
    work: Any = None
    result: Any = None  # the future of its Work's outcome, which lags by up to a second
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
    peers: tuple[CommOp, ...] = ()
    certain: bool = False  # if not, it waits only if it stays
    since: float = field(default_factory=time.monotonic)


begun: Counter[str] = Counter()  # by channel
latest: dict[str, CommOp] = {}  # each channel's last, but for transfers not waited for
unawaited: set[CommOp] = set()  # of this cell's transfers
host_waits: dict[int, HostWait] = {}  # by thread
suspects: set[Kernel] = set()  # those that an abort may have cut short
in_graphs = False  # a CUDA graph has captured a call, and nothing here sees its replays
halted = False  # some rank may be about to abort
aborted = False
failed = False  # a call or a wait has raised
error = ""  # that NCCL has met in the background, and that nothing has raised

_kernels: dict[str, deque[Kernel]] = {}  # by communicator
_resets = 0
_changing = threading.RLock()


def add(kernel: Kernel, stream: torch.cuda.Stream) -> None:
    """Just before the call that launches it."""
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


def may_be_open() -> bool:
    return in_graphs or not is_empty()


def is_open(kernel: Kernel) -> bool:
    with suppress(IndexError, KeyError):
        return _kernels[kernel.communicator][0].number <= kernel.number
    return False


def newest() -> int:
    """The number of the last unfinished kernel, or 0."""
    with _changing:
        return max((line[-1].number for line in list(_kernels.values()) if line), default=0)


def refresh() -> None:
    """Ask the GPU how far it is."""
    for line in list(_kernels.values()):
        with suppress(IndexError):  # it is empty, or another thread has just emptied it
            if _has_finished(last := line[-1]):
                _drop_through(line, last)
            _drop_finished(line)
            first = line[0]
            first.reached = first.reached or bool(first.start and first.start.query())


def halt() -> None:
    """Before any rank aborts. An aborted kernel may send rubbish that lets its peers' finish."""
    global halted
    halted = True
    suspects.update(unfinished())


def begin_cell() -> None:
    global halted
    unawaited.clear()
    if not (aborted or failed or error):  # then no abort has followed the halt
        halted = False
        suspects.clear()


def is_in_doubt() -> bool:
    """Whether what the calling thread has on the GPU may come from an aborted kernel."""
    in_cell = threading.current_thread() is threading.main_thread()
    may_be_cut = halted and (in_cell or any(each.writes for each in list(suspects)))
    return aborted or failed or bool(error) or may_be_cut


def watch_for_abort() -> Callable[[], bool]:
    """Tells of an abort from now on, also to a thread that sleeps through the whole heal."""
    resets = _resets
    return lambda: aborted or _resets != resets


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
    global in_graphs, halted, aborted, failed, error, _resets
    _resets += 1
    error = ""
    in_graphs = halted = aborted = failed = False
    for table in (begun, latest, unawaited, suspects, _kernels):
        table.clear()
    streams.reset()


def _drop_finished(line: deque[Kernel]) -> None:
    with suppress(IndexError):  # it is empty, or another thread has just emptied it
        while _has_finished(first := line[0]):
            _drop_through(line, first)


def _drop_through(line: deque[Kernel], last: Kernel) -> None:
    with _changing:
        while line and line[0].number <= last.number:
            line.popleft()


def _has_finished(kernel: Kernel) -> bool:
    global error
    if aborted:
        return False
    work, result = kernel.work, kernel.result
    ended = bool(kernel.end and kernel.end.query())
    if not ended and work is not None and work.is_completed():
        # It says so after an error too, which its result knows of sooner than the backend does.
        ended, result = True, work.get_future_result()
    outcome = result.value() if result is not None and result.done() else None
    state = kernel.backend.get_error().name
    # After a timeout or a network error, the kernel goes on waiting until it is aborted.
    if outcome or state != "SUCCESS":
        if not (failed or kernel.timed):
            timed_out = state == "TIMEOUT" or outcome == _TIMED_OUT
            error = "the group's timeout has run out" if timed_out else "a connection has failed"
        return False
    return ended or outcome is not None
