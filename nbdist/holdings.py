"""What ranks tell the head about their groups and models after a failure, for a heal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class GroupPlan:
    """What it takes to make a process group again."""

    name: str
    members: tuple[int, ...]
    backend: str
    description: str
    timeout_s: float
    default: bool = False
    bound: bool = False  # made with device_id=
    tag: str = ""
    high_priority: bool = False


@dataclass(frozen=True)
class Holdings:
    """The process groups that a rank had when it let go of their connections."""

    plans: tuple[GroupPlan, ...]
    group_count: int
    foreign: str = ""  # why they cannot be made again


@dataclass(frozen=True)
class Survey:
    """A rank's models after a failure. DDP models are keyed by their group and their shape."""

    buckets: Mapping[str, object]  # None where they cannot be kept
    progress: Mapping[str, object]  # None in the middle of a step
    replicas: tuple[Replica, ...]


@dataclass(frozen=True)
class Replica:
    """A fingerprint of a model or optimizer that several ranks hold."""

    name: str
    kind: str  # "replicated" (DDP), "sharded" (DTensors) or "plain"
    members: tuple[int, ...]  # the ranks that should agree; empty for all that have it
    values: int  # a checksum
    updates: int  # a checksum of how often each parameter was written
