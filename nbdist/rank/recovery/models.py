"""Puts DDP and FSDP models and pipeline schedules back in order after a failed step."""

from __future__ import annotations

import gc
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from nbdist.identity import context
from nbdist.protocol.recovery import Reset, ResetDone, Survey
from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.recovery import blank_state, gradients, live, standings, torn, trail
from nbdist.rank.summaries import sharing


def survey(operation: int, healed: bool) -> Survey:
    cell = trail.of(operation)
    if gradients.is_training_in_background() and not (healed or cell.backward_site):
        return Survey(in_background=True)
    gc.collect()  # or a deleted twin would count on some ranks and not on others
    buckets: dict[str, Any] = {}
    progress: dict[str, Any] = {}
    for key, models in _ddp_models().items():
        try:
            steps = [torch_private.ddp_progress(model) for model in models]
            busy = any(map(torch_private.ddp_is_mid_step, models))
            progress[key] = None if busy else sorted(map(repr, steps))
            # A static graph's first steps record it, and cannot be taken up half way.
            learning = any(m.static_graph and not s[0] for m, s in zip(models, steps, strict=True))
            buckets[key] = None if learning else sorted(map(torch_private.ddp_buckets, models))
        except (TorchIncompatible, KeyError, RuntimeError):
            buckets[key] = progress[key] = None

    phases, switching = defaultdict(list), set[str]()
    mid_step = accumulating = False
    with live.looking():
        try:
            for key, (busy, phase) in _phases(healed):
                phases[key].append(repr(phase))
                mid_step |= busy
            schedules = live.instances(*live.SCHEDULES) if healed else ()
            switching.update(map(_key_of_size, filter(torch_private.is_switching_mode, schedules)))
            accumulating = any(map(torch_private.fsdp_is_accumulating, _fsdp2_roots()))
        except TorchIncompatible:  # a reset is tried, and what cannot have one is named
            mid_step = bool(cell.passes) or healed
        return Survey(
            False,
            buckets,
            progress,
            # After a heal each one counts, or a twin in the same phase would hide one that differs.
            {key: sorted(each if healed else set(each)) for key, each in phases.items()}
            | dict.fromkeys(switching),
            mid_step,
            accumulating,
            gradients.ran_backward(cell),
            cell.backward_failed,
            gradients.touched(cell),
            standings.of_cell(cell),
            standings.left_behind(cell),
        )


def reset(plan: Reset, operation: int) -> ResetDone:
    """What cannot be reset is made to raise."""
    lost: dict[str, list[str]] = defaultdict(list)

    def attempt(model: Any, function: Callable[..., None], *args: Any) -> None:
        try:
            function(model, *args)
        except Exception as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            lost[reason] += torn.condemn(model, reason)

    relearning: list[Any] = []
    with live.looking():
        for key, models in _ddp_models().items():
            for model in models:
                if plan.abandon_all:  # a loop that switches it by hand has not done so again
                    model.require_backward_grad_sync = True
                if key in plan.start_over:
                    attempt(model, torch_private.ddp_start_over)
                elif key in plan.abandon:
                    attempt(model, torch_private.ddp_abandon_step)
        for each in live.instances(*live.SCHEDULES) if plan.abandon_all else ():
            attempt(each, _abandon_schedule, plan, relearning)
        for each in live.fsdp1_wrappers() if plan.abandon_all else ():
            attempt(each, _abandon_fsdp1, plan)
        for each in live.instances(live.FSDP2) if plan.ends_accumulation else ():
            attempt(each, _abandon_fsdp2, plan)
        torn.mark(plan.torn, operation)
        at_once = context().rank not in plan.keep_gradients
        had = gradients.drop(plan.touched, plan.all_gradients, at_once, relearning)
    if plan.torn or (had and not at_once):
        with suppress(TorchIncompatible, ImportError, OSError):  # it may have no descriptor left
            blank_state.install()
    return ResetDone(had, {reason: tuple(names) for reason, names in lost.items()})


def _abandon_schedule(schedule: Any, plan: Reset, relearning: list[Any]) -> None:
    """Adds to `relearning` the modules whose gradients torch will drop as it learns the shapes."""
    start_over = not plan.start_over.isdisjoint([_key(schedule), _key_of_size(schedule)])
    torch_private.schedule_abandon_step(schedule, start_over)
    for stage in torch_private.stages_of(schedule) if start_over else ():
        relearning += [e for e in stage.submod.modules() if isinstance(e, live.classes(live.FSDP2))]


def _abandon_fsdp1(module: Any, plan: Reset) -> None:
    if torch_private.fsdp1_is_root(module):
        _, (_, *under_way) = torch_private.fsdp1_phase(module)
        if any(under_way) or _key(module) in plan.start_over:
            torch_private.fsdp1_start_over(module)


def _abandon_fsdp2(module: Any, plan: Reset) -> None:
    # If the cell has not trained, this is a precaution, and its failure costs no model.
    with suppress(*() if plan.abandon_all else [TorchIncompatible]):
        if torch_private.fsdp_is_root(module):
            if plan.abandon_all or torch_private.fsdp_is_accumulating(module):
                torch_private.fsdp_abandon_step(module)
            _resume_reducing(module)


def _resume_reducing(root: Any) -> None:
    """A loop that was cut has not switched these back on. With them off, nothing is trained."""
    if torch_private.fsdp_holds_back(root):
        root.set_requires_gradient_sync(True)
        root.set_reshard_after_backward(True)
        root.set_is_last_backward(True)


def _phases(healed: bool) -> Iterator[tuple[str, torch_private.StepPhase]]:
    for root in _fsdp2_roots():
        yield _key(root), torch_private.fsdp_phase(root)
    for root in filter(torch_private.fsdp1_is_root, live.fsdp1_wrappers()):
        yield _key(root), torch_private.fsdp1_phase(root)
    for schedule in live.instances(*live.SCHEDULES):
        yield (_key_of_size if healed else _key)(schedule), torch_private.schedule_phase(schedule)


def _key(value: Any) -> str:
    if isinstance(value, torch.nn.Module):
        return f"{type(value).__name__}/{len(list(value.modules()))}"
    return f"schedule/{_ranks_of(value)}"


def _key_of_size(schedule: Any) -> str:
    """Pipelines of one size may share stages by FSDP, DDP or DTensors, and so hang together."""
    return f"schedules/{len(_ranks_of(schedule))}"


def _ranks_of(schedule: Any) -> tuple[int, ...]:
    return sharing.members_of(torch_private.stages_of(schedule)[0].group)


def _fsdp2_roots() -> Iterator[Any]:
    return filter(torch_private.fsdp_is_root, live.instances(live.FSDP2))


def _ddp_models() -> dict[str, list[Any]]:
    groups = torch_private.groups()
    models = defaultdict(list)
    for model in list(counters.ddp_models):
        if (group := model.process_group) in groups:
            shapes = [tuple(parameter.shape) for parameter in model.parameters()]
            outline = repr((torch_private.members(group), shapes))
            models[f"{group.group_name}/{zlib.crc32(outline.encode())}"].append(model)
    return models
