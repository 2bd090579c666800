"""What a save says about itself, in JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

T = TypeVar("T")

FORMAT = 1

# The roles of variables that a report treats apart.
DEFINITION = "definition"  # a module, a function or a class
LEFTOVER = "leftover"  # a result, or a name for one layer or weight, as a loop leaves it


@dataclass(frozen=True)
class Platform:
    """Live objects can only be rebuilt on the one that they were saved on."""

    torch: str
    python: str  # major and minor
    device: str  # its kind


@dataclass(frozen=True)
class Holder:
    """Something whose state is under keys, so that it can be filled in place."""

    kind: str  # model, optimizer, scheduler, scaler or tensor
    variable: str  # the one that its expression begins with
    class_name: str = ""
    over: Sequence[str] = ()  # the models after which an optimizer's parameters are named
    obstacle: str = ""  # why its keys do not have all of its state


@dataclass(frozen=True)
class SavedVariable:
    family: str  # the first name of those that it shares tensors with
    has_models: bool  # it is a holder, or leads to one
    is_tied: bool  # to the number of ranks
    has_code: bool
    is_everywhere: bool  # every rank had it
    is_equal: bool  # on all ranks
    is_first_ranks: bool  # no other had it
    holes: Sequence[str]  # what it held that no other process can have
    cell: str  # the one that built it, as a message names it
    role: str = ""
    unkeyed: Sequence[str] = ()  # where it has data that a fill does not bring


@dataclass(frozen=True)
class SaveManifest:
    saved_at: float
    world_size: int
    cells: int  # how many had run
    platform: Platform
    variables: Mapping[str, SavedVariable]
    holders: Mapping[str, Holder]  # by expression
    left_out: Mapping[str, str]  # by name, why
    files: Mapping[str, tuple[int, str]] = field(default_factory=dict)  # size, and any checksum
    nbdist: str = ""
    is_named: bool = False  # it is of some variables only
    # By variable, the replaced ranks that lacked it.
    lost: Mapping[str, Sequence[int]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(size for size, _ in self.files.values())

    @property
    def models(self) -> set[str]:
        """The variables with models or optimizers."""
        return {name for name, e in self.variables.items() if e.has_models and e.role != LEFTOVER}

    @property
    def emptied(self) -> list[int]:
        return sorted({rank for ranks in self.lost.values() for rank in ranks})

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> SaveManifest:
        made = {
            "platform": _of(Platform, stored["platform"]),
            "variables": {name: _of(SavedVariable, e) for name, e in stored["variables"].items()},
            "holders": {name: _of(Holder, each) for name, each in stored["holders"].items()},
            "files": {name: tuple(each) for name, each in stored["files"].items()},
        }
        return _of(cls, stored | made)


def _of(kind: type[T], stored: Mapping[str, Any]) -> T:
    """Unknown fields are passed over, so that one can be added without a new format."""
    known = {each.name for each in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in stored.items() if name in known})
