"""What ranks tell the head about their groups and models after a failure, for a heal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from nbdist.protocol.standing import Standing


@dataclass(frozen=True, order=True)
class GroupPlan:
    """What it takes to make a process group again. Saves hold it, with these fields."""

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
class StepCount:
    """How far a rank's running cell has trained."""

    steps: int  # that have begun. Optimizers that step in turn count once.
    pace: float  # seconds for each
    in_loop: bool  # that leads to another step
    updating: bool
    stopped: bool  # between two steps, as the head asked
    has_handler: bool  # the cell's own, for SIGINT
    handled: bool  # that handler has had the interrupt


@dataclass(frozen=True)
class TornModel:
    key: str
    parts: str
    ranks: tuple[int, ...]
    may_step: frozenset[int]
    optimizers: frozenset[str]  # their names on the ranks that have stepped it


@dataclass(frozen=True)
class Survey:
    """A rank's models after a failure, by keys that mean the same on every rank."""

    in_background: bool = False  # a thread trains them, so they were not looked at
    # Of DDP models.
    buckets: Mapping[str, object] = field(default_factory=dict)  # None where they cannot be kept
    progress: Mapping[str, object] = field(default_factory=dict)  # None in the middle of a step
    # Of FSDP models and pipeline schedules: what must be equal for their next step to match.
    phases: Mapping[str, object] = field(default_factory=dict)
    mid_step: bool = False
    accumulating: bool = False  # an FSDP2 model holds gradients that `zero_grad` does not reach
    backward_ran: bool = False
    backward_failed: bool = False
    touched: frozenset[str] = frozenset()  # the cell has made or used their gradients
    standings: Mapping[str, Standing] | None = None  # on the ranks that ran the cell
    left_behind: tuple[str, ...] = ()  # optimizers that have not stepped, though others have


@dataclass(frozen=True)
class Reset:
    """What every rank is to do about its survey."""

    abandon: frozenset[str]  # DDP models that give up their step
    start_over: frozenset[str]  # models that must be as they were before their first
    abandon_all: bool  # FSDP models and schedules give up theirs
    ends_accumulation: bool
    touched: frozenset[str]  # these lose their gradients
    all_gradients: bool  # and so do all optimizers
    keep_gradients: frozenset[int]  # ranks on which that waits for the next backward pass
    torn: tuple[TornModel, ...]


@dataclass(frozen=True)
class ResetDone:
    had_gradients: bool = False
    condemned: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # names, by the reason
