"""Which nodes are in the cluster, which wait, and when it may start. A pure state machine."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, replace


class Stage(enum.Enum):
    GATHERING = "gathering"  # fewer than the minimum have come
    LAST_CALL = "last call"
    RUNNING = "running"
    SHORT = "short"  # it ran, and has fallen below the minimum


@dataclass(frozen=True)
class Membership:
    least: int
    most: int
    last_call: float
    phase: Stage = Stage.GATHERING
    members: tuple[str, ...] = ()  # those that have ranks, or are about to
    waiting: tuple[str, ...] = ()
    dropped: frozenset[str] = frozenset()
    closes_at: float | None = None  # the end of the last call

    @property
    def started(self) -> bool:
        return self.phase in (Stage.RUNNING, Stage.SHORT)

    @property
    def present(self) -> tuple[str, ...]:
        return self.members + self.waiting

    @property
    def full(self) -> bool:
        return len(self.present) >= self.most

    @property
    def can_run(self) -> bool:
        return len(self.present) >= self.least

    def would_be_short(self, without: Iterable[str]) -> bool:
        return len(set(self.present).difference(without)) < self.least

    def arrive(self, node: str, now: float) -> Membership:
        """A node that was dropped, or for which there is no room, changes nothing."""
        if self.full or node in self.dropped or node in self.present:
            return self
        return replace(self, waiting=(*self.waiting, node)).tick(now)

    def lose(self, node: str, now: float) -> Membership:
        if node not in self.present:
            return self
        members = tuple(each for each in self.members if each != node)
        waiting = tuple(each for each in self.waiting if each != node)
        phase = Stage.SHORT if self.started and len(members) < self.least else self.phase
        dropped = self.dropped | {node}
        rest = replace(self, phase=phase, members=members, waiting=waiting, dropped=dropped)
        return rest.tick(now)

    def tick(self, now: float) -> Membership:
        if self.started:
            return self
        if not self.can_run:
            return replace(self, phase=Stage.GATHERING, closes_at=None)
        closes_at = now + self.last_call if self.closes_at is None else self.closes_at
        if self.full or now >= closes_at:
            return self.resize()
        return replace(self, phase=Stage.LAST_CALL, closes_at=closes_at)

    def make_do(self) -> Membership:
        """Have the nodes that are there be the minimum."""
        return replace(self, least=len(self.present))

    def resize(self) -> Membership:
        """Take the waiting nodes in, behind the members, if there are then enough."""
        if not self.can_run:
            return self
        return replace(self, phase=Stage.RUNNING, members=self.present, waiting=(), closes_at=None)
