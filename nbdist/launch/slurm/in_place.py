"""Ranks on the notebook's own machine, while that is in a Slurm job."""

import contextlib
from typing import Any

from nbdist.errors import StartError
from nbdist.launch.local import LocalLauncher
from nbdist.launch.slurm import time_limit
from nbdist.launch.slurm.job import SlurmJob
from nbdist.launch.slurm.queries import Slurm
from nbdist.protocol.agent_config import AgentConfig
from nbdist.protocol.status import JobStatus


class InPlaceLauncher(LocalLauncher):
    """The local launcher, with the job's status and its time warnings."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._jobs: list[SlurmJob] = []

    def launch(self, config: AgentConfig) -> None:
        super().launch(config)
        self.tasks.start(self._follow())

    async def jobs(self, fresh: bool = False) -> tuple[JobStatus, ...]:
        return await time_limit.statuses(self._jobs, fresh)

    def reminder(self) -> str:
        return time_limit.reminder(self._jobs)

    async def _follow(self) -> None:
        job = SlurmJob(Slurm(self.origin.environ), self.origin.environ.get("SLURM_JOB_ID", ""))
        with contextlib.suppress(StartError):  # in a container, Slurm may be out of reach
            await job.refresh()
            if job.running:
                self._jobs = [job]
                await time_limit.follow(self._jobs, self.listener)
            elif not self.options.launcher:
                self.listener.announce(
                    f"SLURM_JOB_ID names job {job.id}, which does not run. The ranks are on this "
                    "machine.",
                    warning=True,
                )
