"""Enters every NCCL call in `nccl_queue`: those of the user, of DDP's C++ and of FSDP alike."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist.errors import CommAborted
from nbdist.identity import context
from nbdist.protocol.hang_state import CommOp
from nbdist.rank import call_stack
from nbdist.rank.c10d import (
    counters,
    flight_recorder,
    hooks,
    nccl_env,
    nccl_queue,
    nccl_setup,
    new_groups,
    operators,
    streams,
    torch_private,
)
from nbdist.rank.c10d.counters import GroupCounters
from nbdist.rank.c10d.hooks import OperatorCall, Proceed, WaitCall
from nbdist.rank.c10d.nccl_queue import HostWait, Kernel
from nbdist.rank.c10d.operators import PEER_ARGUMENTS
from nbdist.rank.native import cuda_threads

_UNSENDABLE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_TORCH = os.path.join(torch.__path__[0], "")


@dataclass
class _OpenBatch:
    """What a thread has begun between the start and the end of coalescing."""

    group: dist.ProcessGroup
    device: torch.device
    kernel: Kernel | None = None
    new_routes: list[CommOp] = field(default_factory=list)


class _KernelRef(NamedTuple):
    """What a Work or its future stands for. The queue forgets a kernel that has finished."""

    kernel: weakref.ref[Kernel]
    transfers: list[CommOp]

    @classmethod
    def of(cls, kernel: Kernel) -> _KernelRef:
        return cls(weakref.ref(kernel), [each for each in kernel.operations if each.pairwise])


installed = False
# --safe-steps sets this. It is given the kernel if no stream waits for that yet.
after_collective: Callable[[Kernel | None], None] = lambda _: None  # noqa: E731

_batches: dict[int, _OpenBatch] = {}  # by thread
_kernel_refs: weakref.WeakKeyDictionary[object, _KernelRef] = weakref.WeakKeyDictionary()


def install() -> None:
    """On a rank with a GPU, before its first group is made."""
    global installed
    installed = True
    nccl_env.set_defaults()
    streams.install()
    cuda_threads.enrol()
    hooks.subscribe([*operators.COLLECTIVES, *PEER_ARGUMENTS], _on_operator, on_wait=_on_wait)
    hooks.wrap(*torch_private.START_BATCH, _start_of_batch)
    hooks.wrap(*torch_private.END_BATCH, _end_of_batch)
    hooks.wrap(dist.Work, "get_future", _get_future)
    hooks.wrap(*torch_private.FUTURE_WAIT, _wait_for_future)


def close_batch() -> None:
    """An error in a batch leaves NCCL's group open on this thread, where it swallows all calls."""
    if batch := _batches.get(threading.get_ident()):
        with suppress(RuntimeError, CommAborted):
            torch_private.end_batch(batch.group, batch.device)


def _on_operator(call: OperatorCall, proceed: Proceed) -> Any:
    group, tensors = call.group, call.tensors
    if not tensors or not tensors[0].is_cuda:
        return proceed()
    if torch.cuda.is_current_stream_capturing():
        nccl_queue.in_graphs = True
        return proceed()
    counts = counters.of(group)
    backend = counts.nccl = counts.nccl or counters.watched_backends(group).get("nccl")
    if backend is None or not counts.members:
        return proceed()
    if (is_aborted := nccl_queue.watch_for_abort())():
        raise CommAborted
    if call.operator in PEER_ARGUMENTS and tensors[0].dtype in _UNSENDABLE:
        # The old backend raises this with NCCL's group open, which then swallows all later calls.
        raise TypeError(f"NCCL cannot send {tensors[0].dtype}. View the tensor as torch.uint8.")
    cuda_threads.enrol()

    batch = _batches.get(threading.get_ident())
    batch = batch if batch and batch.group is group else None
    communicator, operation = _describe(call, counts, batch is not None)
    stream = torch.cuda.current_stream(tensors[0].device.index)
    kernel = batch.kernel if batch else None
    kernel = kernel or Kernel(communicator, backend, call_stack.positions())
    try:
        nccl_queue.begun[operation.channel] += 1
        is_unmade = _await_peers(group, counts, communicator, operation, batch)
        if communicator != f"{counts.key}/nccl":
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
        _follow(kernel, stream, operators.work_of(result), call.arguments.get("async_op", True))
    return result


def _describe(call: OperatorCall, counts: GroupCounters, batched: bool) -> tuple[str, CommOp]:
    """The call's communicator, and the call as its peers must match it."""
    communicator = channel = f"{counts.key}/nccl"
    operator, name, tensors, arguments = call.operator, call.name, call.tensors, call.arguments
    members = counts.members
    size, root, splits = _bytes(tensors), arguments.get("root_rank"), None
    if operator in PEER_ARGUMENTS:
        # NCCL ignores tags: the nth send to a peer pairs with the nth receive there.
        members = (context().rank, members[arguments[PEER_ARGUMENTS[operator]]])
        if not batched and counts.key in new_groups.pairs_apart and members[0] != members[1]:
            communicator += f"/{min(members)}:{max(members)}"
        channel = "{}/{}>{}".format(communicator, *members[:: 1 if name == "send" else -1])
        if members[0] == members[1]:
            channel += name
    elif name == "all_to_all":
        size, splits = 0, _splits(operator, arguments, len(members))
    elif operator == "allgather_":
        size = _bytes(operators.tensors_in(arguments["output_tensors"]))
        if torch_private.backend_name(counts.nccl) == "nccl2":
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


def _bytes(tensors: Iterable[torch.Tensor]) -> int:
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


def _await_peers(
    group: dist.ProcessGroup,
    counts: GroupCounters,
    communicator: str,
    operation: CommOp,
    batch: _OpenBatch | None,
) -> bool:
    """Wait for the peers if NCCL would. True if the call will make the group's communicator."""
    is_groups_own = communicator == f"{counts.key}/nccl"
    unmade = is_groups_own and counts.key in new_groups.unconnected
    if is_groups_own and (unmade or not operation.pairwise):
        if not nccl_queue.begun[channel := f"{communicator}/met"]:
            nccl_queue.begun[channel] = 1
            _rendezvous(group, CommOp(operation.name, counts.members, channel, 1))
        new_groups.unconnected.discard(counts.key)
    if operation.pairwise and operation.number == 1 and len(set(operation.members)) == 2:
        if batch:  # it blocks at its end, where NCCL's group is open and nothing may raise
            nccl_setup.announce(torch_private.group_store(group), operation.channel)
            batch.new_routes.append(operation)
        else:
            _rendezvous(group, operation)
    return unmade


def _transfer(pair: Any, verb: str, tensors: list[torch.Tensor]) -> Any:
    return getattr(pair, verb)(tensors, 1 - pair.rank(), 0).boxed()


def _rendezvous(group: dist.ProcessGroup, operation: CommOp) -> None:
    with nccl_queue.waiting(HostWait({}, (operation,), certain=True)):
        store = torch_private.group_store(group)
        nccl_setup.rendezvous(store, operation.channel, len(operation.members))


def _launch(
    kernel: Kernel, stream: torch.cuda.Stream, proceed: Proceed, connecting: list[CommOp]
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
        streams.add_wait(stream.stream_id, own)
        if work is not None and not kernel.writes:  # a barrier blocks in its wait()
            kernel.work, _kernel_refs[work] = work, _KernelRef.of(kernel)
        kernel.end = streams.mark(stream)
        after_collective(None)
        return
    kernel.work, _kernel_refs[work] = work, _KernelRef.of(kernel)
    if _is_waited_for_by_torch(kernel):
        streams.add_wait(None, own)
        after_collective(kernel)
        earlier = nccl_queue.before(kernel)
        if earlier and call_stack.called_from(reversed(earlier.frames)).endswith("/torch/_ops.py"):
            _let_go_of_outputs(earlier)  # a functional collective's, unlike DDP's, do not last
    else:
        kernel.detached = True
        if transfers := _kernel_refs[work].transfers:
            nccl_queue.unawaited.update(transfers)
            counters.track(work)


def _is_waited_for_by_torch(kernel: Kernel) -> bool:
    """DDP, its hooks and DTensor make a stream wait in C++, where no `Work.wait` is called."""
    caller = call_stack.called_from(reversed(kernel.frames))
    if kernel.operations[0].pairwise:
        return False
    is_internal = caller.startswith(_TORCH) and caller != dist.distributed_c10d.__file__
    return is_internal or any(map(call_stack.is_in_backward, kernel.frames))


def _let_go_of_outputs(kernel: Kernel) -> None:
    """A Work keeps them alive, for as long as the host is ahead of the GPU."""
    if (work := kernel.work) is not None:
        kernel.result, kernel.work = work.get_future_result(), None


def _start_of_batch(original: Any, group: dist.ProcessGroup, device: torch.device) -> Any:
    if device.type == "cuda" and "nccl" in counters.watched_backends(group):
        _batches[threading.get_ident()] = _OpenBatch(group, device)
    return original(group, device)


def _end_of_batch(original: Any, group: dist.ProcessGroup, device: torch.device) -> Any:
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


def _get_future(original: Any, work: dist.Work) -> Any:
    future = original(work)
    if reference := _kernel_refs.get(work):
        _kernel_refs[future] = reference
    return future


def _wait_for_future(original: Any, future: object) -> Any:
    return _on_wait(WaitCall(future, has_timeout=False), partial(original, future))


def _on_wait(call: WaitCall, proceed: Proceed) -> Any:
    if (reference := _kernel_refs.get(call.work)) is None:
        return proceed()
    # A small send finishes without its receive, so the cell's end must compare their counts.
    if not call.has_timeout and not counters.is_cancelled(call.work):
        nccl_queue.latest.update((each.channel, each) for each in reference.transfers)
    nccl_queue.unawaited.difference_update(reference.transfers)
    if (kernel := reference.kernel()) is None or not nccl_queue.is_open(kernel):
        return proceed()
    own = {kernel.communicator: kernel.number}
    kernel.timed = call.has_timeout
    try:
        with nccl_queue.waiting(HostWait({} if kernel.timed else own)):
            result = proceed()
    except RuntimeError:
        nccl_queue.failed = True
        nccl_queue.suspects.add(kernel)
        raise
    kernel.detached = False
    stream = torch.cuda.current_stream(kernel.start.device if kernel.start else None)
    streams.add_wait(stream.stream_id, own)
    if kernel.end is None and not reference.transfers:
        kernel.end = streams.mark(stream)
        _let_go_of_outputs(kernel)
    after_collective(None)
    return result
