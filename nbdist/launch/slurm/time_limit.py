"""Keeps track of the time that running jobs have left."""

import asyncio
import contextlib
from collections.abc import Sequence

from nbdist.errors import StartError
from nbdist.launch.launcher import LauncherListener
from nbdist.launch.slurm.job import SlurmJob
from nbdist.protocol.status import JobStatus
from nbdist.text.units import count

_WARNING_SECONDS = 300
_REFRESH_SECONDS = 60.0  # a time limit can be changed while the job runs
_FRESH_SECONDS = 2.0


async def statuses(jobs: Sequence[SlurmJob], fresh: bool) -> tuple[JobStatus, ...]:
    if fresh:
        await _refresh(jobs, _FRESH_SECONDS)
    return tuple(job.status() for job in jobs if job.id)


def reminder(jobs: Sequence[SlurmJob]) -> str:
    limits = [(job.info.left, job.id) for job in jobs if job.info and job.running]
    near = [(left, job) for left, job in limits if left is not None and left < _WARNING_SECONDS]
    if not near:
        return ""
    left, job = min(near)
    minutes = count(int(left // 60) + 1, "minute")
    return (
        f"Slurm job {job} reaches its time limit in under {minutes}, and its ranks end with it. "
        "Save or pull what you need."
    )


async def follow(jobs: Sequence[SlurmJob], listener: LauncherListener) -> None:
    """For ever. A cell that is running when the limit nears is warned too."""
    warned = False
    while True:
        await asyncio.sleep(1.0)
        await _refresh(jobs, _REFRESH_SECONDS)
        if (text := reminder(jobs)) and not warned:
            listener.announce(text, warning=True, now_or_never=True)
        warned = bool(text)


async def _refresh(jobs: Sequence[SlurmJob], unless_within: float) -> None:
    for job in list(jobs):
        if job.running:
            with contextlib.suppress(StartError):
                await job.refresh(unless_within)
