"""What the watch asks of a communication backend. `gloo_watch` and `nccl` answer it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from nbdist.rank import gloo_watch, nccl
from nbdist.rank.threads import Thread
from nbdist.waits import RankState, Tally


class Backend(Protocol):
    def begun(self) -> dict[str, int]:
        """How many operations the rank has begun, by channel. It must be cheap."""

    def count(self, tally: Tally) -> None:
        """Add to what the rank says at the end of a cell."""

    def observe(
        self, state: RankState, waiter: Thread | None, others: Sequence[Thread]
    ) -> RankState:
        """Add what is unfinished, and what `waiter` waits for. There is none between cells."""

    def holds_up(self, main: Thread) -> bool:
        """Whether the main thread may be in a wait that only `disconnect` will end."""

    def disconnect(self) -> None:
        """End all communication, so that whatever waits for it goes on. It must not block."""


# gloo comes last, as it tells of its traffic whenever the rank waits, for whatever.
ALL: tuple[Backend, ...] = (nccl, gloo_watch)
