"""Keeps the gradients of a failed step out of the next one.

Those of a pass that was cut are dropped at once. Whole ones stay until the next backward pass, so
that the user can look at them or finish the step.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.amp import GradScaler
from torch.utils.weak import WeakIdKeyDictionary

from nbdist.rank import call_stack, signals
from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.recovery import live, loops, trail, variables
from nbdist.rank.summaries.kinds import parameters_of

sees_backward = False

# Nothing here refers to a tensor, even weakly: `Module.to` could not swap it then.
_before: Any = WeakIdKeyDictionary()  # by storage, the gradients before the cell's first pass
_stale: list[weakref.ref[Any]] = []  # models and optimizers
_stale_scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # that have run a backward pass


def around_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    cell = trail.latest
    if _stale:
        _drop_stale()
    if not cell.passes:
        try:
            _note_gradients()
        except Exception as error:  # the user's pass must not fail for the sake of our notes
            if signals.is_from_handler(error):
                raise
    cell.passes += 1
    if threading.get_ident() == threading.main_thread().ident:
        cell.backward_site = loops.site_of(trail.frames())
    else:
        _threads.add(threading.current_thread())
    cell.backward_failed = cell.is_between_steps = False
    try:
        return run(*args, **kwargs)
    except BaseException:
        cell.backward_failed = True
        raise


def is_training_in_background() -> bool:
    """Such a thread's models are always in the middle of a step, and no cell has failed them."""
    alive = {each.ident for each in list(_threads) if each.is_alive()}
    tops = (top for thread, top in call_stack.top_frames().items() if thread in alive)
    return any(map(trail.frames, tops))


def ran_backward(cell: trail.Trail) -> bool:
    return not cell.is_between_steps and (bool(cell.passes) or not sees_backward)


def touched(cell: trail.Trail) -> frozenset[str]:
    """The keys of the models and optimizers whose gradients the cell has made or used."""
    if cell.is_between_steps or not (ran_backward(cell) or cell.stepped):
        return frozenset()
    stepped = {id(each) for one in cell.by_optimizer for each in parameters_of(one)}
    holders = ((key, _held_by(owner)) for key, owner in _owners_by_key())
    return frozenset(
        key for key, held in holders if were_made(held, cell) or stepped & set(map(id, held))
    )


def were_made(parameters: Iterable[torch.Tensor], cell: trail.Trail) -> bool:
    """Whether the cell has made or added to the gradient of any."""
    found = (each for each in map(_gradient, parameters) if each is not None)
    return ran_backward(cell) and any(map(_has_changed, found))


def drop(keys: Collection[str], of_optimizers: bool, at_once: bool, modules: list[Any]) -> bool:
    """Those of the keys and modules, and with `of_optimizers` all that one holds. False if none."""
    held = [owner for key, owner in _owners_by_key() if key in keys] + modules
    held += live.optimizers() if of_optimizers else ()
    stale = [e for e in held if any(_gradient(each) is not None for each in _held_by(e))]
    if at_once:
        _clear_all(stale)
    else:
        _stale.extend(map(weakref.ref, stale))
    if held:
        _stale_scalers.update(live.instances(GradScaler))
    if not _stale:
        _drop_stale()
    for accelerator in live.instances("accelerate.Accelerator") if held else ():
        accelerator.step = 0  # the microbatches that it has counted towards the next step
    return bool(stale)


def stale_of(optimizer: Any) -> list[torch.Tensor]:
    """Its parameters that have a failed cell's gradients, though it may have been made since."""
    stale = stale_ids()
    return [e for e in parameters_of(optimizer) if id(e) in stale and e.grad is not None]


def stale_ids() -> set[int]:
    """Of the parameters whose gradients the next backward pass will drop."""
    return {id(each) for owner in _stale_owners() for each in _held_by(owner)}


def _stale_owners() -> list[Any]:
    return [owner for each in _stale if (owner := each()) is not None]


def _drop_stale() -> None:
    owners = _stale_owners()
    _stale.clear()
    _clear_all(owners)
    while _stale_scalers:
        with suppress(TorchIncompatible):
            torch_private.scaler_abandon_step(_stale_scalers.pop())


def _clear_all(owners: Iterable[Any]) -> None:
    for parameter in (each for owner in owners for each in _held_by(owner) if each.is_leaf):
        _clear(parameter)


def _clear(parameter: torch.Tensor) -> None:
    """A gradient that the user has laid in a flat buffer must stay there, to be reduced with it."""
    gradient = parameter.grad
    is_torchs = parameter in counters.replicated or torch_private.is_fsdp1s(parameter)
    if gradient is not None and not is_torchs and torch_private.is_part_of_a_buffer(gradient):
        gradient.detach().zero_()
    else:
        parameter.grad = None


def _note_gradients() -> None:
    _before.clear()
    for owner in variables.named_models().values():
        for gradient in map(_gradient, parameters_of(owner)):
            if gradient is not None:
                storage, mark = _mark(gradient)
                _before.setdefault(storage, set()).add(mark)


def _has_changed(gradient: torch.Tensor) -> bool:
    with suppress(TorchIncompatible, RuntimeError):  # a sparse one has no storage
        storage, mark = _mark(gradient)
        return mark not in _before.get(storage, ())
    return True


def _mark(gradient: torch.Tensor) -> tuple[object, tuple[int, int]]:
    local = torch_private.local(gradient)
    return local.untyped_storage(), (
        int(local.storage_offset()),
        torch_private.times_written(local),
    )


def _gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    return parameter.grad if parameter.is_leaf else None


def _held_by(owner: Any) -> list[torch.Tensor]:
    """Also while FSDP has put gathered parameters in their place."""
    held = parameters_of(owner)
    with suppress(TorchIncompatible):
        if isinstance(owner, live.classes(live.FSDP2)):
            return torch_private.fsdp_shards(owner)
        if isinstance(owner, live.classes(live.FSDP1)):
            return [*held, *torch_private.fsdp1_flat_parameters(owner)]
    return held


def _owners_by_key() -> Iterator[tuple[str, Any]]:
    """A key means the same on every rank."""
    names = {id(value): name for name, value in variables.named_models().items()}
    for owner in {id(each): each for each in _owners()}.values():
        yield names.get(id(owner), f"{type(owner).__name__}/{len(_held_by(owner))}"), owner


def _owners() -> Iterable[Any]:
    named = variables.named_models().values()
    yield from (each for each in named if isinstance(each, torch.nn.Module))
    yield from live.optimizers()
    yield from list(counters.ddp_models)
    yield from (*live.instances(live.FSDP2), *live.fsdp1_wrappers())
    with suppress(TorchIncompatible):
        yield from (stage.submod for stage in live.stages())
