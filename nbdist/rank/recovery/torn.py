"""Makes a model raise while its parts are on different steps, since its results would be wrong.

Its forward pass raises until its weights are mended, and its optimizer until the state is too.
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from nbdist.errors import Error
from nbdist.identity import context
from nbdist.protocol.recovery import TornModel
from nbdist.protocol.snapshots import GO_BACK
from nbdist.protocol.standing import TORN, Standing
from nbdist.rank.c10d import torch_private
from nbdist.rank.recovery import agreement, gradients, live, standings, stepped, trail
from nbdist.rank.recovery.tear import Tear, has_gradients, names_of
from nbdist.rank.summaries.kinds import parameters_of

_TORN = (
    "{name} cannot be used: a failed cell has left the ranks' parts on different steps, or half "
    "updated.\nDo what that cell's message says, load a checkpoint into the model, its optimizer "
    "and its scheduler, or build them again. If this cell has done so, train in the next. With a "
    f"snapshot or a save, {GO_BACK}."
)
_AS_LEFT = "The optimizer's state is as that cell left it."
_NOT_BEHIND = (
    "{name} has taken as many steps on this rank as on the others, and one more here would set "
    "them apart.\nLeave it out of the rest of the step."
)
_GONE = (
    "{name} cannot be used: the gradients of the step that this rank has missed are gone.\n"
    f"Load a checkpoint, build it again, or {GO_BACK}."
)


class _Hook:
    """A copy or a file of the model gets a function that does nothing, and needs no nbdist."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @torch_private.never_compiled
    def __call__(self, *args: object) -> None:
        self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (logging.getLogger().log, logging.NOTSET)


_tears: dict[str, Tear] = {}
_condemned: list[Tear] = []


def any_marked() -> bool:
    return bool(_tears)


def is_marked(module: object) -> bool:
    return any(module in tear.modules for tear in _tears.values())


def refusal(value: object) -> str:
    """What a model or an optimizer is, if a copy of it would be wrong and would not raise."""
    for tear in (*_tears.values(), *_condemned):
        if value in tear.optimizers or (value in tear.modules and not tear.is_whole):
            return TORN
    return ""


def tears_of(optimizer: Optimizer) -> dict[str, Tear]:
    return {key: tear for key, tear in _tears.items() if optimizer in tear.optimizers}


def mark(models: Iterable[TornModel], operation: int) -> None:
    """Inside `live.looking`."""
    for model in (each for each in models if context().rank in each.ranks):
        part = standings.part_of(model.key, trail.of(operation), model.optimizers)
        if not part.parameters:
            continue
        modules = standings.modules_with(part.parameters)
        schedulers = standings.schedulers_of(part.optimizers)
        held = list(map(parameters_of, part.optimizers)) or [part.parameters]
        owned = ((e, *pair) for e in modules for pair in e.named_parameters(recurse=False))
        places = {id(each): (weakref.ref(module), name) for module, name, each in owned}
        tear = Tear(
            _TORN,
            weakref.WeakSet(modules),
            weakref.WeakSet(part.optimizers),
            Standing(model.parts, model.ranks, part.steps, cut=part.cut, late=len(part.late)),
            [[places[id(e)] for e in each if id(e) in places] for each in held],
            late=weakref.WeakSet(part.late),
            schedulers=weakref.WeakSet(schedulers),
            had_schedulers=bool(schedulers),
            holders=model.ranks,
        )
        is_certain = model.parts == "stages" or len(part.optimizers) == 1
        if context().rank in model.may_step and is_certain and names_of(part.optimizers):
            tear.owed.update(filter(has_gradients, part.late or part.optimizers))
            tear.may_finish = bool(tear.owed)
        tear.as_left = tear.checksums()
        _tears[f"{model.key} {model.ranks} {operation}"] = _install(tear)


def condemn(value: Any, reason: str) -> tuple[str, ...]:
    """For good, a model or a schedule that could not be reset. Gives its names."""
    modules = [value]
    if not isinstance(value, Module):
        modules = [stage.submod for stage in torch_private.stages_of(value)]
    message = f"{{name}} cannot be used: {reason}.\nBuild it again."
    _condemned.append(tear := _install(Tear(message, weakref.WeakSet(modules))))
    return tear.names() or (f"your {type(value).__name__}",)


def review() -> dict[str, Standing]:
    """How the torn models stand now."""
    for key in [key for key, tear in _tears.items() if not (tear.modules or tear.optimizers)]:
        _tears.pop(key).hooks.close()
    if not _tears:
        return {}
    with live.looking():
        return {key: tear.report() for key, tear in _tears.items()}


def lift(still_torn: Mapping[str, tuple[int, ...]], with_whole_weights: Collection[str]) -> None:
    """`still_torn` has the ranks that hold each."""
    for key in _tears.keys() - still_torn.keys():
        _tears.pop(key).hooks.close()
    for key, tear in _tears.items():
        tear.holders = still_torn[key]
        tear.is_whole = key in with_whole_weights
        its = tear.standing
        if its.rewritten and its.parts == "replicas" and its.spread and not tear.is_whole:
            # The head has compared them: what was written has not made them equal.
            tear.standing, tear.loaded = replace(its, rewritten=False, cut=False), set()
            with live.looking():
                tear.as_left = tear.checksums()


@contextmanager
def mending_nothing(optimizer: Optimizer) -> Iterator[None]:
    """Around a change of its state that is no cure."""
    tears = tears_of(optimizer).values()
    for tear in tears:
        tear.look()
    try:
        yield
    finally:
        for tear in tears:
            tear.as_left = tear.as_left and tear.checksums()


def check_step(optimizer: Optimizer) -> None:
    if any(each.may_finish for each in _tears.values()) and not _is_owed(optimizer):
        if all(each.grad is None for each in parameters_of(optimizer)):
            return  # its weights are frozen, so the step does nothing
        is_shared = stepped.kind_of(optimizer).startswith("joint")
        if is_shared and gradients.stale_of(optimizer) and not tears_of(optimizer):
            raise Error(_NOT_BEHIND.format(name=(*names_of([optimizer]), "This optimizer")[0]))
    for key, tear in tears_of(optimizer).items():
        with live.looking():
            own = tear.report()
        if optimizer in tear.owed:
            if not has_gradients(optimizer):
                raise tear.error(_GONE)
            tear.note_owed_step(optimizer)
            continue
        meeting = f"{key}/{trail.latest.operation}"
        refusal = "" if own.renewed or own.partly_renewed else _AS_LEFT
        if objection := agreement.objection(meeting, tear.holders, own, refusal):
            raise tear.error(f"{tear.message}\n{objection}", of=[optimizer] * tear.is_whole)
        _tears.pop(key).hooks.close()


def _is_owed(optimizer: Optimizer) -> bool:
    return any(optimizer in tear.owed for tear in _tears.values())


def _check_forward(module: Module, *_: object) -> None:
    for tear in (each for each in _condemned if module in each.modules):
        raise tear.error()
    for tear in (each for each in _tears.values() if module in each.modules):
        if not (tear.is_whole or tear.standing.rewritten or tear.look().rewritten):
            raise tear.error()


def _begin_load(module: Module, given: Mapping[str, Any], prefix: str, *args: Any) -> None:
    *_, missing, _, errors = args
    for tear in (each for each in _tears.values() if module in each.modules):
        tear.load_problems = missing, errors
        for name, weight in module.named_parameters(recurse=False):
            if getattr(given.get(prefix + name), "shape", None) == weight.shape:
                tear.loaded.add(id(weight))


def _note_load(owner: Module | Optimizer, *_: object) -> None:
    """torch calls this for a load that fails too. Only here are FSDP1's own weights back."""
    for tear in _tears.values():
        if owner in tear.modules and not any(tear.load_problems):
            tear.loaded.update(map(id, parameters_of(owner)))
        elif isinstance(owner, Optimizer) and owner in tear.optimizers:
            tear.reloaded.add(owner)
            tear.owed.clear()


def note_filled(owner: Module | Optimizer) -> None:
    """All of it has been written in place, perhaps with the values that it had."""
    for tear in _tears.values():
        tear.load_problems = ()
    _note_load(owner)


def _install(tear: Tear) -> Tear:
    keep = tear.hooks.enter_context
    for module in tear.modules:
        keep(module.register_forward_pre_hook(_Hook(_check_forward), prepend=True))
        keep(module.register_load_state_dict_pre_hook(_Hook(_begin_load)))
    owners: list[Any] = [*tear.modules, *tear.optimizers]
    for owner in owners:
        keep(owner.register_load_state_dict_post_hook(_Hook(_note_load)))
    return tear
