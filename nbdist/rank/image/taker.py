"""Pickles variables for an image: it notes what cannot be kept, and keeps the rest around it."""

from __future__ import annotations

import enum
import functools
import hashlib
import io
import re
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from nbdist.rank.c10d import torch_private
from nbdist.rank.image import python_objects, revive
from nbdist.rank.image.pickler import LivePickler
from nbdist.rank.image.python_objects import Reduced, Unkeepable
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
_MANY_OBJECTS, _MANY_BYTES = 500, 2**16


@dataclass(frozen=True)
class Rules:
    refusal: Callable[[Any], str] = lambda value: ""  # what a model or optimizer that must stay is
    stale: Collection[int] = ()  # the ids of parameters whose gradients are left behind
    notes: Callable[[Any], Deferred | None] = lambda optimizer: None  # to go with it
    staying: Collection[int] = ()  # the ids of parameters that must not be copied
    # By the id of a dict, a list or a set: the calls that complete it.
    completions: Mapping[int, Sequence[Deferred]] = field(default_factory=dict)


class Taker(LivePickler):
    def __init__(self, table: storages.StorageTable, rules: Rules, held: list[Any]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, table)
        self.rules, self.held = rules, held
        self.careful = False  # for a value that is known to have holes
        self.probed: Any = None
        self.holes: dict[int, str] = {}
        self.code_files: set[str] = set()
        self.parameters: dict[int, torch.Tensor] = {}
        self._importable: set[int] = set()
        self._completed: set[int] = set()

    def reduce(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.CodeType:
            self.code_files.add(value.co_filename)
        elif id(value) in self.rules.staying:
            raise Unkeepable("a parameter that cannot be copied")
        elif issubclass(kind, torch.nn.Parameter):
            self.parameters[id(value)] = value
        elif issubclass(kind, torch.nn.Module | torch.optim.Optimizer):
            if refusal := self.rules.refusal(value):
                raise Unkeepable(refusal)
            if note := self.rules.notes(value):
                self.last_calls.append(note)
        elif self._is_a_resource(value, kind):
            raise Unkeepable(python_objects.describe(value))
        elif reduced := python_objects.reduce_class_state(value):
            self.is_tied = True
            return reduced
        if (reduced := super().reduce(value)) is NotImplemented:
            self._importable.add(id(value))
        return reduced

    def _is_a_resource(self, value: Any, kind: type) -> bool:
        """A library's logger or pool would not work as a copy, around the original's thread. Nor
        would an object of the user's whose original cleans up when it ends."""
        cleans_up = hasattr(kind, "__del__")
        if not (self.careful or cleans_up) or value is self.probed or issubclass(kind, _CONTAINERS):
            return False
        if not (cleans_up if (is_users := python_objects.is_users(kind)) else self.careful):
            return False
        if self.probed is not None and is_users:
            return False
        probe = Taker(storages.StorageTable(), self.rules, [])
        probe.probed = value
        probe.add(value)
        is_bound = is_users or (bool(probe.holes) and id(value) not in probe.holes)
        return is_bound and not probe.parameters

    def reduce_unkeepable(self, value: Any, what: str) -> Reduced:
        self.holes[id(value)] = what
        self.held.append(value)
        return revive.held, (len(self.held) - 1,)

    def gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return None if id(tensor) in self.rules.stale else tensor.grad

    def buckets_of(self, model: Any) -> list[list[int]]:
        return torch_private.ddp_buckets(model)

    def calls_after_dump(self) -> list[Deferred]:
        completions = self.rules.completions
        met = self.memo.copy() if completions else {}
        due = [key for key in completions if key in met and key not in self._completed]
        self._completed.update(due)
        return [call for key in due for call in completions[key]]

    def objects(self) -> dict[int, Any]:
        """By id, those that another variable may hold too."""
        return {
            key: value
            for key, (_, value) in self.memo.copy().items()
            if not (issubclass(type(value), _UNSHARED) or key in self._importable)
        }


class AloneTaker(Taker):
    """For one variable by itself, so that its failure costs no other."""

    def __init__(self, rules: Rules, careful: bool) -> None:
        super().__init__(storages.StorageTable(), rules, [])
        self.careful = careful
        self.met: dict[int, Any] = {}  # as `objects`, once it has taken its variable
        self.size = 0  # in objects

    def take(self, value: Any) -> None:
        self.add(value)
        self.met |= self.objects()
        self.size += len(self.met)

    @property
    def is_large(self) -> bool:
        return self.size > _MANY_OBJECTS or self.file.tell() > _MANY_BYTES

    @functools.cached_property
    def digest(self) -> bytes:
        digest = hashlib.blake2b(_CLASS_ID.sub(b"", self.file.getvalue()), digest_size=16)
        digest.update(repr([span for _, span in self.placed()]).encode())
        return digest.digest()

    def placed(self) -> Iterator[tuple[Any, storages.TensorSpan]]:
        """Its spans, each with its storage."""
        spans = (self.table.spans[number] for number in self.spans)
        return ((self.table.storages[span.block], span) for span in spans)


class ShortcutTaker(AloneTaker):
    """It does not go through a large variable again, as it would for each split of a dataset."""

    def __init__(self, rules: Rules, careful: bool, large: Mapping[int, AloneTaker]) -> None:
        super().__init__(rules, careful)
        self._large = large

    def persistent_id(self, value: Any) -> bytes | None:
        if (known := self._large.get(id(value))) is None:
            return None
        if id(value) not in self.met:
            self.met[id(value)] = value
            self.size += known.size
            self.is_tied |= known.is_tied
            self.holes |= known.holes
            self.code_files |= known.code_files
            self.parameters |= known.parameters
            self.process_groups |= known.process_groups
            self.spans += [self.table.place(*each) for each in known.placed()]
        return known.digest
