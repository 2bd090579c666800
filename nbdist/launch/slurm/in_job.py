"""Running in Slurm jobs: their status, and the time that they have left."""

import asyncio
import contextlib
from typing import Any

from nbdist.errors import StartError
from nbdist.launch.launcher import Launcher
from nbdist.launch.local import LocalLauncher
from nbdist.launch.slurm.job import SlurmJob
from nbdist.launch.slurm.queries import Slurm
from nbdist.protocol.agent_config import AgentConfig
from nbdist.protocol.status import JobStatus
from nbdist.text.units import count

_WARNING_SECONDS = 300
_REFRESH_SECONDS = 60.0  # a time limit can be changed while the job runs
_WATCHFUL_SECONDS = 10.0  # with --autosave. A preemption brings the end forward too.
_FRESH_SECONDS = 2.0


class JobLauncher(Launcher):
    """A launcher whose ranks run in Slurm jobs, and end with them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._jobs: list[SlurmJob] = []

    async def jobs(self, fresh: bool = False) -> tuple[JobStatus, ...]:
        if fresh:
            await self._refresh(_FRESH_SECONDS)
        return tuple(job.status() for job in self._jobs if job.id)

    def reminder(self) -> str:
        limits = [(job.info.left, job.id) for job in self._jobs if job.info and job.running]
        near = [(left, job) for left, job in limits if left is not None and left < _WARNING_SECONDS]
        if not near:
            return ""
        left, job = min(near)
        minutes = count(int(left // 60) + 1, "minute")
        fix = "Keep your work with %nbdist save DIR, or pull what you need."
        if folder := self.options.autosave:
            fix = f"--autosave saves to {folder} before that, and stops a running cell for it."
        return (
            f"Slurm job {job} reaches its time limit in under {minutes}, and its ranks end with "
            f"it. {fix}"
        )

    async def _watch_time_limits(self) -> None:
        """For ever. A cell that is running when the limit nears is warned too."""
        warned = False
        while True:
            await asyncio.sleep(1.0)
            await self._refresh(_WATCHFUL_SECONDS if self.options.autosave else _REFRESH_SECONDS)
            if (text := self.reminder()) and not warned:
                self.listener.announce(text, warning=True, now_or_never=True)
            warned = bool(text)

    async def _refresh(self, unless_within: float) -> None:
        for job in list(self._jobs):
            if job.running:
                with contextlib.suppress(StartError):
                    await job.refresh(unless_within)


class InPlaceLauncher(LocalLauncher, JobLauncher):
    """Ranks on the notebook's own machine, while that is in a Slurm job."""

    def launch(self, config: AgentConfig) -> None:
        super().launch(config)
        self.tasks.start(self._follow())

    async def _follow(self) -> None:
        job = SlurmJob(Slurm(self.origin.environ), self.origin.environ.get("SLURM_JOB_ID", ""))
        with contextlib.suppress(StartError):  # in a container, Slurm may be out of reach
            await job.refresh()
            if job.running:
                self._jobs = [job]
                await self._watch_time_limits()
            elif not self.options.launcher:
                self.listener.announce(
                    f"SLURM_JOB_ID names job {job.id}, which does not run. The ranks are on this "
                    "machine.",
                    warning=True,
                )
