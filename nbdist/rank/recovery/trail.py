"""What the latest cell has done to models: its backward passes and its optimizer steps."""

from __future__ import annotations

import sys
import time
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdRef

from nbdist.rank import call_stack
from nbdist.rank.recovery import loops
from nbdist.rank.recovery.stepped import Stepped, anchor_of, first_writes, kind_of
from nbdist.rank.summaries.kinds import parameters_of

_RECENT = 16  # steps


@dataclass
class Trail:
    operation: int = -1
    began: float = field(default_factory=time.monotonic)
    stepped: list[Stepped] = field(default_factory=list)
    kinds: Counter[str] = field(default_factory=Counter)
    by_optimizer: weakref.WeakKeyDictionary[Optimizer, Stepped] = field(
        default_factory=weakref.WeakKeyDictionary
    )
    most_steps: int = 0  # it rises alike on all ranks, also through a sweep's many models
    turn: list[Stepped] = field(default_factory=list)  # the steps on one backward pass
    previous_turn: list[Stepped] = field(default_factory=list)
    recent: deque[tuple[int, loops.Site]] = field(default_factory=lambda: deque(maxlen=_RECENT))
    step_site: loops.Site = ()
    last_step_at: float = 0.0
    lasting: int = 0  # the most frames that have lasted from one step to the next
    backward_site: loops.Site = ()
    passes: int = 0  # backward
    passes_at_step: int = 0
    backward_failed: bool = False
    stopped: bool = False  # at its loop's head
    is_between_steps: bool = False  # and has run no backward pass since

    @property
    def has_passed_since_step(self) -> bool:
        return self.passes > self.passes_at_step

    def note_site(self, optimizer: Optimizer, callers: Sequence[FrameType]) -> None:
        self.step_site = loops.site_of(callers)
        self.recent.append((id(optimizer), self.step_site))
        lasting = loops.count_lasting(callers)
        if (
            self.has_passed_since_step
            or not self.turn
            or self.by_optimizer.get(optimizer) in self.turn
        ):
            self.lasting = max(self.lasting, lasting)

    def record_of(self, optimizer: Optimizer) -> Stepped:
        if (record := self.by_optimizer.get(optimizer)) is None:
            first = next(iter(parameters_of(optimizer)), torch.empty(0))
            anchor, kind = anchor_of(first), kind_of(optimizer)
            # Whether the earlier optimizer still lives must not matter: ranks differ in that.
            twins = (each for each in self.stepped if (each.kind, each.first) == (kind, id(first)))
            if (record := next((each for each in twins if each.anchor() is anchor), None)) is None:
                earlier = max(self.most_steps - 1, 0)
                record = Stepped(kind, self.kinds[kind], WeakIdRef(anchor), id(first), earlier)
                self.kinds[kind] += 1
                # A loop may make a new optimizer in every turn.
                old, new = self.stepped[:-_RECENT], self.stepped[-_RECENT:]
                self.stepped = [*(each for each in old if each.anchor() is not None), *new, record]
            record.optimizers = weakref.WeakSet([optimizer])
            self.by_optimizer[optimizer] = record
        return record

    def begin_step(self, record: Stepped, optimizer: Optimizer) -> None:
        if self.has_passed_since_step or record in self.turn:
            self.previous_turn, self.turn = self.turn, []
        self.turn.append(record)
        record.steps, record.unfinished, record.writes = (
            record.steps + 1,
            True,
            first_writes(optimizer),
        )
        self.most_steps = max(self.most_steps, record.earlier + record.steps)
        self.passes_at_step, self.last_step_at = self.passes, time.monotonic()

    def training_loop(self) -> loops.Loop | None:
        """It also holds the optimizers that step in turn with the latest, as a GAN's do."""
        recent = list(self.recent)
        first = next((i for i, (who, _) in enumerate(recent) if who == recent[-1][0]), 0)
        others = dict(recent[first:]).values()
        return loops.training_loop(self.step_site, self.backward_site, self.lasting, others)


latest = Trail()


def of(operation: int) -> Trail:
    """Empty if the rank had no part in that operation."""
    return latest if latest.operation == operation else Trail()


def frames(top: FrameType | None = None) -> list[FrameType]:
    """From the user's outermost frame inwards. The shell has loops too."""
    found = call_stack.frames_of(top or sys._getframe(1))
    return next((found[i:] for i, each in enumerate(found) if call_stack.is_users(each)), [])
