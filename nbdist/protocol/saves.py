"""What ranks tell the head in the course of a save or a load."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from nbdist.protocol.recovery import GroupPlan
from nbdist.saves.keys import KeyEntry, Record
from nbdist.saves.manifest import Holder, Platform, SavedVariable


@dataclass(frozen=True)
class Refusal:
    """In place of a step's answer, since a traceback would tell the user nothing."""

    message: str


@dataclass(frozen=True)
class SaveOffer:
    """What one rank would save."""

    platform: Platform
    variables: Mapping[str, SavedVariable]  # as far as this rank can tell
    fingerprints: Mapping[str, str]  # by variable
    holders: Mapping[str, Holder]
    keys: Mapping[str, KeyEntry]
    records: Mapping[str, int]  # by digest, about how large
    left_out: Mapping[str, str]


@dataclass(frozen=True)
class WrittenTensors:
    records: Mapping[str, Record]
    files: Mapping[str, tuple[int, str]]


@dataclass(frozen=True)
class Presence:
    """What one rank has before a load."""

    platform: Platform
    names: frozenset[str]  # of the save's variables
    classes: frozenset[str]  # among those, the ones that cells have defined
    holders: frozenset[str]  # of the save's, by expression
    # For each variable that is or shares a part of a model, those that would not follow a copy.
    anchors: Mapping[str, frozenset[str]]


@dataclass(frozen=True)
class ReadPart:
    groups: tuple[GroupPlan, ...]  # that its objects need
    failed: Mapping[str, str]


@dataclass
class FillOutcome:
    """By the holders' expressions."""

    mismatches: dict[str, str] = field(default_factory=dict)  # these refuse the load
    left_out: dict[str, str] = field(default_factory=dict)
    unused: dict[str, frozenset[str]] = field(
        default_factory=dict
    )  # the keys that it has no use for
    notes: dict[str, str] = field(default_factory=dict)
    changed: dict[str, str] = field(default_factory=dict)  # small values, as in "2 → 3"
    partly: set[str] = field(default_factory=set)  # variables whose contents are filled
