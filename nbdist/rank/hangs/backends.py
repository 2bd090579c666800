"""What the watch asks of a communication backend. `gloo_watch` and `nccl` answer it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from nbdist.protocol.hang_state import CellCounts, RankState
from nbdist.rank.hangs import gloo_watch, nccl
from nbdist.rank.hangs.thread_analysis import ThreadInfo


class WatchedBackend(Protocol):
    def begun(self) -> dict[str, int]:
        """How many operations the rank has begun, by channel. It must be cheap."""

    def count(self, tally: CellCounts) -> None:
        """Add to what the rank says at the end of a cell."""

    def observe(
        self, state: RankState, waiter: ThreadInfo | None, others: Sequence[ThreadInfo]
    ) -> RankState:
        """Add what is unfinished, and what `waiter` waits for. There is none between cells."""

    def holds_up(self, main: ThreadInfo) -> bool:
        """Whether the main thread may be in a wait that only `disconnect` will end."""

    def disconnect(self) -> None:
        """End all communication, so that whatever waits for it goes on. It must not block."""


# gloo comes last, as it tells of its traffic whenever the rank waits, for whatever.
ALL: tuple[WatchedBackend, ...] = (nccl, gloo_watch)
