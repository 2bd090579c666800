"""What ranks tell the head about their groups and models after a failure, for a heal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum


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
    nccl_config: tuple[tuple[str, int | str], ...] = ()
    pairs_apart: bool = False  # unbatched transfers have a communicator for each pair


class StepFate(Enum):
    """What optimizers did with the result of an aborted collective."""

    NONE_RAN = "none ran"
    RAN = "ran"  # with --safe-steps off
    CUT = "cut"  # the collective was part of the step


@dataclass(frozen=True)
class Suspect:
    """The first aborted collective or receive that a rank's GPU may have gone on past."""

    call: str
    where: str
    during: str
    step: StepFate


@dataclass(frozen=True)
class Rescued:
    """The variables of a rank whose GPU has failed."""

    error: str
    file: str = ""  # on its node
    kept: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReleasedGroups:
    """The process groups that a rank had when it let go of their connections."""

    plans: tuple[GroupPlan, ...]
    group_count: int
    foreign: str = ""  # why they cannot be made again
    suspect: Suspect | None = None
    aborting: bool = False  # an abort had not returned by its deadline
    gpu_error: str = ""  # a sticky one


@dataclass(frozen=True)
class Survey:
    """A rank's models after a failure. DDP models are keyed by their group and their shape."""

    buckets: Mapping[str, object]  # None where they cannot be kept
    progress: Mapping[str, object]  # None in the middle of a step
    replicas: tuple[Replica, ...]
    accumulating: bool = False  # an FSDP2 model holds unreduced gradients, which its reset drops


@dataclass(frozen=True)
class Replica:
    """A fingerprint of a model or optimizer that several ranks hold."""

    name: str
    kind: str  # "replicated" (DDP), "sharded" (DTensors) or "plain"
    members: tuple[int, ...]  # the ranks that should agree; empty for all that have it
    values: int  # a checksum
    updates: int  # a checksum of how often each parameter was written
