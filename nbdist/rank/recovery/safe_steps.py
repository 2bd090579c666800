"""--safe-steps: an optimizer step is applied whole, on good gradients, or not at all.

An abort lets the kernels behind it run, and none can be taken out of the queue. So a step's are
not queued until the collectives before them have finished. The host waits for nothing else.
"""

from __future__ import annotations

import gc
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, wraps
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nbdist.errors import CommAborted
from nbdist.identity import context
from nbdist.protocol.recovery import StepFate
from nbdist.rank import call_stack, execute
from nbdist.rank.c10d import nccl_hooks, nccl_queue, streams, torch_private
from nbdist.rank.c10d.nccl_queue import HostWait, Kernel
from nbdist.rank.incompatible import TorchIncompatible

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.00002, 0.002
_HOOK_CALLER = Optimizer.profile_hook_step.__code__.co_filename

enabled = True  # as the last cell had it

_updating: dict[int, int] = {}  # by thread, the id of the optimizer that is changing weights
_steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_was_cut = False
_unguarded_after = -1  # the newest kernel that was unfinished at a step without the guard


@contextmanager
def guarding(on: bool) -> Iterator[None]:
    """The hook around every cell."""
    global enabled, _was_cut, _unguarded_after
    enabled, _was_cut, _unguarded_after = on, False, -1
    _install()
    try:
        yield
    finally:
        _updating.pop(threading.get_ident(), None)


def _after_collective(kernel: Kernel | None) -> None:
    """Some optimizers communicate in their step. No stream waits for `kernel` yet."""
    if _is_updating():
        _await_collectives(kernel)


def fate(first_aborted: int) -> StepFate:
    if _was_cut:
        return StepFate.CUT
    return StepFate.RAN if _unguarded_after >= first_aborted else StepFate.NONE_RAN


def steps_taken(optimizer: Optimizer) -> float:
    """By the optimizer's own count if it has one, since a checkpoint sets that too."""
    state: dict[str, Any] = next(iter(optimizer.state.values()), {})
    own = state.get("step")
    return _steps.get(optimizer, 0) if own is None else float(own)


def drop_gradients() -> bool:
    """So that no later step runs on those of a failed one. False if there were none."""
    if not enabled:
        return False
    found = [each for each in gc.get_objects() if issubclass(type(each), (Optimizer, GradScaler))]
    for scaler in (each for each in found if isinstance(each, GradScaler)):
        with suppress(TorchIncompatible):
            torch_private.scaler_abandon_step(scaler)
    groups = (group for each in found for group in getattr(each, "param_groups", ()))
    parameters = [each for group in groups for each in group["params"] if each.grad is not None]
    for parameter in parameters:
        parameter.grad = None
    return bool(parameters)


@cache
def _install() -> None:
    nccl_hooks.after_collective = _after_collective
    register_optimizer_step_pre_hook(torch_private.never_compiled(_before_step))
    register_optimizer_step_post_hook(torch_private.never_compiled(_after_step))


def _is_updating() -> bool:
    """No hook runs after a step that has raised, so the stack has the last word."""
    return threading.get_ident() in _updating and _steps_on_stack() > 0


def _steps_on_stack() -> int:
    codes = (frame.f_code for frame in call_stack.outwards(sys._getframe()))
    return sum("wrapper" in code.co_name and code.co_filename == _HOOK_CALLER for code in codes)


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if _steps_on_stack() < 2:
        _updating.pop(threading.get_ident(), None)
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
    global _unguarded_after
    if not enabled:
        _unguarded_after = nccl_queue.newest()
        return
    _await_collectives()
    _updating.setdefault(threading.get_ident(), id(optimizer))
    execute.postpone_interrupts(_is_updating)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    _steps[optimizer] = _steps.get(optimizer, 0) + 1
    if _updating.get(threading.get_ident()) == id(optimizer):
        del _updating[threading.get_ident()]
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
