"""Which kernel drives the cluster, and how long the cluster lives without one."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from nbdist.errors import ClusterError
from nbdist.head.state import Head
from nbdist.protocol.events import DEBUGGING, READING_INPUT
from nbdist.system.processes import birth_of

if TYPE_CHECKING:
    from nbdist.protocol.cluster_record import ClusterRecord

_CHECK_SECONDS = 0.5


@dataclass
class _Driver:
    token: str  # comes with each of its requests
    pid: int
    birth: str | None

    @property
    def alive(self) -> bool:
        return self.birth is not None and birth_of(self.pid) == self.birth


_driver = _Driver("", 0, None)
_idle_limit: float | None = None
_record: Path | None = None
_last_used = time.monotonic()


def take_driver(token: str, pid: int) -> None:
    global _driver
    _driver = _Driver(token, pid, birth_of(pid))


def is_driven() -> bool:
    return _driver.alive


def admit(head: Head, token: str, function: str) -> None:
    """Refuse every kernel but the one that drives the cluster, unless it looks or takes over."""
    if token != _driver.token and function not in (f"{__name__}:attach", f"{__name__}:describe"):
        raise ClusterError(
            f"Another kernel (process {_driver.pid}) has attached to cluster {head.id}, and "
            f"drives it now.\nTo take it back: %nbdist attach {head.id}"
        )


async def until_unwanted(head: Head) -> None:
    """Wait until the kernel has gone, and a kept cluster has then been idle long enough."""
    global _last_used
    touched = time.monotonic()
    while True:
        # Not the end of a pipe: the kernel's own forked children would hold that open.
        driven, now = _driver.alive, time.monotonic()
        if driven or _busy(head):
            _last_used = now
        if not driven and (_idle_limit is None or now - _last_used >= _idle_limit):
            return
        if _record:
            from nbdist.protocol.cluster_record import TOUCH_SECONDS

            if now - touched > TOUCH_SECONDS:
                touched = now
                with contextlib.suppress(OSError):
                    _record.touch(0o600)
        await asyncio.sleep(_CHECK_SECONDS)


async def keep(head: Head, idle_limit: float, path: Path, record: ClusterRecord) -> None:
    from nbdist.protocol import cluster_record

    global _idle_limit, _record
    cluster_record.write(path, record)
    _idle_limit, _record = idle_limit, path


async def release(head: Head) -> None:
    """End with the kernel again."""
    global _idle_limit, _record
    if _record:
        with contextlib.suppress(OSError):
            _record.unlink()
    _idle_limit = _record = None


async def attach(head: Head, token: str, pid: int) -> tuple[int | None, list[int]]:
    """Gives the live kernel that loses the cluster, and the operations that nobody saw end."""
    loser = _driver.pid if _driver.alive and _driver.pid != pid else None
    take_driver(token, pid)
    return loser, list(head.operations)


async def describe(head: Head) -> dict[str, object]:
    driven, busy = _driver.alive, _busy(head)
    waiting = _idle_limit is not None and not driven and not busy
    left = max(0.0, (_idle_limit or 0) - (time.monotonic() - _last_used))
    return {
        "ranks": len(head.ranks.all),
        "state": "broken" if head.fault else "running" if busy else "idle",
        "kernel_pid": _driver.pid if driven else None,
        "ends_in_s": round(left) if waiting else None,
    }


def _busy(head: Head) -> bool:
    """A cell that has stopped at a prompt is not running."""
    states = (rank.work.operation.state(rank.number) for rank in head.ranks.all if rank.work)
    at_a_prompt = any(state in (DEBUGGING, READING_INPUT) for state in states)
    return not at_a_prompt and any(not operation.done for operation in head.operations.values())
