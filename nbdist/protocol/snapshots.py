"""What ranks tell the head about their snapshots."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nbdist.protocol.recovery import GroupPlan


@dataclass(frozen=True)
class SnapshotPart:
    """One rank's, in its node's memory."""

    buffer: str  # the name under which the agent holds it
    size: int
    names: tuple[str, ...]
    left_out: Mapping[str, str]  # by name, what the variable is, as in "an open file"
    holding: Mapping[str, str]  # variables that are kept around such a thing
    groups: tuple[GroupPlan, ...]
