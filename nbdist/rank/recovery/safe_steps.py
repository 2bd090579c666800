"""--safe-steps: an optimizer step is applied whole, on good gradients, or not at all.

An abort lets the kernels behind it run, and none can be taken out of the queue. So a step's are
not queued until the collectives before them have finished. The host waits for nothing else.
"""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.errors import CommAborted
from nbdist.identity import context
from nbdist.protocol.recovery import StepFate
from nbdist.rank import call_stack, execute
from nbdist.rank.c10d import hooks, nccl_hooks, nccl_queue, streams, torch_private
from nbdist.rank.c10d.nccl_queue import HostWait, Kernel
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.recovery import blank_state, gradients, live, step_stop, torn, trail

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.00002, 0.002
_HOOK_CALLER = Optimizer.profile_hook_step.__code__.co_filename

enabled = True  # as the last cell had it

_updating: dict[int, int] = {}  # by thread, the id of the optimizer that is changing weights
_was_cut = False
_unguarded_after = -1  # the newest kernel that was unfinished at a step without the guard


@contextmanager
def guarding(on: bool, operation: int) -> Iterator[bool]:
    """The hook around every cell. It yields whether the rank has a torn model."""
    global enabled, _was_cut, _unguarded_after
    enabled, _was_cut, _unguarded_after = on, False, -1
    trail.latest = trail.Trail(operation)
    _install()
    try:
        with step_stop.stoppable():
            yield torn.any_marked()
    finally:
        _updating.pop(threading.get_ident(), None)


def _after_collective(kernel: Kernel | None) -> None:
    """Some optimizers communicate in their step. No stream waits for `kernel` yet."""
    if enabled and _is_updating():
        _await_collectives(kernel)


def fate(first_aborted: int) -> StepFate:
    if _was_cut:
        return StepFate.CUT
    return StepFate.RAN if _unguarded_after >= first_aborted else StepFate.NONE_RAN


@cache
def _install() -> None:
    nccl_hooks.after_collective = _after_collective
    with suppress(TorchIncompatible):  # then each failed cell is taken to have run one
        owner, name, alias = torch_private.RUN_BACKWARD
        hooks.wrap(owner, name, gradients.around_backward, alias)
        gradients.sees_backward = True
    register_optimizer_step_pre_hook(torch_private.never_compiled(_before_step))
    register_optimizer_step_post_hook(torch_private.never_compiled(_after_step))


def _is_updating() -> bool:
    """No hook runs after a step that has raised, so the stack has the last word."""
    return threading.get_ident() in _updating and _steps_on_stack() > 0


def _steps_on_stack() -> int:
    return sum(map(_is_step, call_stack.outwards(sys._getframe())))


def _is_step(frame: FrameType) -> bool:
    return "wrapper" in frame.f_code.co_name and frame.f_code.co_filename == _HOOK_CALLER


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if optimizer in blank_state.under_way:
        return args, kwargs
    if _steps_on_stack() < 2:
        _updating.pop(threading.get_ident(), None)
        torn.check_step(optimizer)
        blank_state.take_back(optimizer)
        if threading.current_thread() is threading.main_thread():
            callers = takewhile(lambda frame: not _is_step(frame), trail.frames())
            trail.latest.note_site(optimizer, list(callers))
    # A closure, as Lightning's, computes the gradients inside the step.
    if callable(kwargs.get("closure")):
        kwargs = {**kwargs, "closure": _then_admit(optimizer, kwargs["closure"])}
    elif len(args) > 1 and callable(args[1]):
        args = (args[0], _then_admit(optimizer, args[1]), *args[2:])
    else:
        _admit(optimizer)
    return args, kwargs


def _then_admit(optimizer: Optimizer, closure: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(closure, updated=())
    def admitting(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _admit(optimizer)
        return loss

    return admitting


def _admit(optimizer: Optimizer) -> None:
    """One optimizer may step inside another's step, or call its closure many times."""
    global _unguarded_after
    is_first = threading.get_ident() not in _updating
    if enabled:
        if is_first and isinstance(optimizer, live.classes(live.ZERO)):
            _meet_other_partitions(optimizer)
        _await_collectives()
    else:
        _unguarded_after = nccl_queue.newest()
    if is_first:
        step_stop.begin_step(optimizer)
        _updating[threading.get_ident()] = id(optimizer)
    if enabled:
        execute.postpone_interrupts(_is_updating)


def _meet_other_partitions(zero: Any) -> None:
    """ZeRO updates a rank's part before it communicates, and no other rank could redo that."""
    with suppress(TorchIncompatible):
        if torch_private.zero_steps_together(zero):
            device = zero.param_groups[0]["params"][0].device
            dist.all_reduce(torch.zeros(1, device=device), group=zero.process_group)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if _updating.get(threading.get_ident()) == id(optimizer) and _steps_on_stack() < 2:
        trail.latest.record_of(optimizer).unfinished = False
        del _updating[threading.get_ident()]
        step_stop.end_step()
        execute.resume_interrupts()


def _await_collectives(kernel: Kernel | None = None) -> None:
    global _was_cut
    is_aborted = nccl_queue.watch_for_abort()
    if nccl_queue.may_be_open() and not torch.cuda.is_current_stream_capturing():
        stream = torch.cuda.current_stream(context().device.index)
        # If the stream gets here first, what is still open is nothing that the step depends on.
        here, began = streams.mark(stream), time.monotonic()
        with nccl_queue.waiting(HostWait(streams.clock_of(stream.stream_id), certain=True)):
            while not nccl_queue.is_in_doubt():
                nccl_queue.refresh()
                is_open = nccl_queue.is_open(kernel) if kernel else not here.query()
                if not (is_open and nccl_queue.may_be_open()):
                    break
                waited = time.monotonic() - began
                time.sleep(min(_SHORTEST_PAUSE_S + waited / 1000, _LONGEST_PAUSE_S))
    if nccl_queue.is_in_doubt() or is_aborted():  # last, because an abort also makes them finish
        _was_cut |= _is_updating()
        raise CommAborted("The optimizer step was not run: a collective before it did not finish.")
