"""Tells the out-of-memory killer's SIGKILL from anyone else's."""

import asyncio
import contextlib
import signal
from collections import deque
from functools import cache
from pathlib import Path

_SAMPLE_S = 5.0
_SAMPLES = 4  # a large process can take some seconds to die


class OomWatch:
    """Only root may read whom the kernel killed, but anyone may read how many it has."""

    def __init__(self, counters: Path = Path("/proc/vmstat")) -> None:
        self._counters = counters
        self._recent: deque[int] = deque(maxlen=_SAMPLES)
        self._explained = 0
        self._sample()

    def killed(self, status: int) -> bool:
        """Whether a process that has just ended with this status was its victim."""
        accounted = max(self._recent[0], self._explained)
        if status != -signal.SIGKILL or self._kills() <= accounted:
            return False
        self._explained = accounted + 1
        return True

    def _sample(self) -> None:
        self._recent.append(self._kills())
        asyncio.get_running_loop().call_later(_SAMPLE_S, self._sample)

    def _kills(self) -> int:
        with contextlib.suppress(OSError, IndexError):
            return int(self._counters.read_text().partition("\noom_kill ")[2].split(maxsplit=1)[0])
        return 0


@cache
def watch() -> OomWatch:
    """The node's one watch, so that each kill explains one death."""
    return OomWatch()
