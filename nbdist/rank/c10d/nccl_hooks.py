"""Enters every NCCL call in `nccl_queue`: those of the user, of DDP's C++ and of FSDP alike."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist.errors import Aborted
from nbdist.identity import context
from nbdist.protocol.hang_state import CommOp
from nbdist.rank.c10d import (
    counters,
    flight_recorder,
    nccl_queue,
    nccl_setup,
    new_groups,
    operators,
    streams,
    torch_private,
)
from nbdist.rank.c10d.counters import GroupCounters
from nbdist.rank.c10d.nccl_queue import HostWait, Kernel
from nbdist.rank.hangs import stacks
from nbdist.rank.native import cuda_threads
from nbdist.rank.recovery import safe_steps

_PEERS = {"send": "dst", "recv_": "src"}
_UNSENDABLE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_TORCH = os.path.join(torch.__path__[0], "")
_family = cache(flight_recorder.family)


@dataclass
class _Batch:
    """What a thread has begun between the start and the end of coalescing."""

    group: dist.ProcessGroup
    device: torch.device
    kernel: Kernel | None = None
    new_routes: list[CommOp] = field(default_factory=list)


class _Handle(NamedTuple):
    """What a Work or its future stands for. The queue forgets a kernel that has finished."""

    kernel: weakref.ref[Kernel]
    transfers: list[CommOp]

    @classmethod
    def of(cls, kernel: Kernel) -> _Handle:
        return cls(weakref.ref(kernel), [each for each in kernel.operations if each.pairwise])


_batches: dict[int, _Batch] = {}  # by thread
_handles: weakref.WeakKeyDictionary[object, _Handle] = weakref.WeakKeyDictionary()


def install() -> None:
    """After the ledger's wrappers, which must stay the innermost frame of a wait on gloo."""
    streams.install()
    cuda_threads.enrol()
    torch_private.always_around_operators([*operators.COMPARED, *_PEERS], _call)
    torch_private.wrap_batches(
        lambda original: counters.wrapping(original, _start_of_batch),
        lambda original: counters.wrapping(original, _end_of_batch),
    )
    work: Any = dist.Work
    work.wait = counters.wrapping(work.wait, _wait)
    work.get_future = counters.wrapping(work.get_future, _get_future)
    torch_private.wrap_future_wait(lambda original: counters.wrapping(original, _wait))


def close_batch() -> None:
    """An error in a batch leaves NCCL's group open on this thread, where it swallows all calls."""
    if batch := _batches.get(threading.get_ident()):
        with suppress(RuntimeError, Aborted):
            torch_private.end_batch(batch.group, batch.device)


def _call(
    operator: str, group: dist.ProcessGroup, arguments: dict[str, Any], proceed: Callable[[], Any]
) -> Any:
    argument = operators.COMPARED.get(operator, "tensors") or "tensor"
    tensors = list(operators.tensors_in(arguments[argument]))
    if not tensors or not tensors[0].is_cuda:
        return proceed()
    if torch.cuda.is_current_stream_capturing():
        nccl_queue.in_graphs = True
        return proceed()
    book = counters.book_of(group)
    backend = book.nccl = book.nccl or counters.watched_backends(group).get("nccl")
    if backend is None or not book.members:
        return proceed()
    if (is_aborted := nccl_queue.watch_for_abort())():
        raise Aborted
    if operator in _PEERS and tensors[0].dtype in _UNSENDABLE:
        # The old backend raises this with NCCL's group open, which then swallows all later calls.
        raise TypeError(f"NCCL cannot send {tensors[0].dtype}. View the tensor as torch.uint8.")
    cuda_threads.enrol()

    batch = _batches.get(threading.get_ident())
    batch = batch if batch and batch.group is group else None
    communicator, operation = _describe(operator, book, arguments, tensors, batch is not None)
    stream = torch.cuda.current_stream(tensors[0].device.index)
    kernel = batch.kernel if batch else None
    kernel = kernel or Kernel(communicator, backend, stacks.positions())
    try:
        nccl_queue.begun[operation.channel] += 1
        is_unmade = _meet(group, book, communicator, operation, batch)
        if communicator != f"{book.key}/nccl":
            kernel.backend = new_groups.pair_backend(group, operation.members, tensors[0].device)
            proceed = partial(_transfer, kernel.backend, operation.name, tensors)
        elif is_unmade and not batch:
            proceed = partial(nccl_setup.abandonable, proceed)
        if batch:
            result = proceed()
            batch.kernel = kernel
            kernel.operations.append(operation)
        else:
            kernel.operations.append(operation)
            result = _launch(kernel, stream, proceed, [operation] * _is_first(operation))
    except Exception:
        if not is_aborted():  # or the count may be the healed group's by now
            nccl_queue.begun[operation.channel] -= 1
        raise
    except KeyboardInterrupt:
        nccl_queue.failed = True  # nobody knows whether it has been launched
        raise
    if not operation.pairwise:
        nccl_queue.latest[operation.channel] = operation
    if not batch:
        boxed = result[-1] if isinstance(result, tuple) else result
        work = None if boxed is None else dist.Work.unbox(boxed)
        _follow(kernel, stream, work, arguments.get("async_op", True))
    return result


def _describe(
    operator: str,
    book: GroupCounters,
    arguments: Mapping[str, Any],
    tensors: list[torch.Tensor],
    batched: bool,
) -> tuple[str, CommOp]:
    """The call's communicator, and the call as its peers must match it."""
    communicator = channel = f"{book.key}/nccl"
    members, name = book.members, _family(operator).rstrip("_")
    size, root, splits = _bytes(tensors), arguments.get("root_rank"), None
    if operator in _PEERS:
        # NCCL ignores tags: the nth send to a peer pairs with the nth receive there.
        members = (context().rank, members[arguments[_PEERS[operator]]])
        if not batched and book.key in new_groups.pairs_apart and members[0] != members[1]:
            communicator += f"/{min(members)}:{max(members)}"
        channel = "{}/{}>{}".format(communicator, *members[:: 1 if name == "send" else -1])
        if members[0] == members[1]:
            channel += name
    elif name == "all_to_all":
        size, splits = 0, _splits(operator, arguments, len(members))
    elif operator == "allgather_":
        tensors = list(operators.tensors_in(arguments["input_tensors"]))
        if torch_private.backend_name(book.nccl) == "nccl2":
            root = -1  # it makes this one of broadcasts, which no other all_gather matches
    elif name == "all_gather":
        size *= len(members)
    shapes, dtypes = [each.shape for each in tensors[:4]], [each.dtype for each in tensors[:4]]
    return communicator, CommOp(
        name,
        members,
        channel,
        nccl_queue.begun[channel] + 1,
        tensors="" if name == "barrier" else flight_recorder.describe_tensors(shapes, dtypes),
        size=size * (name != "barrier"),
        root=root,
        splits=splits,
    )


def _bytes(tensors: list[torch.Tensor]) -> int:
    return sum(each.numel() * each.element_size() for each in tensors)


def _splits(
    operator: str, arguments: Mapping[str, Any], members: int
) -> tuple[tuple[int, ...], ...]:
    """The bytes that all_to_all sends to each member, and those that it expects from each."""

    def sizes(side: str) -> tuple[int, ...]:
        if operator == "alltoall_":
            return tuple(_bytes([each]) for each in arguments[f"{side}_tensors"])
        tensor = arguments[side]
        row = math.prod(tensor.shape[1:]) * tensor.element_size()
        even = (_bytes([tensor]) // members,) * members
        return tuple(rows * row for rows in arguments[f"{side}_split_sizes"]) or even

    return sizes("input"), sizes("output")


def _is_first(operation: CommOp) -> bool:
    return operation.number == 1 and operation.name != "barrier"


def _meet(
    group: dist.ProcessGroup,
    book: GroupCounters,
    communicator: str,
    operation: CommOp,
    batch: _Batch | None,
) -> bool:
    """Wait for the peers if NCCL would. True if the call will make the group's communicator."""
    is_groups_own = communicator == f"{book.key}/nccl"
    unmade = book.key in new_groups.unconnected if is_groups_own else False
    if is_groups_own and (unmade or not operation.pairwise):
        _meet_once(group, CommOp(operation.name, book.members, f"{communicator}/met", 1))
        new_groups.unconnected.discard(book.key)
    if operation.pairwise and operation.number == 1 and len(set(operation.members)) == 2:
        if batch:  # it blocks at its end, where NCCL's group is open and nothing may raise
            nccl_setup.announce(torch_private.group_store(group), operation.channel)
            batch.new_routes.append(operation)
        else:
            _meet_for(group, operation)
    return unmade


def _transfer(pair: Any, verb: str, tensors: list[torch.Tensor]) -> Any:
    return getattr(pair, verb)(tensors, 1 - pair.rank(), 0).boxed()


def _meet_once(group: dist.ProcessGroup, meeting: CommOp) -> None:
    if not nccl_queue.begun[meeting.channel]:
        nccl_queue.begun[meeting.channel] = 1
        _meet_for(group, meeting)


def _meet_for(group: dist.ProcessGroup, operation: CommOp) -> None:
    with nccl_queue.waiting(HostWait({}, (operation,), certain=True)):
        store = torch_private.group_store(group)
        nccl_setup.meet(store, operation.channel, len(operation.members))


def _launch(
    kernel: Kernel,
    stream: torch.cuda.Stream,
    proceed: Callable[[], Any],
    connecting: list[CommOp],
) -> Any:
    """A call that stays is connecting, or is a barrier, or has found its stream's queue full."""
    try:
        nccl_queue.add(kernel, stream)
        held_by = {} if connecting else {**kernel.after, kernel.communicator: kernel.number}
        with nccl_queue.waiting(HostWait(held_by, tuple(connecting))):
            return proceed()
    except Exception:
        nccl_queue.remove(kernel)
        raise
    finally:
        kernel.launched = True
        if nccl_queue.halted and kernel in nccl_queue.unfinished():
            nccl_queue.suspects.add(kernel)


def _follow(
    kernel: Kernel, stream: torch.cuda.Stream, work: dist.Work | None, asynchronous: bool
) -> None:
    """Note how the kernel's end will show, and what waits for it."""
    own = {kernel.communicator: kernel.number}
    if work is None or not asynchronous:
        streams.hold(stream.stream_id, own)
        if work is not None and not kernel.writes:  # a barrier blocks in its wait()
            kernel.work, _handles[work] = work, _Handle.of(kernel)
        kernel.end = streams.mark(stream)
        safe_steps.after_collective()
        return
    kernel.work, _handles[work] = work, _Handle.of(kernel)
    if _is_waited_for_by_torch(kernel):
        streams.hold(None, own)
        safe_steps.after_collective(kernel)
        earlier = nccl_queue.before(kernel)
        if earlier and stacks.called_from(earlier.frames).endswith("/torch/_ops.py"):
            _let_go_of_outputs(earlier)  # a functional collective's, unlike DDP's, do not last
    else:
        kernel.detached = True
        if transfers := _handles[work].transfers:
            nccl_queue.unawaited.update(transfers)
            counters.cancel_at_heal(work)


def _is_waited_for_by_torch(kernel: Kernel) -> bool:
    """DDP, its hooks and DTensor make a stream wait in C++, where no `Work.wait` is called."""
    caller = stacks.called_from(kernel.frames)
    if kernel.operations[0].pairwise:
        return False
    is_internal = caller.startswith(_TORCH) and caller != dist.distributed_c10d.__file__
    return is_internal or any(map(stacks.is_in_backward, kernel.frames))


def _let_go_of_outputs(kernel: Kernel) -> None:
    """A Work keeps them alive, for as long as the host is ahead of the GPU."""
    if (work := kernel.work) is not None:
        kernel.result, kernel.work = work.get_future_result(), None


def _start_of_batch(original: Any) -> Callable[..., Any]:
    def start_of_batch(group: dist.ProcessGroup, device: torch.device) -> Any:
        if device.type == "cuda" and "nccl" in counters.watched_backends(group):
            _batches[threading.get_ident()] = _Batch(group, device)
        return original(group, device)

    return start_of_batch


def _end_of_batch(original: Any) -> Callable[..., Any]:
    def end_of_batch(group: dist.ProcessGroup, device: torch.device) -> Any:
        batch = _batches.pop(threading.get_ident(), None)
        if not (batch and batch.kernel):
            return original(group, device)
        stream = torch.cuda.current_stream(batch.device.index)
        try:
            work = _launch(batch.kernel, stream, lambda: original(group, device), batch.new_routes)
        except BaseException:
            nccl_queue.failed = True  # nobody knows how much of it has been launched
            raise
        _follow(batch.kernel, stream, work, asynchronous=True)
        return work

    return end_of_batch


def _get_future(original: Any) -> Callable[..., Any]:
    def get_future_on_gpu(work: dist.Work) -> Any:
        future = original(work)
        if handle := _handles.get(work):
            _handles[future] = handle
        return future

    return get_future_on_gpu


def _wait(original: Any) -> Callable[..., Any]:
    def wait_on_gpu(work: object, *args: Any, **kwargs: Any) -> Any:
        if (handle := _handles.get(work)) is None:
            return original(work, *args, **kwargs)
        # A small send finishes without its receive, so the cell's end must compare their counts.
        if not any((*args, *kwargs.values())) and not counters.is_cancelled(work):
            nccl_queue.latest.update((each.channel, each) for each in handle.transfers)
        nccl_queue.unawaited.difference_update(handle.transfers)
        if (kernel := handle.kernel()) is None or not nccl_queue.is_open(kernel):
            return original(work, *args, **kwargs)
        own = {kernel.communicator: kernel.number}
        kernel.timed = any((*args, *kwargs.values()))
        try:
            with nccl_queue.waiting(HostWait({} if kernel.timed else own)):
                result = original(work, *args, **kwargs)
        except RuntimeError:
            nccl_queue.failed = True
            nccl_queue.suspects.add(kernel)
            raise
        kernel.detached = False
        stream = torch.cuda.current_stream(kernel.start.device if kernel.start else None)
        streams.hold(stream.stream_id, own)
        if kernel.end is None and not handle.transfers:
            kernel.end = streams.mark(stream)
            _let_go_of_outputs(kernel)
        safe_steps.after_collective()
        return result

    return wait_on_gpu
