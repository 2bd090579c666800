"""The one layer of hooks on torch.distributed.

Sends, receives and waits are wrapped once. The wrappers keep `counters`, and note what each thread
waits in. Around that run the subscribers: the NCCL queue, --trace, --check and --check-nan. An
operator is intercepted only while it has one, so gloo's collectives otherwise run none of our code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial, update_wrapper
from threading import get_ident
from types import FrameType
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup, Work

from nbdist.errors import Error
from nbdist.protocol.hang_state import CommOp
from nbdist.rank.c10d import counters, operators, torch_private
from nbdist.rank.c10d.counters import ANY_PEER, P2PPost
from nbdist.rank.incompatible import TorchIncompatible, adapter


@dataclass(slots=True)
class OperatorCall:
    operator: str  # as the dispatcher spells it
    name: str  # as the user does
    group: ProcessGroup
    tensors: list[torch.Tensor]  # this rank's data
    arguments: dict[str, Any]  # the dispatcher leaves out one that has its default value


@dataclass(slots=True)
class TransferCall:
    verb: str  # send or recv
    group: ProcessGroup
    tensors: list[torch.Tensor]
    peer: int  # its rank in the group, or ANY_PEER
    tag: int


@dataclass(slots=True)
class WaitCall:
    work: Any
    has_timeout: bool


C = TypeVar("C")
Proceed = Callable[[], Any]
Subscriber = Callable[[C, Proceed], Any]  # it returns what `Proceed` gives it

# After a wait "with timeout", the user may mean to go on without an answer.
Awaited = P2PPost | CommOp | Literal["collective", "shutdown", "with timeout"]

_on_operator: dict[str, list[Subscriber[OperatorCall]]] = {}
_on_transfer: list[Subscriber[TransferCall]] = []
_on_wait: list[Subscriber[WaitCall]] = []
_libraries: dict[str, torch.library.Library] = {}  # by operator
_awaited: dict[int, Awaited | None] = {}  # by thread


@cache
def install() -> None:
    wrappers: list[tuple[type, str, Callable[[Any], Any]]] = [
        (ProcessGroup, "send", partial(_transfer, "send")),
        (ProcessGroup, "recv", partial(_transfer, "recv")),
        (ProcessGroup, "recv_anysource", partial(_transfer, "recv_anysource")),
        (ProcessGroup, "monitored_barrier", _monitored_barrier),
        (ProcessGroup, "shutdown", _shutdown),
        (Work, "wait", _wait),
    ]
    originals = [_look_up(owner, name) for owner, name, _ in wrappers]  # all or none
    for (owner, name, make), original in zip(wrappers, originals, strict=True):
        setattr(owner, name, _disguise(make(original), original))


def subscribe(
    operator_names: Iterable[str],
    on_operator: Subscriber[OperatorCall],
    on_transfer: Subscriber[TransferCall] | None = None,
    on_wait: Subscriber[WaitCall] | None = None,
) -> ExitStack:
    """Run these around the calls, outside all earlier subscribers, until the result is closed."""
    with ExitStack() as undo:
        install()
        for name in operator_names:
            if name not in _libraries:
                _libraries[name] = _intercept(name)
            undo.callback(_release_if_unused, name)
            _add(_on_operator[name], on_operator, undo)
        _add(_on_transfer, on_transfer, undo)
        _add(_on_wait, on_wait, undo)
        return undo.pop_all()


def wrap(owner: Any, name: str, around: Callable[..., Any], alias: Any = None) -> ExitStack:
    """Replace some other function of torch, for good unless the result is closed.

    `around` gets the function, and then its arguments.
    """
    original = _look_up(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    undo = ExitStack()
    for each in (owner, alias or owner):
        setattr(each, name, _disguise(wrapper, original))
        undo.callback(setattr, each, name, original)
    return undo


def awaited_by(thread: int, top: FrameType) -> Awaited | None:
    """What a thread waits in, if one of the wrappers here is its top frame."""
    return _awaited.get(thread) if top.f_code.co_filename == __file__ else None


_look_up: Callable[[Any, str], Any] = adapter(getattr)


def _disguise(wrapper: Any, original: Any) -> Any:
    with suppress(TorchIncompatible):
        torch_private.hide_from_compiler(wrapper.__code__)
    return update_wrapper(wrapper, original)


def _add(subscribers: list[Subscriber[C]], new: Subscriber[C] | None, undo: ExitStack) -> None:
    if new:
        subscribers.append(new)
        undo.callback(subscribers.remove, new)


def _chain(subscribers: list[Subscriber[C]], call: C, proceed: Proceed) -> Proceed:
    for subscriber in tuple(subscribers):
        proceed = partial(subscriber, call, proceed)
    return proceed


@adapter
def _intercept(operator: str) -> torch.library.Library:
    name, data = operators.OPERATORS[operator]
    parameters, redispatch, keys_below = torch_private.below_backend_select(operator)
    subscribers = _on_operator.setdefault(operator, [])

    def kernel(keys: Any, *args: Any) -> Any:
        arguments = dict(zip(parameters, args, strict=False))
        group = ProcessGroup.unbox(arguments["process_group"])
        tensors = list(operators.tensors_in(arguments[data]))
        call = OperatorCall(operator, name, group, tensors, arguments)
        return _chain(subscribers, call, partial(redispatch, keys & keys_below, *args))()

    torch_private.hide_from_compiler(kernel.__code__)
    library = torch.library.Library("c10d", "IMPL")
    # Every call passes this dispatch key, and c10d has no kernels of its own there.
    library.impl(operator, kernel, "BackendSelect", with_keyset=True)
    return library


def _release_if_unused(operator: str) -> None:
    if not _on_operator[operator]:
        with suppress(TorchIncompatible):  # then it is destroyed when it is collected
            torch_private.destroy_library(_libraries.pop(operator))


# In each wrapper, the frame that calls torch's method has its name and its first argument. By
# these pybind11 tells a subclass's call of its base from a call of an override.


def _transfer(method: str, original: Any) -> Callable[..., Any]:
    verb, from_anyone = method[:4], method == "recv_anysource"

    def counted(group: ProcessGroup, tensors: Any, args: Any, kwargs: Any) -> Any:
        peer = args[0] if args else kwargs.get("dstRank", kwargs.get("srcRank"))
        tensor, counts = tensors[0], counters.of(group)
        route = (on_cpu := tensor.is_cpu, verb, ANY_PEER if from_anyone else peer)
        counts.transfers[route] += 1
        post, thread = P2PPost(counts, route, tensor.shape, tensor.dtype), get_ident()
        try:
            _awaited[thread] = post if on_cpu else None
            work = original(group, tensors, *args, **kwargs)
        except Exception:
            counts.transfers[route] -= 1
            raise
        finally:
            _awaited[thread] = None
        if work is not None and on_cpu:
            counters.track(work, post)
        return work

    counted.__code__ = counted.__code__.replace(co_name=method)

    def transfer(group: ProcessGroup, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not _on_transfer:
            return counted(group, tensors, args, kwargs)
        named = (kwargs[name] for name in ("dstRank", "srcRank", "tag") if name in kwargs)
        given = [*[ANY_PEER] * from_anyone, *args, *named, 0, 0]  # torch itself refuses too few
        call = TransferCall(verb, group, tensors, peer=given[0], tag=given[1])
        return _chain(_on_transfer, call, partial(counted, group, tensors, args, kwargs))()

    return transfer


def _wait(original: Any) -> Callable[..., Any]:
    def wait(work: Work, args: Any, kwargs: Any, has_timeout: bool) -> Any:
        tracked, thread = counters.tracked.get(id(work)), get_ident()
        if tracked and tracked.cancelled:
            raise Error(
                "This send or receive was cancelled when the process groups were rebuilt.\n"
                "Begin it again on both ranks."
            )
        post = tracked.post if tracked else None
        try:
            _awaited[thread] = "with timeout" if has_timeout else post or "collective"
            result = original(work, *args, **kwargs)
        except RuntimeError as error:
            counters.failed_waits += "gloo/transport" in str(error) or "NCCL" in str(error)
            raise
        finally:
            _awaited[thread] = None
        if post:
            counters.unawaited.discard(post)
        return result

    def wait_for_work(work: Work, *args: Any, **kwargs: Any) -> Any:
        has_timeout = any((*args, *kwargs.values())) if args or kwargs else False
        if not _on_wait:
            return wait(work, args, kwargs, has_timeout)
        proceed = partial(wait, work, args, kwargs, has_timeout)
        return _chain(_on_wait, WaitCall(work, has_timeout), proceed)()

    return wait_for_work


def _monitored_barrier(original: Any) -> Callable[..., Any]:
    def monitored_barrier(group: ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        try:
            counts, backend = counters.of(group), counters.watched_backends(group)["gloo"]
            before = torch_private.operations_begun(backend)
        except (KeyError, TorchIncompatible):
            return original(group, *args, **kwargs)
        barrier = CommOp("barrier", counts.members, over_sockets=True)
        thread, timeout = get_ident(), args[0] if args else dist.default_pg_timeout
        has_timeout = not isinstance(timeout, timedelta) or timeout < dist.default_pg_timeout
        try:
            _awaited[thread] = "with timeout" if has_timeout else barrier
            return original(group, *args, **kwargs)
        except RuntimeError:
            counters.failed_waits += 1
            raise
        finally:
            _awaited[thread] = None
            # It takes the place of two collectives, and is made of sends and receives.
            counts.last_monitored = torch_private.operations_begun(backend)
            counts.uncounted += counts.last_monitored - before - 2

    return monitored_barrier


def _shutdown(original: Any) -> Callable[..., Any]:
    def shutdown(group: ProcessGroup) -> Any:
        with suppress(TorchIncompatible):  # a peer may still be finishing the last collective
            counters.closed.update(counters.collectives_begun([group]))
        pairs = counters.by_group[group].pairs if group in counters.by_group else {}
        thread = get_ident()
        try:
            _awaited[thread] = "shutdown"
            while pairs:
                pairs.popitem()[1].shutdown()
            return original(group)
        finally:
            _awaited[thread] = None

    return shutdown
