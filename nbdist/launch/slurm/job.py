"""One Slurm job: getting it, following it, and giving it back."""

import asyncio
import contextlib
import dataclasses
import math
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from nbdist.errors import StartError
from nbdist.launch.child import Child
from nbdist.launch.slurm import reasons
from nbdist.launch.slurm.queries import NEEDS_SLURM, JobInfo, Slurm, Unanswered
from nbdist.launch.slurm.reasons import JobEnd
from nbdist.protocol.status import JobStatus

# Between questions about a queued job. salloc is told of its start at once, without asking.
_PAUSES = (2.0, 3.0, 5.0, 5.0, 5.0, 10.0, 10.0, 10.0, 20.0)
_CLEARING_SECONDS = 3.0


class NodeFailed(StartError):
    """A node has failed under a job that was about to start."""


class SlurmJob:
    def __init__(self, slurm: Slurm, job_id: str = "") -> None:
        self.id = job_id
        self.ours = not job_id
        self.info: JobInfo | None = None
        self.hosts: list[str] = []
        self.places: dict[int, str] = {}  # the hosts that have agents
        self.steps: dict[int, Child] = {}  # by place; one step may serve them all
        self.end: JobEnd | None = None
        self.queued = ""  # while it waits to run: how things stand
        self._slurm = slurm
        self._salloc: Child | None = None
        self._asking = asyncio.Lock()

    @property
    def running(self) -> bool:
        return bool(self.info and self.info.state in reasons.LIVE and not self.end)

    def status(self) -> JobStatus:
        info = self.info
        return JobStatus(
            id=self.id,
            state=info.state if info else "ENDED",
            partition=info.partition if info else "",
            nodes=info.nodelist if info else "",
            seconds_left=info.left if info and not self.end else None,
            ours=self.ours,
            reason=self.end.value if self.end else info.reason if info else "",
        )

    async def refresh(self, unless_within: float = 0.0) -> None:
        """Raises Unanswered."""
        async with self._asking:
            if not self.info or time.monotonic() - self.info.asked_at >= unless_within:
                self.info = await asyncio.to_thread(self._slurm.job, self.id)

    async def learn_hosts(self) -> None:
        # One hiccup of the controller must not cost a job that has queued for hours.
        for pause in _PAUSES[:3]:
            with contextlib.suppress(Unanswered):
                await self.refresh()
                break
            await asyncio.sleep(pause)
        else:
            await self.refresh()
        nodelist = self.info.nodelist if self.info else ""
        self.hosts = await asyncio.to_thread(self._slurm.hosts, nodelist)

    async def submit(
        self, command: Sequence[str], log: Path, folder: str, on_id: Callable[[str], None]
    ) -> None:
        """Wait until the job runs. Raises StartError. The caller cancels it on any failure."""
        self._salloc = salloc = Child(command, log, folder, self._slurm.environ, NEEDS_SLURM)
        while not await salloc.ended(0.05) and not self._read_id():
            pass
        if self._read_id():
            on_id(self.id)
        asked = 0
        while not await salloc.ended(_PAUSES[min(asked, len(_PAUSES)) - 1] if asked else 0.1):
            asked += 1
            with contextlib.suppress(Unanswered):
                await self.refresh()
            if self.info:
                if reasons.never_starts(self.info):
                    raise StartError(reasons.never_starts(await self._with_exact_reason(self.info)))
                self.queued = reasons.waiting(self.info)
        if not self.id and salloc.exit.result():
            partitions: list[str] = []
            with contextlib.suppress(Unanswered):
                partitions = await asyncio.to_thread(self._slurm.partitions)
            raise StartError(reasons.rejection(salloc.tail(), partitions))
        if not self.id:
            raise StartError(f"salloc named no job.\nCheck --slurm-arg. It said: {salloc.tail()}")
        await self.learn_hosts()
        self.queued = ""
        if not self.running:
            end, said = await self.ending(), salloc.tail(3)
            kind = NodeFailed if reasons.is_node_failure(end, said) else StartError
            how = end.value if end else "did not start"
            raise kind(f"Job {self.id} {how} while it was queued.\n{said}")

    async def ending(self) -> JobEnd | None:
        """What became of it, or None while it runs."""
        deadline = time.monotonic() + _CLEARING_SECONDS
        while not self.end:
            try:
                await self.refresh(unless_within=0.2)
            except Unanswered:
                break
            if self.running:
                break
            # While it is COMPLETING, only the step's log may tell the cause.
            log = "\n".join(step.tail(50) for step in set(self.steps.values()))
            self.end = reasons.ending(self.info, log)
            if not self.end and (not self.info or time.monotonic() > deadline):
                self.end = JobEnd.CANCELLED if "CANCELLED AT" in log else JobEnd.COMPLETED
            await asyncio.sleep(0 if self.end else 0.5)
        return self.end

    async def stop_steps(self) -> None:
        steps, self.steps, self.places = set(self.steps.values()), {}, {}
        await asyncio.gather(*(step.stop(grace=2.0) for step in steps))

    async def give_back(self) -> bool:
        """Cancel it if it is ours. False if Slurm may still hold it."""
        if not self.ours:
            return True
        if self._salloc:
            await self._salloc.stop()
        if not self._read_id():
            return bool(self._salloc is None or self._salloc.exit.result() > 0)
        try:
            await asyncio.to_thread(self._slurm.run, "scancel", "--quiet", self.id)
        except StartError:
            return False
        return True

    async def _with_exact_reason(self, info: JobInfo) -> JobInfo:
        """Until the scheduler's next round, too much time shows only as PartitionConfig."""
        with contextlib.suppress(Unanswered):
            limit = await asyncio.to_thread(self._slurm.time_limit, info.partition)
            too_long = limit and (info.seconds_left or math.inf) > limit
            if too_long and info.reason == "PartitionConfig":
                return dataclasses.replace(info, reason="PartitionTimeLimit")
        return info

    def _read_id(self) -> str:
        if not self.id and self._salloc:
            found = re.search(r"(?:Pending|Granted) job allocation (\d+)", self._salloc.tail(100))
            self.id = found[1] if found else ""
        return self.id
