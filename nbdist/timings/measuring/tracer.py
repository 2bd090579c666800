"""--trace: hooks a rank's sends, receives and collectives for one cell.

Collectives are caught in torch's dispatcher, where DDP's calls from C++ pass too. gloo tells
nobody when a send or a receive has ended, so those end when their `wait` returns.
"""

from __future__ import annotations

import functools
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

import nbdist
from nbdist.errors import Error
from nbdist.identity import context
from nbdist.rank import groups, torch_private
from nbdist.timings.measuring import traffic
from nbdist.timings.measuring.trace_log import TraceLog
from nbdist.timings.recording import Origin, Recording

_TAGS_TOLD_APART = 256  # a loop may use a new tag each time
_MOST_HELD = 256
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
            raise Error(f"--trace cannot work here: {groups.lacking(error)}.") from None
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

    def collective(
        self, operator: str, group: Any, arguments: dict[str, Any], proceed: Callable[[], Any]
    ) -> Any:
        op, argument = traffic.OPERATORS[operator]
        tensors = list(traffic.tensors_in(arguments[argument]))
        device = tensors[0].device if tensors else torch.device("cpu")
        if not _is_real(device):
            return proceed()
        size = 0 if op == "barrier" else sum(map(traffic.bytes_of, tensors))
        key, members = self._about(group)
        pieces = traffic.for_each_member(operator, arguments, size, group.rank(), group.size())
        ticket = self._log.begin(_origin(op), size, device, key and f"{key}/{device.type}")
        result = proceed()
        for place, (member, piece) in enumerate(zip(members, pieces, strict=False)):
            self._log.shared[member] += piece * (place != group.rank())
        boxed = result[-1] if isinstance(result, tuple) else result
        # The dispatcher leaves out an argument that has its default value.
        overlapped = arguments.get("async_op", True) and _called_from_python()
        self._follow(None if boxed is None else dist.Work.unbox(boxed), ticket, overlapped)
        return result

    def _follow(self, work: Any, ticket: int, overlapped: bool) -> None:
        if work is None:  # it has ended, or NCCL has queued it on the current stream
            self._log.end(ticket)
            return
        if overlapped:  # the rank is held up only from its wait(), as with a receive
            self._transfers[work], self._newest = ticket, work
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
            if work is None:
                self._batch.append(ticket)
            else:
                self._transfers[work] = ticket
            return work

        return post

    def _begin_transfer(self, verb: str, group: Any, tensors: Any, arguments: list[int]) -> int:
        size, device = sum(map(traffic.bytes_of, tensors)), tensors[0].device
        key, members = self._about(group)
        if verb == "any":
            self._log.takes_any_source = True
        if verb == "any" or len(arguments) != 2 or arguments[0] not in range(len(members)):
            return self._log.begin(_origin("send" if verb == "send" else "recv"), size, device, "")
        me, peer, tag = members[group.rank()], members[arguments[0]], arguments[1]
        route = f"{me}>{peer}" if verb == "send" else f"{peer}>{me}"
        lane = tag % _TAGS_TOLD_APART if device.type == "cpu" else device.type  # NCCL ignores tags
        self._log.sent[peer] += size * (verb == "send")
        return self._log.begin(_origin(verb), size, device, f"{key}/{route}/{lane}", peer)

    def wait(self, original: Any) -> Callable[..., Any]:
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            if (ticket := self._transfers.pop(work, None)) is not None:
                tickets = [ticket]
            else:
                tickets, self._batch = self._batch, []
            for ticket in tickets:
                self._log.wait_begins(ticket)
            result = original(work, *args, **kwargs)
            # A future's callback can come late, since it needs the interpreter.
            if held := self._collectives.pop(id(work), None):
                tickets.append(held[1])
            for ticket in tickets:
                self._log.end(ticket)
            return result

        return wait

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


def _called_from_python() -> bool:
    """Whether `torch.distributed` began this collective, and not C++ code such as DDP's."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(tuple(nbdist.__path__)):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename == dist.distributed_c10d.__file__


def _in_order(keywords: dict[str, int]) -> list[int]:
    return [keywords[name] for name in ("dstRank", "srcRank", "tag") if name in keywords]


def _is_real(device: torch.device) -> bool:
    """Calls that are only being compiled or captured move no data."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    return device.type != "meta"


def _origin(op: str) -> Origin:
    frame = _users_frame(sys._getframe())
    if frame is None:  # on a thread of autograd's, where the main thread is in backward()
        frame = _users_frame(sys._current_frames().get(threading.main_thread().ident or 0))
    return Origin(op, frame.f_code.co_filename, frame.f_lineno) if frame else Origin(op, "", 0)


def _users_frame(frame: FrameType | None) -> FrameType | None:
    while frame and _is_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or (file.startswith("<") and not file.startswith("<cell"))
