"""What NCCL shows of a hang, for both of torch's implementations. It is a `probe.WatchedBackend`.

A call returns at once, and its kernel waits on the GPU. So the evidence is the GPU's queue, and
only in the second place what the host is held by.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from types import FrameType

import torch

from nbdist.identity import context
from nbdist.protocol.hang_state import CellCounts, Launch, Phase, RankState
from nbdist.rank import call_stack
from nbdist.rank.c10d import nccl_hooks, nccl_queue, streams
from nbdist.rank.c10d.nccl_queue import Kernel
from nbdist.rank.hangs import stacks
from nbdist.rank.hangs.thread_analysis import ThreadInfo
from nbdist.rank.native import cuda_threads
from nbdist.rank.native.symbols import AUTOGRAD_WORKER

_QUERY_S = 0.2  # a query can block on a lock of CUDA's that a stuck thread holds
_LAST_KERNELS_S = 0.02  # a cell's end waits this long for its GPU, and then the head does
_STAYING_S = 0.3

sticky_error = ""

_cell_end: torch.cuda.Event | None = None
_is_busy = False
_query: Future[None] | None = None


def end_cell() -> None:
    """On the main thread. The cell is over when the GPU has got this far."""
    if nccl_hooks.installed:
        nccl_hooks.close_batch()
        await_gpu(_LAST_KERNELS_S)


def begun() -> dict[str, int]:
    return dict(nccl_queue.begun)


def count(cell: CellCounts) -> None:
    # Real NCCL may finish calls whose sizes differ, with a wrong result.
    sizes = {f"{name} bytes": each.size or 0 for name, each in list(nccl_queue.latest.items())}
    cell.begun = {**cell.begun, **begun(), **sizes}
    cell.broken |= nccl_queue.failed or nccl_queue.aborted
    cell.communicated |= nccl_queue.in_graphs and _is_busy
    cell.left_open |= cell.communicated and bool(nccl_queue.unawaited)
    cell.unfinished |= _is_busy or (cell.communicated and not nccl_queue.is_empty())
    cell.gpu_error, cell.nccl_error = sticky_error, nccl_queue.error


def queue(others: Sequence[ThreadInfo]) -> tuple[Launch, ...]:
    """The first unfinished kernel on each channel. Later ones are queued behind those."""
    refresh()
    firsts: list[Kernel] = []
    channels: set[str] = set()
    for kernel in nccl_queue.unfinished():
        if not channels.issuperset(own := [each.channel for each in kernel.operations]):
            channels.update(own)
            firsts.append(kernel)
    lasting = {each.ident for each in others if not each.is_autograds}
    return tuple(_launch(k, firsts[:i], k.thread in lasting) for i, k in enumerate(firsts))


def observe(state: RankState, waiter: ThreadInfo | None, others: Sequence[ThreadInfo]) -> RankState:
    if not nccl_hooks.installed:
        return state
    launches = queue(others)
    lasting = {o.channel for each in launches for o in each.operations if o.background}
    latest = (replace(o, background=o.channel in lasting) for o in list(nccl_queue.latest.values()))
    state = replace(state, queue=launches, latest=tuple(latest), nccl_error=nccl_queue.error)
    if waiter is None:
        return replace(state, gpu_busy=_is_busy, gpu_error=sticky_error)
    if state.phase is Phase.WAITING:  # for a new group
        return state
    idents = [waiter.ident]
    if call_stack.is_in_backward(waiter.frames[-1]):
        idents += cuda_threads.enrolled(AUTOGRAD_WORKER)
    for ident in idents:
        host_wait = _host_wait(ident, waiter.frames[-1], launches)
        held_by = _among(launches, host_wait.kernels) if host_wait else ()
        if host_wait and (held_by or host_wait.peers):
            peers = tuple(replace(each, binding=True) for each in host_wait.peers)
            frames = (each for each in waiter.frames if not call_stack.is_ours(each))
            activity = 0 if peers else hash(tuple((id(f.f_code), f.f_lasti) for f in frames))
            return replace(
                state, phase=Phase.WAITING, waits=peers, held_by=held_by, activity=activity
            )
    return state


def refresh() -> None:
    """For the side thread, which must go on answering."""
    global _query
    if nccl_hooks.installed and (_is_busy or not nccl_queue.is_empty()):
        if _query is None or _query.done():
            _query = cuda_threads.start(_ask_gpu)
        wait([_query], _QUERY_S)


def await_gpu(seconds: float) -> None:
    global _cell_end
    deadline = time.monotonic() + seconds
    with _noting_sticky_errors():
        if not torch.cuda.is_current_stream_capturing():
            _cell_end = streams.mark(torch.cuda.current_stream(context().device.index))
    _ask_gpu()
    while _is_busy and time.monotonic() < deadline:
        time.sleep(0.0002)
        _ask_gpu()


def _ask_gpu() -> None:
    global _is_busy
    with _noting_sticky_errors():
        if _cell_end is not None:
            cuda_threads.await_driver(_cell_end)
            _is_busy = not _cell_end.query()
        nccl_queue.refresh()


@contextmanager
def _noting_sticky_errors() -> Iterator[None]:
    """An error is sticky only if an unrelated call fails too. The rank will be replaced for it."""
    global _is_busy, sticky_error
    try:
        yield
    except RuntimeError:
        _is_busy = False
        try:
            torch.cuda.mem_get_info()
        except RuntimeError as error:
            sticky_error = str(error).partition("\n")[0]


def _launch(kernel: Kernel, earlier: Iterable[Kernel], in_background: bool) -> Launch:
    behind = tuple(
        each.number
        for each in earlier
        if each.communicator == kernel.communicator
        or (not kernel.reached and each.number <= kernel.after.get(each.communicator, 0))
    )
    is_transfer = all(each.pairwise for each in kernel.operations)
    call, during = stacks.library_call(kernel.frames)
    return Launch(
        number=kernel.number,
        communicator=kernel.communicator,
        operations=tuple(replace(each, background=in_background) for each in kernel.operations),
        started=kernel.reached and not behind,
        behind=behind,
        detached=kernel.detached,
        may_stay_open=kernel.timed or in_background or (kernel.detached and is_transfer),
        call=call,
        where=stacks.place(kernel.frames),
        during=during,
    )


def _among(launches: Iterable[Launch], clock: streams.Clock) -> tuple[int, ...]:
    return tuple(each.number for each in launches if each.number <= clock.get(each.communicator, 0))


def _host_wait(
    ident: int, top: FrameType, launches: Sequence[Launch]
) -> nccl_queue.HostWait | None:
    if known := nccl_queue.host_waits.get(ident):
        return known if known.certain or time.monotonic() - known.since > _STAYING_S else None
    if top.f_code is torch.cuda.synchronize.__code__:
        return nccl_queue.HostWait({each.communicator: each.number for each in launches})
    if top.f_code is torch.cuda.Stream.synchronize.__code__:
        return nccl_queue.HostWait(streams.clock_of(top.f_locals["self"].stream_id))
    if top.f_code is torch.cuda.Event.synchronize.__code__:
        return nccl_queue.HostWait(streams.clock_of_event(top.f_locals["self"]))
    clock = streams.clock_of_thread(ident)
    if _among(launches, clock) and cuda_threads.is_held(ident):
        return nccl_queue.HostWait(clock)
    return None
