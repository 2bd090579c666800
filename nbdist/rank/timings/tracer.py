"""--trace: hooks a rank's sends, receives and collectives for one cell.

Collectives are caught in torch's dispatcher, where DDP's calls from C++ pass too. gloo tells
nobody when a send or a receive has ended, so those end when their `wait` returns.
"""

from __future__ import annotations

import functools
import itertools
import os
import site
import sys
import sysconfig
import threading
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.module_tracker import ModuleTracker

import nbdist
from nbdist.errors import Error
from nbdist.identity import context
from nbdist.rank.c10d import counters, operators, torch_private
from nbdist.rank.timings import traffic
from nbdist.rank.timings.trace_log import TraceLog
from nbdist.timings.tracing.recording import EARLIER_CALL, CallSite, MessageChannel, Recording

_TAGS_TOLD_APART = 256  # a loop may use a new tag each time
_MOST_HELD = 256
_MOST_FROM_ANYONE = 10_000
_BACKWARD = torch.autograd.backward.__code__
_NBDIST = tuple(os.path.join(folder, "") for folder in nbdist.__path__)
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *torch.__path__,
        *nbdist.__path__,
    )
)

_latest: list[TraceLog] = []


@contextmanager
def tracing(most_spans: int) -> Iterator[None]:
    """The hook around a cell. `collect` gives its recording, even if the cell fails."""
    log = TraceLog(context().rank, most_spans)
    tracer = _Tracer(log)
    with ExitStack() as hooks:
        try:
            hooks.enter_context(
                torch_private.around_operators(traffic.OPERATORS, tracer.collective)
            )
            for owner, name, wrap in (
                (dist.ProcessGroup, "send", functools.partial(tracer.transfer, "send")),
                (dist.ProcessGroup, "recv", functools.partial(tracer.transfer, "recv")),
                (dist.ProcessGroup, "recv_anysource", functools.partial(tracer.transfer, "any")),
                (dist.Work, "wait", tracer.wait),
            ):
                hooks.enter_context(_wrapped(owner, name, wrap))
        except torch_private.CHANGED as error:
            raise Error(f"--trace cannot work here: {torch_private.lacking(error)}.") from None
        _latest[:] = [log]
        log.began = time.perf_counter()
        try:
            yield
        finally:
            log.ended = time.perf_counter()
            tracer.release()


def collect() -> Recording | None:
    return _latest.pop().recording() if _latest else None


@contextmanager
def _wrapped(owner: type, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    found, original = vars(owner)[name], getattr(owner, name)
    wrapper = wrap(original)
    torch_private.hide_from_compiler(wrapper.__code__)
    setattr(owner, name, functools.update_wrapper(wrapper, original))
    try:
        yield
    finally:
        setattr(owner, name, found)


class _Tracer:
    def __init__(self, log: TraceLog) -> None:
        self._log = log
        self._groups: weakref.WeakKeyDictionary[Any, tuple[str, list[int]]] = (
            weakref.WeakKeyDictionary()
        )
        # Weak, because dropping the Work of a send or a receive cancels it.
        self._transfers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        # Strong, so that the Work that the user gets is this very object. By its id.
        self._collectives: dict[int, tuple[Any, int]] = {}
        self._newest: Any = None  # likewise, until the user has it
        self._batch: list[int] = []  # NCCL gives one Work for a whole batch, at its end
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()  # any other is an earlier cell's
        self._from_anyone: dict[
            int, tuple[MessageChannel, list[int]]
        ] = {}  # by ticket, with the members
        self._routes: set[MessageChannel] = set()
        self._autograd = ModuleTracker()  # never entered, so it hooks nothing
        self._passes = itertools.count(1)

    def collective(
        self, operator: str, group: Any, arguments: dict[str, Any], proceed: Callable[[], Any]
    ) -> Any:
        op, argument = traffic.OPERATORS[operator]
        tensors = list(operators.tensors_in(arguments[argument]))
        device = tensors[0].device if tensors else torch.device("cpu")
        if not _is_real(device):
            return proceed()
        size = 0 if op == "barrier" else sum(map(traffic.bytes_of, tensors))
        key, members = self._about(group)
        pieces = traffic.for_each_member(operator, arguments, size, group.rank(), group.size())
        caller = _caller()
        # The dispatcher leaves out an argument that has its default value.
        overlapped = arguments.get("async_op", True) and caller == dist.distributed_c10d.__file__
        # DDP begins its buckets from autograd's C++, or from a hook of Python's with async_op.
        may_be_bucket = overlapped or caller in ("", torch.autograd.graph.__file__)
        ticket = self._log.begin(_origin(op), size, device, may_be_bucket and self._backward_pass())
        if key:
            self._log.place(ticket, MessageChannel(f"{key}/{device.type}"))
        result = proceed()
        for place, (member, piece) in enumerate(zip(members, pieces, strict=False)):
            self._log.shared[member] += piece * (place != group.rank())
        boxed = result[-1] if isinstance(result, tuple) else result
        self._follow(None if boxed is None else dist.Work.unbox(boxed), ticket, overlapped)
        return result

    def _follow(self, work: Any, ticket: int, overlapped: bool) -> None:
        if work is None:  # it has ended, or NCCL has queued it on the current stream
            self._log.end(ticket)
            return
        self._seen.add(work)
        self._newest = work
        if overlapped:  # the rank is held up only from its wait(), as with a receive
            self._transfers[work] = ticket
            with suppress(RuntimeError):
                work.get_future().add_done_callback(lambda _: self._log.arrived(ticket))
            return
        key = id(work)

        def ended(_: object) -> None:
            # A CUDA future calls this at once, on a stream that waits for the collective.
            self._log.end(ticket)
            self._collectives.pop(key, None)

        if len(self._collectives) >= _MOST_HELD:
            self._collectives.pop(next(iter(self._collectives.copy())), None)
        self._collectives[key] = (work, ticket)
        with suppress(RuntimeError):  # some have no future, and end in `wait`
            work.get_future().add_done_callback(ended)

    def transfer(self, verb: str, original: Any) -> Callable[..., Any]:
        def post(group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if not _is_real(tensors[0].device):
                return original(group, tensors, *args, **kwargs)
            ticket = self._begin_transfer(verb, group, tensors, [*args, *_in_order(kwargs)])
            work = original(group, tensors, *args, **kwargs)
            # In a batch the old NCCL backend gives no Work, and nccl2 one that nobody waits for.
            if work is None or (tensors[0].is_cuda and _is_in_batch()):
                self._batch.append(ticket)
            else:
                self._transfers[work] = ticket
            return work

        return post

    def _begin_transfer(self, verb: str, group: Any, tensors: Any, arguments: list[int]) -> int:
        size, device = sum(map(traffic.bytes_of, tensors)), tensors[0].device
        ticket = self._log.begin(_origin("send" if verb == "send" else "recv"), size, device)
        key, members = self._about(group)
        if verb == "any" and members and len(arguments) == 1:
            self._log.unknown_senders += 1
            channel = _channel(key, device, None, members[group.rank()], arguments[0])
            if len(self._from_anyone) < _MOST_FROM_ANYONE:
                self._from_anyone[ticket] = channel, members
        elif len(arguments) == 2 and arguments[0] in range(len(members)):
            me, peer = members[group.rank()], members[arguments[0]]
            src, dst = (me, peer) if verb == "send" else (peer, me)
            channel = _channel(key, device, src, dst, arguments[1])
            self._log.place(ticket, channel)
            self._log.sent[peer] += size * (verb == "send")
            if channel.route not in self._routes:
                self._note_earlier_posts(group, channel.route, device, verb, arguments[0])
        return ticket

    def _note_earlier_posts(
        self, group: Any, route: MessageChannel, device: torch.device, verb: str, peer: int
    ) -> None:
        self._routes.add(route)
        posted, on_cpu = counters.book_of(group).posted, device.type == "cpu"
        # The ledger does not know whose sends the receives from any source took.
        if verb == "send" or not posted.get(counters.Route(on_cpu, verb, counters.ANY_PEER)):
            self._log.earlier_posts[route] = posted.get(counters.Route(on_cpu, verb, peer), 0)

    def _note_sender(self, work: Any, ticket: int) -> None:
        channel, members = self._from_anyone.pop(ticket)
        with suppress(RuntimeError, IndexError, *torch_private.CHANGED):
            self._log.place(ticket, channel._replace(src=members[torch_private.sender_of(work)]))
            self._log.unknown_senders -= 1

    def wait(self, original: Any) -> Callable[..., Any]:
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            if (ticket := self._transfers.pop(work, None)) is not None:
                tickets = [ticket]
            else:
                tickets, self._batch = self._batch, []
            if not (tickets or work in self._seen or _is_library(_caller())):
                tickets = [self._log.begin(_origin(EARLIER_CALL), 0, torch.device("cpu"))]
            self._seen.add(work)
            for ticket in tickets:
                self._log.wait_begins(ticket)
            result = original(work, *args, **kwargs)
            # A future's callback can come late, since it needs the interpreter.
            if held := self._collectives.pop(id(work), None):
                tickets.append(held[1])
            for ticket in tickets:
                if ticket in self._from_anyone:
                    self._note_sender(work, ticket)
                self._log.end(ticket)
            return result

        return wait

    def _backward_pass(self) -> int:
        """The number of the one that this thread is running, or 0."""
        if not self._autograd.is_bw:
            return 0
        # On a GPU, autograd has a thread of its own.
        frame = _backward_frame(sys._getframe()) or _backward_frame(_main_threads_frame())
        # The number is left in the frame: to hold the frame would hold its tensors.
        return int(frame.f_locals.setdefault("nbdist_pass", next(self._passes))) if frame else 0

    def release(self) -> None:
        self._collectives.clear()
        self._newest = None

    def _about(self, group: Any) -> tuple[str, list[int]]:
        """A key that is the same on all members, and their ranks. Empty if torch knows neither."""
        if group not in self._groups:
            try:
                members = dist.get_process_group_ranks(group)
                key = f"{group.group_name}:{zlib.crc32(repr(members).encode()):x}"
            except (KeyError, RuntimeError):
                key, members = "", []
            self._groups[group] = key, members
        return self._groups[group]


def _channel(key: str, device: torch.device, src: int | None, dst: int, tag: int) -> MessageChannel:
    told_apart = tag % _TAGS_TOLD_APART if device.type == "cpu" else None  # NCCL ignores tags
    return MessageChannel(f"{key}/{device.type}", src, dst, told_apart)


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _main_threads_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _backward_frame(top: FrameType | None) -> FrameType | None:
    """The outermost, as a checkpoint may run a pass within the pass."""
    return [None, *(frame for frame in _stack(top) if frame.f_code is _BACKWARD)][-1]


def _caller() -> str:
    """The file of the nearest Python code that is not ours. Empty on a thread that has none."""
    files = (frame.f_code.co_filename for frame in _stack(sys._getframe(1)))
    return next((file for file in files if not file.startswith(_NBDIST)), "")


def _is_in_batch() -> bool:
    return any(frame.f_code.co_name == "batch_isend_irecv" for frame in _stack(sys._getframe(1)))


def _in_order(keywords: dict[str, int]) -> list[int]:
    return [keywords[name] for name in ("dstRank", "srcRank", "tag") if name in keywords]


def _is_real(device: torch.device) -> bool:
    """Calls that are only being compiled or captured move no data."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    return device.type != "meta"


def _origin(op: str) -> CallSite:
    frame = _users_frame(sys._getframe())
    if frame is None:  # on a thread of autograd's, where the main thread is in backward()
        frame = _users_frame(_main_threads_frame())
    return CallSite(op, frame.f_code.co_filename, frame.f_lineno) if frame else CallSite(op, "", 0)


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or (file.startswith("<") and not file.startswith("<cell"))
