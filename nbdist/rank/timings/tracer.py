"""--trace: hooks a rank's sends, receives and collectives for one cell.

Collectives are caught in torch's dispatcher, where DDP's calls from C++ pass too. gloo tells
nobody when a send or a receive has ended, so those end when their `wait` returns.
"""

from __future__ import annotations

import itertools
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.module_tracker import ModuleTracker

from nbdist.identity import context
from nbdist.rank import call_stack, sources
from nbdist.rank.c10d import counters, hooks, operators, torch_private
from nbdist.rank.c10d.counters import ANY_PEER
from nbdist.rank.c10d.hooks import OperatorCall, Proceed, TransferCall, WaitCall
from nbdist.rank.call_stack import outwards
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.timings.trace_log import TraceLog
from nbdist.timings.tracing.recording import EARLIER_CALL, CallSite, MessageChannel, Recording

_TAGS_TOLD_APART = 256  # a loop may use a new tag each time
_MOST_HELD = 256
_MOST_FROM_ANYONE = 10_000
_BACKWARD = torch.autograd.backward.__code__

_latest: list[TraceLog] = []


@contextmanager
def tracing(most_spans: int, flag: str) -> Iterator[None]:
    """The hook around a cell. `collect` gives its recording, even if the cell fails."""
    log = TraceLog(context().rank, most_spans)
    tracer = _Tracer(log)
    with torch_private.needed_for(flag):
        traced = [*operators.COLLECTIVES, operators.MONITORED_BARRIER]
        subscription = hooks.subscribe(traced, tracer.collective, tracer.transfer, tracer.wait)
    with subscription:
        _latest[:] = [log]
        log.began = time.perf_counter()
        try:
            yield
        finally:
            log.ended = time.perf_counter()
            tracer.release()


def collect() -> Recording | None:
    return _latest.pop().recording() if _latest else None


class _Tracer:
    def __init__(self, log: TraceLog) -> None:
        self._log = log
        # Weak, because dropping the Work of a send or a receive cancels it.
        self._transfers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        # Strong, so that the Work that the user gets is this very object. By its id.
        self._collectives: dict[int, tuple[Any, int]] = {}
        self._newest: Any = None  # likewise, until the user has it
        self._batch: list[int] = []  # NCCL gives one Work for a whole batch, at its end
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()  # any other is an earlier cell's
        self._from_anyone: dict[int, tuple[MessageChannel, tuple[int, ...]]] = {}  # with members
        self._routes: set[MessageChannel] = set()
        self._autograd = ModuleTracker()  # never entered, so it hooks nothing
        self._passes = itertools.count(1)

    def collective(self, call: OperatorCall, proceed: Proceed) -> Any:
        op, group, tensors = call.name, call.group, call.tensors
        device = tensors[0].device if tensors else torch.device("cpu")
        if not _is_real(device):
            return proceed()
        size = 0 if op == "barrier" else sum(map(_bytes_of, tensors))
        counts = counters.of(group)
        pieces = _bytes_for_each_member(call, size)
        caller = _caller()
        from_c10d = caller == dist.distributed_c10d.__file__
        overlapped = from_c10d and call.arguments.get("async_op", True)
        # DDP begins its buckets from autograd's C++, or from a hook of Python's with async_op.
        may_be_bucket = overlapped or caller in ("", torch.autograd.graph.__file__)
        backward = self._backward_pass() if may_be_bucket else 0
        call_id = self._log.begin(_origin(op), size, device, backward)
        if counts.members:
            channel = MessageChannel(f"{counts.key}/{device.type}")
            self._log.place(call_id, channel, len(counts.members))
        result = proceed()
        for index, (member, piece) in enumerate(zip(counts.members, pieces, strict=False)):
            self._log.shared[member] += piece * (index != group.rank())
        self._follow(operators.work_of(result), call_id, overlapped)
        return result

    def _follow(self, work: Any, call_id: int, overlapped: bool) -> None:
        if work is None:  # it has ended, or NCCL has queued it on the current stream
            self._log.end(call_id)
            return
        self._seen.add(work)
        self._newest = work
        if overlapped:  # the rank is held up only from its wait(), as with a receive
            self._transfers[work] = call_id
            with suppress(RuntimeError):
                work.get_future().add_done_callback(lambda _: self._log.arrived(call_id))
            return
        key = id(work)

        def ended(_: object) -> None:
            # A CUDA future calls this at once, on a stream that waits for the collective.
            self._log.end(call_id)
            self._collectives.pop(key, None)

        if len(self._collectives) >= _MOST_HELD:
            self._collectives.pop(next(iter(self._collectives.copy())), None)
        self._collectives[key] = (work, call_id)
        with suppress(RuntimeError):  # some have no future, and end in `wait`
            work.get_future().add_done_callback(ended)

    def transfer(self, call: TransferCall, proceed: Proceed) -> Any:
        if not _is_real(device := call.tensors[0].device):
            return proceed()
        call_id = self._begin_transfer(call, device)
        work = proceed()
        # In a batch the old NCCL backend gives no Work, and nccl2 one that nobody waits for.
        if work is None or (device.type == "cuda" and _is_in_batch()):
            self._batch.append(call_id)
        else:
            self._transfers[work] = call_id
        return work

    def _begin_transfer(self, call: TransferCall, device: torch.device) -> int:
        size, counts = sum(map(_bytes_of, call.tensors)), counters.of(call.group)
        call_id = self._log.begin(_origin(call.verb), size, device)
        members, sends, on_cpu = counts.members, call.verb == "send", device.type == "cpu"
        if members and call.peer == ANY_PEER:
            self._log.unknown_senders += 1
            channel = _channel(counts.key, device, None, members[call.group.rank()], call.tag)
            if len(self._from_anyone) < _MOST_FROM_ANYONE:
                self._from_anyone[call_id] = channel, members
        elif call.peer in range(len(members)):
            me, peer = members[call.group.rank()], members[call.peer]
            src, dst = (me, peer) if sends else (peer, me)
            channel = _channel(counts.key, device, src, dst, call.tag)
            self._log.place(call_id, channel)
            self._log.sent[peer] += size * sends
            if channel.route not in self._routes:
                self._routes.add(channel.route)
                # The counters do not know whose sends the receives from any source took.
                if sends or not counts.transfers.get((on_cpu, "recv", ANY_PEER)):
                    earlier = counts.transfers.get((on_cpu, call.verb, call.peer), 0)
                    self._log.earlier_posts[channel.route] = earlier
        return call_id

    def _note_sender(self, work: Any, call_id: int) -> None:
        channel, members = self._from_anyone.pop(call_id)
        with suppress(RuntimeError, IndexError, TorchIncompatible):
            self._log.place(call_id, channel._replace(src=members[torch_private.sender_of(work)]))
            self._log.unknown_senders -= 1

    def wait(self, call: WaitCall, proceed: Proceed) -> Any:
        work = call.work
        if (call_id := self._transfers.pop(work, None)) is not None:
            call_ids = [call_id]
        else:
            call_ids, self._batch = self._batch, []
        if not (call_ids or work in self._seen) and sources.is_users(_caller()):
            call_ids = [self._log.begin(_origin(EARLIER_CALL), 0, torch.device("cpu"))]
        self._seen.add(work)
        for call_id in call_ids:
            self._log.wait_begins(call_id)
        result = proceed()
        # A future's callback can come late, since it needs the interpreter.
        if held := self._collectives.pop(id(work), None):
            call_ids.append(held[1])
        for call_id in call_ids:
            if call_id in self._from_anyone:
                self._note_sender(work, call_id)
            self._log.end(call_id)
        return result

    def _backward_pass(self) -> int:
        """The number of the one that this thread is running, or 0."""
        if not self._autograd.is_bw:
            return 0
        # On a GPU, autograd has a thread of its own.
        frame = _backward_frame(sys._getframe()) or _backward_frame(call_stack.main_frame())
        # The number is left in the frame: to hold the frame would hold its tensors.
        return int(frame.f_locals.setdefault("nbdist_pass", next(self._passes))) if frame else 0

    def release(self) -> None:
        self._collectives.clear()
        self._newest = None


def _channel(key: str, device: torch.device, src: int | None, dst: int, tag: int) -> MessageChannel:
    told_apart = tag % _TAGS_TOLD_APART if device.type == "cpu" else None  # NCCL ignores tags
    return MessageChannel(f"{key}/{device.type}", src, dst, told_apart)


def _backward_frame(top: FrameType | None) -> FrameType | None:
    """The outermost, as a checkpoint may run a pass within the pass."""
    return [None, *(frame for frame in outwards(top) if frame.f_code is _BACKWARD)][-1]


def _caller() -> str:
    return call_stack.called_from(outwards(sys._getframe(1)))


def _is_in_batch() -> bool:
    return any(frame.f_code.co_name == "batch_isend_irecv" for frame in outwards(sys._getframe(1)))


def _is_real(device: torch.device) -> bool:
    """Calls that are only being compiled or captured move no data."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    return device.type != "meta"


def _origin(op: str) -> CallSite:
    frame = next(filter(call_stack.is_users, outwards(sys._getframe())), None)
    if frame is None:  # on a thread of autograd's, where the main thread is in backward()
        frame = next(filter(call_stack.is_users, outwards(call_stack.main_frame())), None)
    return CallSite(op, frame.f_code.co_filename, frame.f_lineno) if frame else CallSite(op, "", 0)


def _bytes_of(tensor: torch.Tensor) -> int:
    if tensor.is_sparse:
        sparse = tensor.detach().coalesce()  # as the backends send it
        return sparse.values().nbytes + sparse.indices().nbytes
    return tensor.numel() * tensor.element_size()


def _bytes_for_each_member(call: OperatorCall, size: int) -> list[int]:
    """By rank in the group, as if each piece went straight to where it is needed.

    A backend may pass pieces round a ring or a tree. all_reduce counts as a reduce_scatter and an
    all_gather, so a rank's sum is what nccl-tests' busbw assumes.
    """
    op, me, members = call.name, call.group.rank(), call.group.size()
    root = call.arguments.get("root_rank")
    if op in ("reduce", "gather"):
        return [size * (member == root) for member in range(members)]
    if op in ("broadcast", "scatter"):
        return [size * (me == root)] * members
    if call.operator == "alltoall_":
        return [_bytes_of(tensor) for tensor in call.tensors]
    if splits := call.arguments.get("input_split_sizes"):
        return [size * split // (sum(splits) or 1) for split in splits]
    piece = {"all_gather": size, "all_reduce": 2 * size // members}.get(op, size // members)
    return [piece] * members
