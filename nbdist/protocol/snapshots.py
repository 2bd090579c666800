"""What ranks tell the head about their snapshots."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nbdist.protocol.recovery import GroupPlan

GO_BACK = "go back with %nbdist rollback or %nbdist load DIR"  # where only a checkpoint helps


@dataclass(frozen=True)
class SnapshotPart:
    """One rank's, in its node's memory."""

    buffer: str  # with the rank's number, the name under which the agent holds it
    size: int
    outline_size: int  # what comes before the storages
    names: tuple[str, ...]
    left_out: Mapping[str, str]  # by name, what the variable is, as in "an open file"
    holding: Mapping[str, str]  # variables that are kept around such a thing
    groups: tuple[GroupPlan, ...]


@dataclass(frozen=True)
class RolledBack:
    removed: tuple[str, ...]  # the names that were made since
    unchanged: Mapping[str, str]  # by name, why a variable is not as it was
    missing: Mapping[str, str]  # and why one is not there
    failed: bool  # whether any of those was in the snapshot


@dataclass(frozen=True)
class GroupsFound:
    missing: tuple[GroupPlan, ...]
    names: frozenset[str]  # of all groups that the rank has
    count: int  # how many names it has used up
