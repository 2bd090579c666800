"""Puts DDP and FSDP2 models back in order after a failed step, and fingerprints replicas."""

from __future__ import annotations

import gc
import itertools
import sys
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, DistributedSampler

from nbdist.protocol.recovery import Replica, Survey
from nbdist.rank.c10d import counters, torch_private
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.rank.recovery import safe_steps
from nbdist.rank.shell import interpreter

_CHUNK = 2**22  # elements summed at a time, so that a checksum needs little memory
_WIDEST_SEARCH = 64  # entries of a list, a dict or an object that are looked at for models
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def survey() -> Survey:
    buckets: dict[str, Any] = {}
    progress: dict[str, Any] = {}
    if any(len(models) > 1 for models in _ddp_models().values()):
        gc.collect()  # or a deleted twin would count on some ranks and not on others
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
    accumulating = False
    with suppress(TorchIncompatible):  # `reset` will say so
        accumulating = any(map(torch_private.fsdp_is_accumulating, torch_private.fsdp_roots()))
    return Survey(buckets, progress, tuple(_replicas()), accumulating)


def reset(
    abandon: Collection[str], start_over: Collection[str], mid_step: bool, healed: bool
) -> str:
    """Reset the DDP models with these keys, and FSDP2's. If it cannot, says why."""
    try:
        for key, models in _ddp_models().items():
            for model in models:
                if key in start_over:
                    torch_private.ddp_start_over(model)
                elif key in abandon:
                    torch_private.ddp_abandon_step(model)
        # Between steps it is a precaution, which torch 2.9 can do without.
        with suppress(*(() if mid_step else (TorchIncompatible,))):
            for root in torch_private.fsdp_roots() if mid_step or healed else ():
                torch_private.fsdp_abandon_step(root)
    except TorchIncompatible as error:
        return str(error)
    return ""


def tied_to_groups() -> list[str]:
    """The variables that are of no use in a world of another size."""
    kinds = (DistributedDataParallel, dist.ProcessGroup, DeviceMesh, DistributedSampler)

    def is_tied(value: Any) -> bool:
        if issubclass(type(value), kinds) or is_sharded(value):
            return True
        if issubclass(type(value), DataLoader):
            return is_tied(value.sampler)
        is_model = issubclass(type(value), (torch.nn.Module, torch.optim.Optimizer))
        return is_model and any(map(is_sharded, parameters_of(value)))

    return [name for name, value in _variables() if is_tied(value)]


def _variables() -> list[tuple[str, Any]]:
    return [each for each in interpreter.current().user_ns.items() if not each[0].startswith("_")]


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and issubclass(type(tensor), module.DTensor)


def _ddp_models() -> dict[str, list[Any]]:
    live = torch_private.groups()
    models = defaultdict(list)
    for model in list(counters.ddp_models):
        if (group := model.process_group) in live:
            shapes = [tuple(parameter.shape) for parameter in model.parameters()]
            outline = repr((torch_private.members(group), shapes))
            models[f"{group.group_name}/{zlib.crc32(outline.encode())}"].append(model)
    return models


def _replicas() -> Iterator[Replica]:
    named = _named()
    replicated = {id(parameter): members for parameter, members in counters.replicated.items()}
    trained = {
        id(parameter): value
        for value in named.values()
        if isinstance(value, torch.optim.Optimizer)
        for parameter in parameters_of(value)
    }
    covered: set[int] = set()
    # Wrappers first, so that the modules inside them are not named again.
    for name, value in sorted(named.items(), key=lambda each: _order(each[1])):
        parameters = parameters_of(value)
        ids = set(map(id, parameters))
        settings: object = None
        if isinstance(value, LRScheduler):
            if not ids or not ids <= covered:
                continue
            tensors, settings = [], getattr(value, "last_epoch", None)
        elif isinstance(value, torch.optim.Optimizer):
            settings = [float(group.get("lr") or 0) for group in value.param_groups]
            if not ids or not ids <= covered or hasattr(value, "consolidate_state_dict"):
                continue
            states = (value.state.get(parameter, {}).values() for parameter in parameters)
            tensors = [each for state in states for each in state if torch.is_tensor(each)]
        elif ids <= covered or not ids & (trained.keys() | replicated.keys()):
            continue
        else:
            covered |= ids
            tensors = parameters
        members = replicated.get(id(parameters[0]), ())
        kind = (
            "sharded" if any(map(is_sharded, parameters)) else "replicated" if members else "plain"
        )
        # On a GPU, an optimizer's writes to a DTensor are not counted by the tensor.
        optimizers = dict.fromkeys(trained[id(each)] for each in parameters if id(each) in trained)
        steps = map(safe_steps.steps_taken, optimizers)
        updates = hash((*map(torch_private.times_written, parameters), *steps))
        values = zlib.crc32(repr((settings, kind == "sharded" or _checksum(tensors))).encode())
        yield Replica(name, kind, members, values, updates)


def _order(value: object) -> tuple[bool, bool, int]:
    is_optimizer = not isinstance(value, torch.nn.Module)
    return is_optimizer, not isinstance(value, DistributedDataParallel), -len(parameters_of(value))


def parameters_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, LRScheduler):
        value = value.optimizer
    if isinstance(value, torch.optim.Optimizer):
        return [parameter for group in value.param_groups for parameter in group["params"]]
    ignored = value.parameters_to_ignore if isinstance(value, DistributedDataParallel) else ()
    named = value.named_parameters()
    return [each for name, each in named if name.removeprefix("module.") not in ignored]


def _named() -> dict[str, Any]:
    """The modules and optimizers that a variable is or directly holds, by an expression."""
    kinds = (torch.nn.Module, torch.optim.Optimizer, LRScheduler)
    variables = _variables()
    held = (
        pair
        for name, value in variables
        if not issubclass(type(value), kinds)
        for pair in _held(name, value)
    )
    found: dict[int, tuple[str, Any]] = {}
    for name, value in itertools.chain(variables, held):
        if issubclass(type(value), kinds):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def _held(name: str, value: Any) -> Iterable[tuple[str, Any]]:
    if type(value) in (list, tuple):
        return ((f"{name}[{i}]", each) for i, each in enumerate(value[:_WIDEST_SEARCH]))
    if type(value) is dict:
        entries = itertools.islice(value.items(), _WIDEST_SEARCH)
        return [
            (f"{name}[{k!r}]", each) for k, each in entries if type(k) is str and k.isidentifier()
        ]
    if issubclass(type(value), (type, type(sys))):
        return ()
    try:
        attributes = object.__getattribute__(value, "__dict__")  # runs none of the user's code
    except AttributeError:
        return ()
    pairs = itertools.islice(attributes.items(), 4 * _WIDEST_SEARCH)
    return [(f"{name}.{attribute}", each) for attribute, each in pairs]


def _checksum(tensors: Iterable[torch.Tensor]) -> int:
    sums = []
    for tensor in tensors:
        integers = _INTEGERS.get(tensor.element_size())
        plain = (
            type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        )
        if integers and plain and not tensor.is_meta:
            bits = tensor.detach().reshape(-1).view(integers)
            sums += [int(chunk.sum()) for chunk in bits.split(_CHUNK)]
    return hash(tuple(sums))
