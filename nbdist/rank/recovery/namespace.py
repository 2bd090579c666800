"""Takes the user's variables apart and binds them again, with what nbdist knows about them."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.identity import context
from nbdist.rank.c10d import counters, nccl_queue, torch_private
from nbdist.rank.image import ambient
from nbdist.rank.image import capture as capturing
from nbdist.rank.image import rebuild as rebuilding
from nbdist.rank.image.image import Image
from nbdist.rank.image.taker import Rules
from nbdist.rank.recovery import gradients, history, torn, variables
from nbdist.rank.shell import interpreter, output
from nbdist.rank.summaries import sharing
from nbdist.transfer.cell_objects import Deferred


def at_start() -> dict[str, Any]:
    who = context()
    numbers = {"rank": who.rank, "local_rank": who.local_rank, "world_size": who.world_size}
    modules = {"torch": torch, "dist": dist, "nbdist": sys.modules["nbdist"]}
    return {**modules, "device": who.device, **numbers}


def users() -> dict[str, Any]:
    """Without IPython's, and those that still are as the rank was given them."""
    shell, given = interpreter.current(), at_start()

    def is_users(name: str, value: Any) -> bool:
        if name in given:
            return type(value) is not type(given[name]) or value != given[name]
        is_hidden = name in shell.user_ns_hidden and shell.user_ns_hidden[name] is value
        if name.startswith("__") and not name.endswith("__"):  # torch.compile makes many such
            return name in "".join(linecache.getlines(shell.origins.get(name, "")))
        return not (is_hidden or name == "_" or name.startswith("__"))

    return {name: value for name, value in list(shell.user_ns.items()) if is_users(name, value)}


def names() -> frozenset[str]:
    return frozenset(users())


def origins() -> dict[str, str]:
    return dict(interpreter.current().origins)


def capture(names: Sequence[str] = ()) -> capturing.Captured:
    """All of the user's variables, or those of the named ones that this rank has."""
    every = interpreter.current().user_ns
    values = {name: every[name] for name in names if name in every} if names else users()
    if gradients.is_training_in_background():
        output.warn("A thread is training, so its model may be kept in the middle of a step.")
    await_gpu()
    rules = Rules(torn.refusal, gradients.stale_ids(), _steps_of)
    state = ambient.read()
    try:
        return capturing.capture(values, rules, origins())
    finally:
        ambient.restore(state)  # an object may draw numbers as it is pickled


def _steps_of(value: Any) -> Deferred | None:
    if not isinstance(value, torch.optim.Optimizer):
        return None
    steps = history.steps_of(value)
    return Deferred(note_steps, value, steps.total, steps.distrusted)


def note_steps(optimizer: Any, total: int, distrusted: bool) -> None:
    """Saves hold this name."""
    history.adopt_steps(optimizer, history.Steps(total, distrusted=distrusted))


def rebuild(
    image: Image,
    storages: Mapping[int, Any],
    names: Collection[str],
    held: Sequence[Any] | None = None,
) -> rebuilding.Rebuilt:
    """Binds no name."""
    rebuilt = rebuilding.rebuild(image, storages, names, held)
    interpreter.current().origins.update(rebuilt.origins)
    await_gpu()
    return rebuilt


def assign(values: Mapping[str, Any]) -> None:
    interpreter.current().user_ns.update(values)


def await_gpu() -> None:
    """On all of its streams."""
    if context().device.type == "cuda":
        torch.cuda.synchronize(context().device)


def has_open_calls() -> bool:
    """Whether a collective or a receive may yet write into a tensor."""
    nccl_queue.refresh()
    transfers = (each() for each in list(counters.tracked.values()) if not each.cancelled)
    return not nccl_queue.is_empty() or any(e and not e.is_completed() for e in transfers)


def unsettled_ddp_models() -> dict[str, tuple[int, ...]]:
    """With their members, those that will sort their buckets anew at their second step."""
    return {
        name: sharing.members_of(model.process_group)
        for name, model in variables.named_models().items()
        if isinstance(model, DistributedDataParallel)
        and torch_private.ddp_may_rebuild(model)
        and model.process_group in torch_private.groups()
        and not torch_private.ddp_is_mid_step(model)
    }


def settle_ddp_models(models: Sequence[tuple[str, tuple[int, ...]]]) -> None:
    """Sort them now, since the order that the first step has noted cannot be read."""
    named = variables.named_models()
    for name, members in models:
        if context().rank in members:
            torch_private.ddp_rebuild(named[name])
