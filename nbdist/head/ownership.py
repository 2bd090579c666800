"""Which kernel drives the cluster, and how long the cluster lives without one."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from nbdist.system.processes import birth_of

_CHECK_SECONDS = 0.5
_TOUCH_SECONDS = 60  # by which another machine can tell that a record's head lives


class Ownership:
    def __init__(self, token: str, pid: int) -> None:
        self.hand_to(token, pid)
        self.idle_limit: float | None = None  # of a kept cluster
        self.record: Path | None = None
        self._last_used = time.monotonic()

    def hand_to(self, token: str, pid: int) -> None:
        """The token comes with each request of that kernel."""
        self.token, self.pid, self._birth = token, pid, birth_of(pid)

    @property
    def is_driven(self) -> bool:
        # Not the end of a pipe: the kernel's own forked children would hold that open.
        return self._birth is not None and birth_of(self.pid) == self._birth

    @property
    def idle_seconds_left(self) -> float:
        return max(0.0, (self.idle_limit or 0) - (time.monotonic() - self._last_used))

    def release(self) -> None:
        """End with the kernel again."""
        if self.record:
            with contextlib.suppress(OSError):
                self.record.unlink()
        self.idle_limit = self.record = None

    async def until_unwanted(self, is_busy: Callable[[], bool]) -> None:
        """Wait until the kernel has gone, and a kept cluster has then been idle long enough."""
        touched = time.monotonic()
        while True:
            driven, now = self.is_driven, time.monotonic()
            if driven or is_busy():
                self._last_used = now
            if not driven and not self.idle_seconds_left:
                return
            if self.record and now - touched > _TOUCH_SECONDS:
                touched = now
                with contextlib.suppress(OSError):
                    self.record.touch(0o600)
            await asyncio.sleep(_CHECK_SECONDS)
