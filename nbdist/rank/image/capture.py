"""Takes variables apart into an image, and the storages that it refers to."""

from __future__ import annotations

import enum
import hashlib
import io
import re
import types
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.protocol.recovery import GroupPlan
from nbdist.rank.c10d import new_groups, torch_private
from nbdist.rank.image import cells, python_objects, revive
from nbdist.rank.image.image import Bundle, Entry, Image
from nbdist.rank.image.pickler import LivePickler
from nbdist.rank.image.python_objects import Reduced, Unkeepable
from nbdist.rank.incompatible import TorchIncompatible
from nbdist.transfer import storages
from nbdist.transfer.cell_objects import Deferred

# Two variables that both hold one of these need not be rebuilt together.
_UNSHARED = (
    *(str, bytes, tuple, frozenset, range, complex, enum.Enum, Deferred, types.CodeType),
    *(types.ModuleType, types.BuiltinFunctionType, types.MethodDescriptorType),
    *(torch.dtype, torch.device, dist.ProcessGroup),
)
# What is taken apart around an object that must stay, whoever has written its class.
_CONTAINERS = (
    *(type, dict, list, tuple, types.FunctionType, types.MethodType, types.CellType),
    *(types.SimpleNamespace, torch.nn.Module, torch.optim.Optimizer, torch.Tensor),
)
_CLASS_ID = re.compile(rb"\x8c [0-9a-f]{32}")  # cloudpickle's, which is random


@dataclass(frozen=True)
class Rules:
    refusal: Callable[[Any], str] = lambda value: ""  # what a model or optimizer that must stay is
    stale: Collection[int] = ()  # the ids of parameters whose gradients are left behind
    notes: Callable[[Any], Deferred | None] = lambda optimizer: None  # to go with it
    staying: Collection[int] = ()  # the ids of parameters that must not be copied


@dataclass
class Captured:
    image: Image
    storages: list[Any]  # the live ones, by block
    held: list[Any] = field(default_factory=list)  # what cannot leave this process


class _Taker(LivePickler):
    """Notes what cannot be kept, and pickles the rest around it."""

    def __init__(self, table: storages.StorageTable, rules: Rules, held: list[Any]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, table)
        self.rules, self.held = rules, held
        self.careful = False
        self.holes: dict[int, str] = {}
        self.code_files: set[str] = set()
        self.importable: set[int] = set()
        self.has_parameters = False

    def reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:
            self.code_files.add(value.co_filename)
        elif id(value) in self.rules.staying:
            raise Unkeepable("a parameter of a model that cannot be kept")
        elif issubclass(kind, torch.nn.Parameter):
            self.has_parameters = True
        elif issubclass(kind, torch.nn.Module | torch.optim.Optimizer):
            if refusal := self.rules.refusal(value):
                raise Unkeepable(refusal)
            if note := self.rules.notes(value):
                self.last_calls.append(note)
        elif self.careful and self._is_a_resource(value, kind):
            raise Unkeepable(python_objects.describe(value))
        elif reduced := python_objects.reduce_class_state(value):
            self.is_tied = True
            return reduced
        if (reduced := super().reduce(value)) is NotImplemented:
            self.importable.add(id(value))
        return reduced

    def _is_a_resource(self, value: Any, kind: type) -> bool:
        """A library's logger or pool would not work as a copy, around the original's thread."""
        is_users = python_objects.is_users(kind) and not hasattr(kind, "__del__")
        if is_users or issubclass(kind, _CONTAINERS):
            return False
        probe = _Taker(storages.StorageTable(), self.rules, [])
        probe.add(value)
        return bool(probe.holes) and id(value) not in probe.holes and not probe.has_parameters

    def reduce_unkeepable(self, value: Any, what: str) -> Reduced:
        self.holes[id(value)] = what
        self.held.append(value)
        return revive.held, (len(self.held) - 1,)

    def gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return None if id(tensor) in self.rules.stale else tensor.grad

    def buckets_of(self, model: Any) -> list[list[int]]:
        return torch_private.ddp_buckets(model)

    def objects(self) -> dict[int, Any]:
        """By id, those that another variable may hold too."""
        met = self.memo.copy().items()
        return {
            key: value
            for key, (_, value) in met
            if not (issubclass(type(value), _UNSHARED) or key in self.importable)
        }


def capture(values: Mapping[str, Any], rules: Rules, origins: Mapping[str, str]) -> Captured:
    """It copies no tensor, and takes no memory on a GPU."""
    alone, left_out = _take_each(values, rules)
    unkept = [*map(values.get, left_out), *(e for taker in alone.values() for e in taker.held)]
    if staying := _parameters_in(unkept):  # or a copy of their optimizer would train nothing
        rules = replace(rules, staying=staying)
        alone, more = _take_each({name: values[name] for name in alone}, rules)
        left_out |= more
    table, held = storages.StorageTable(), list[Any]()
    entries, bundles = {}, list[Bundle]()
    for names in _bundles(values, alone):
        first = alone[names[0]]
        if len(names) == 1 and not first.holes:
            taker, spans = first, _moved(first, table)
        else:
            taker = _Taker(table, rules, held)
            for name in names:
                taker.careful = bool(alone[name].holes)
                taker.add(values[name])
            spans = tuple(taker.spans)
        for name in names:
            its = tuple(sorted(set(_moved(alone[name], table))))
            entries[name] = _entry(alone[name], len(bundles), its, origins.get(name, ""))
        bundles.append(Bundle(tuple(names), taker.file.getvalue(), spans))
    files = {file for each in alone.values() for file in each.code_files}
    image = Image(
        variables={name: entries[name] for name in values if name in entries},
        bundles=bundles,
        spans=table.spans,
        blocks=list(map(_block_of, table.storages)),
        groups=_plans({n: g for each in alone.values() for n, g in each.process_groups.items()}),
        left_out=left_out,
        cells=cells.sources_of(files | {entry.origin for entry in entries.values()}),
        imports=cells.imports(),
        path=cells.users_path(),
    )
    return Captured(image, table.storages, held)


def _take_each(values: Mapping[str, Any], rules: Rules) -> tuple[dict[str, _Taker], dict[str, str]]:
    """Each by itself, so that one which fails costs no other."""
    alone, left_out = {}, {}
    for name, value in values.items():
        try:
            (taker := _Taker(storages.StorageTable(), rules, [])).add(value)
            if taker.holes:
                taker = _Taker(storages.StorageTable(), rules, [])
                taker.careful = True
                taker.add(value)
        except MemoryError:
            raise
        except TorchIncompatible as error:
            left_out[name] = f"{python_objects.describe(value)}: {error}"
        except Exception as error:
            reason = str(error).partition("\n")[0][:200].rstrip(".")
            left_out[name] = f"{python_objects.describe(value)}: {reason}"
        else:
            if id(value) in taker.holes:
                left_out[name] = taker.holes[id(value)]
            else:
                alone[name] = taker
    return alone, left_out


def _parameters_in(values: Iterable[Any]) -> set[int]:
    """Not those of a DDP wrapper, which is left out only when it cannot be used."""
    models = (each for each in values if issubclass(type(each), torch.nn.Module))
    usable = (each for each in models if not isinstance(each, DistributedDataParallel))
    return {id(parameter) for model in usable for parameter in model.parameters()}


def _bundles(values: Mapping[str, Any], alone: Mapping[str, _Taker]) -> list[list[str]]:
    """Within each, those come first that can be rebuilt in the most places."""
    together = {name: [name] for name in alone}
    holders: dict[int, str] = {}
    order = {}
    for name, taker in alone.items():
        objects = taker.objects().keys() | {id(values[name])}
        order[name] = bool(taker.holes), taker.is_tied, bool(taker.code_files), len(objects), name
        for holder in {holders.setdefault(key, name) for key in objects}:
            if (theirs := together[holder]) is not (ours := together[name]):
                theirs += ours
                together.update(dict.fromkeys(ours, theirs))
    distinct = {id(names): names for names in together.values()}.values()
    return [sorted(names, key=order.__getitem__) for names in distinct]


def _moved(taker: _Taker, table: storages.StorageTable) -> tuple[int, ...]:
    """The numbers of its spans in the table that all variables share."""
    own = taker.table
    spans = (own.spans[number] for number in taker.spans)
    return tuple(table.place(own.storages[span.block], span) for span in spans)


def _entry(taker: _Taker, bundle: int, spans: tuple[int, ...], origin: str) -> Entry:
    digest = hashlib.blake2b(
        _CLASS_ID.sub(b"", taker.file.getvalue()) if taker.code_files else taker.file.getbuffer(),
        digest_size=16,
    )
    digest.update(repr([taker.table.spans[number] for number in taker.spans]).encode())
    return Entry(
        bundle=bundle,
        spans=spans,
        groups=tuple(taker.process_groups),
        is_tied=taker.is_tied,
        has_code=bool(taker.code_files),
        digest=digest.digest(),
        holes=tuple(dict.fromkeys(taker.holes.values())),
        origin=origin,
    )


def _block_of(storage: Any) -> storages.Block:
    block = storages.block_of(storage)
    is_pinned = block.device == "cpu" and torch.cuda.is_initialized() and storage.is_pinned()
    return block._replace(pinned=bool(is_pinned))


def _plans(groups: Mapping[str, dist.ProcessGroup]) -> tuple[GroupPlan, ...]:
    """The default group comes too, since no other can be made without it."""
    if not groups:
        return ()
    return tuple(
        sorted({new_groups.plan_of(each) for each in (dist.group.WORLD, *groups.values())})
    )
