"""Walks a value, and lists what it holds. It reads no tensor, and runs no hook of a model."""

from __future__ import annotations

import dataclasses
import itertools
import sys
from argparse import Namespace
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Mapping, MappingView
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.amp import GradScaler
from torch.nn import DataParallel, Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nbdist.errors import ClusterError
from nbdist.rank.c10d import torch_private
from nbdist.rank.summaries import sharing, summary
from nbdist.rank.summaries.kinds import inner, is_a, is_sharded, is_zero, parameters_of
from nbdist.rank.summaries.replicas import Replicas
from nbdist.rank.summaries.sharing import Share

MOST = 200_000
_DEEPEST = 100
_FSDP = "torch.distributed.fsdp"
_WRAPPED = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


class TooManyEntries(ClusterError):
    pass


class ValueEntry(NamedTuple):
    path: str
    value: Any
    role: str  # parameter, gradient, buffer, state, value or container
    share: Share
    whole: tuple[int, ...] | None = None  # the shape of a parameter that FSDP1 has flattened
    key: str = ""  # in place of a path that has a name which another rank may not know


def walk(
    value: Any, name: str, models: Iterable[Any] = (), most: int = MOST, cautious: bool = False
) -> list[ValueEntry]:
    """The value itself comes first. `models` tell whose parameters are met outside a module.

    A cautious walk stays out of libraries' objects, which may load what they hold when asked.
    """
    walker = _Walker(models, cautious)
    found = list(itertools.islice(walker.visit(value, name, Share(), "value"), most + 1))
    if len(found) > most:
        raise TooManyEntries(f"{name} has more than {most:,} entries.\nName a part of it.")
    return found


def layers(model: Module) -> Iterator[tuple[str, Module]]:
    """With the prefixes that they have without DDP, FSDP or another wrapper."""
    found: dict[str, tuple[str, Module]] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        above, _, name = path.rpartition(".")
        prefix, parent = found.get(above, ("", None))
        is_wrapper = isinstance(parent, DistributedDataParallel | DataParallel)
        is_hidden = not path or name in _WRAPPED or (is_wrapper and name == "module")
        found[path] = prefix if is_hidden else f"{prefix}{name}.", layer
        yield found[path]


class _Held(NamedTuple):
    """A parameter as this rank keeps it between steps."""

    owner: torch.Tensor  # as an optimizer has it
    value: torch.Tensor
    gradient: torch.Tensor | None
    whole: tuple[int, ...] | None = None


class _Walker:
    def __init__(self, models: Iterable[Any], cautious: bool) -> None:
        self._models = [each for each in models if isinstance(each, Module)]
        self._cautious = cautious
        self._within: dict[int, str] = {}  # the containers on the way here

    @cached_property
    def _shards(self) -> dict[int, dict[str, _Held]]:
        return _fsdp_shards(self._models)

    @cached_property
    def _replicas(self) -> Replicas:
        found = Replicas(self._models)
        for model in self._models if "torch.distributed.tensor" in sys.modules else ():
            found.add_parameters(each.owner for _, each in self._parameters(model))
        return found

    @cached_property
    def _names(self) -> dict[int, str]:
        largest_last = sorted(self._models, key=lambda each: len(list(each.modules())))
        every = (pair for model in largest_last for pair in self._parameters(model))
        return {id(held.owner): name for name, held in every}

    def visit(self, value: Any, path: str, share: Share, role: str) -> Iterator[ValueEntry]:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            if is_sharded(value) or not share.members:
                share = self._replicas.of(value)
            yield ValueEntry(path, value, role, share)
        elif issubclass(kind, Module):
            yield from self._of_module(value, path)
        elif issubclass(kind, Optimizer):
            yield from self._of_optimizer(value, path)
        elif issubclass(kind, torch.Generator) and not self._cautious:  # as manual_seed returns
            yield ValueEntry(path, value.get_state(), role, share)
        elif id(value) in self._within:
            yield ValueEntry(path, f"<{self._within[id(value)]} again>", role, share)
        elif (children := _children(value, self._cautious)) is None:
            yield ValueEntry(path, value, role, share)
        elif len(self._within) >= _DEEPEST:
            raise TooManyEntries(f"It is nested more than {_DEEPEST} deep.\nName a part of it.")
        else:
            if issubclass(kind, LRScheduler):
                share = sharing.around(map(self._replicas.of, parameters_of(value)))
            yield ValueEntry(path, value, "container", share)
            self._within[id(value)] = path
            for step, child in children:
                yield from self.visit(child, path + step, share, role)
            del self._within[id(value)]

    def _parameters(self, model: Module) -> Iterator[tuple[str, _Held]]:
        seen: set[int] = set()
        for prefix, layer in layers(model):
            own = layer.named_parameters(recurse=False)
            held = {n: _Held(p, p, p.grad) for n, p in own if not torch_private.is_fsdp1_flat(p)}
            for name, each in (held | self._shards.get(id(layer), {})).items():
                if id(each.value) not in seen:  # or else it is tied to an earlier one
                    seen.add(id(each.value))
                    yield prefix + name, each

    def _of_module(self, model: Module, path: str) -> Iterator[ValueEntry]:
        self._replicas.shares.add([model])
        self._shards.update(_fsdp_shards([model]))
        held = list(self._parameters(model))
        self._replicas.add_parameters(each.owner for _, each in held)
        found = [(f"{path}.{name}", each, self._replicas.of(each.owner)) for name, each in held]
        around = sharing.around(share for _, _, share in found)
        yield ValueEntry(path, model, "container", around)
        for name, each, share in found:
            yield ValueEntry(name, each.value, "parameter", share, each.whole)
        for name, each, share in found:
            own = self._replicas.of(each.gradient) if is_sharded(each.gradient) else share
            yield ValueEntry(f"{name}.grad", each.gradient, "gradient", own, each.whole)
        seen = set()
        ignored = sharing.ignored_by_ddp(model)
        for prefix, layer in layers(model):
            for name, buffer in layer.named_buffers(recurse=False):
                if id(buffer) not in seen:
                    seen.add(id(buffer))
                    share = sharing.alone() if id(buffer) in ignored else around
                    yield from self.visit(buffer, f"{path}.{prefix}{name}", share, "buffer")

    def _of_optimizer(self, optimizer: Optimizer, path: str) -> Iterator[ValueEntry]:
        parameters, state = parameters_of(optimizer), inner(optimizer).state
        around = sharing.around(map(self._replicas.of, parameters))
        yield ValueEntry(path, optimizer, "container", around)
        for i, group in enumerate(optimizer.param_groups):
            settings = {**group, "params": len(group["params"])}
            settings.pop("param_names", None)
            yield from self.visit(settings, f"{path}.param_groups[{i}]", around, "value")
        for i, parameter in enumerate(parameters):
            share = self._replicas.of(parameter)
            if is_zero(optimizer):
                share = sharing.of_zero(optimizer)
            name = (
                i if torch_private.is_fsdp1_flat(parameter) else self._names.get(id(parameter), i)
            )
            for key, each in state.get(parameter, {}).items():
                self._replicas.add_follower(each, parameter)
                # Every shard counts the same steps.
                is_common = key == "step" and is_sharded(parameter)
                own = Share(share.spread, share.spread) if is_common else share
                named, numbered = f"{path}.state[{name}]", f"{path}.state[{i}]"
                for entry in self.visit(each, named + _step(key), own, "state"):
                    yield entry._replace(key=numbered + entry.path.removeprefix(named))
        for key, each in state.items():
            if isinstance(key, str):
                yield from self.visit(each, f"{path}.state{_step(key)}", around, "state")


def _fsdp_shards(models: Iterable[Module]) -> dict[int, dict[str, _Held]]:
    """By layer and name. The layers themselves may hold gathered copies, or nothing."""
    found: dict[int, dict[str, _Held]] = {}
    for wrapper in (each for model in models if _FSDP in sys.modules for each in model.modules()):
        if is_a(wrapper, _FSDP, "FSDPModule"):
            for layer, name, shard in torch_private.fsdp_shard_places(wrapper):
                found.setdefault(id(layer), {})[name] = _Held(shard, shard, shard.grad)
        elif is_a(wrapper, _FSDP, "FullyShardedDataParallel"):
            for flat in torch_private.fsdp1_flat_parameters(wrapper):
                shard = torch_private.fsdp1_shard(flat)
                is_reduced = flat.grad is not None and flat.grad.shape == shard.shape
                reduced = flat.grad if is_reduced else None
                for places, shape, own, start, _, length in torch_private.fsdp1_contents(flat):
                    span = slice(start, start + length)
                    gradient = None if reduced is None else reduced[span]
                    held = _Held(flat if own is None else own, shard[span], gradient, tuple(shape))
                    for layer, name in places:
                        found.setdefault(id(layer), {})[name] = held
    return found


def _step(key: object) -> str:
    return f"[{summary.text_of(key) or f'<{type(key).__name__}>'}]"


def _children(value: Any, cautious: bool) -> Iterable[tuple[str, Any]] | None:
    """Each with what it adds to the path. None for what is no container."""
    kind = type(value)
    if kind in (int, float, str, bool, type(None), torch.Size) or issubclass(kind, type):
        return None
    if issubclass(kind, dict | UserDict if cautious else Mapping):
        return _items(value)
    if issubclass(kind, tuple) and (names := getattr(kind, "__match_args__", ())):
        return zip((f".{name}" for name in names), value, strict=False)
    if is_a(value, "numpy.ma", "MaskedArray"):
        return [(".data", value.data), (".mask", value.mask)]
    if is_a(value, "numpy", "ndarray") and value.dtype.hasobject:
        return ((f".flat[{i}]", each) for i, each in enumerate(value.flat))
    if issubclass(kind, list | tuple | deque | MappingView):
        return ((f"[{i}]", each) for i, each in enumerate(value))
    if is_a(value, "pandas", "DataFrame"):
        return itertools.chain([(".index", value.index)], _items(value))
    if is_a(value, "pandas", "Series"):
        return [(".index", value.index), (".values", value.to_numpy())]
    if is_a(value, "pandas", "Index"):
        return [(".values", value.to_numpy())]
    if is_a(value, "numpy", "ndarray", "generic") or summary.text_of(value) is not None:
        return None
    if dataclasses.is_dataclass(kind):
        return ((f".{e.name}", getattr(value, e.name, None)) for e in dataclasses.fields(kind))
    if kind is partial:
        return ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    if issubclass(kind, LRScheduler | GradScaler):
        return ((f".{name}", each) for name, each in value.state_dict().items())
    # A library's object that cannot be compared with == may lead anywhere, as a figure does.
    is_record = kind.__module__ == "__main__" or issubclass(kind, SimpleNamespace | Namespace)
    is_record |= not cautious and any("__eq__" in vars(each) for each in kind.__mro__[:-1])
    if is_record and kind.__dictoffset__:
        return ((f".{name}", each) for name, each in vars(value).items())
    if cautious and kind.__dictoffset__:  # such as a distribution, which prints only their sizes
        held = vars(value).items()
        return [(f".{name}", e) for name, e in held if issubclass(type(e), torch.Tensor)] or None
    return None


def _items(mapping: Any) -> Iterator[tuple[str, Any]]:
    """Keys that read alike, such as tensors, are told apart by their order."""
    seen = set()
    for i, (key, each) in enumerate(mapping.items()):
        step = _step(key)
        yield f"{step[:-1]} #{i}]" if step in seen else step, each
        seen.add(step)
