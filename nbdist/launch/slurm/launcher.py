"""The Slurm launcher: a job that outlasts restarts, and in it a step with an agent on each node."""

import asyncio
import contextlib
import itertools
import re
import shlex
from dataclasses import replace
from typing import Any

from nbdist.errors import OptionError, StartError
from nbdist.launch.child import Child
from nbdist.launch.slurm import commands, queries, reasons
from nbdist.launch.slurm.guard import Guard
from nbdist.launch.slurm.in_job import JobLauncher
from nbdist.launch.slurm.job import NodeFailed, SlurmJob
from nbdist.launch.slurm.queries import NEEDS_SLURM, JobInfo, Slurm
from nbdist.options.launching import NEW_JOB_OPTIONS, STEP_OPTIONS, by_slurm_arg
from nbdist.options.nodes import NodeCount
from nbdist.options.parser import flag_of
from nbdist.protocol.agent_config import AgentConfig
from nbdist.protocol.handshake import HEAD_UNREACHABLE
from nbdist.system import processes
from nbdist.text.units import count

_EXPLAINING_SECONDS = 5.0
_MOST_FAILED_NODES = 3
_WORTH_KEEPING_SECONDS = 45.0  # with less, --autosave would stop the first cell at once


class SlurmLauncher(JobLauncher):
    """Slurm never grows a job, so each node beyond the minimum has a job of its own."""

    name = "slurm"
    holds_nodes = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._slurm = Slurm(self.origin.environ)
        self._job_name = f"nbdist-{self.cluster_id}"
        self._job_options: dict[str, Any] = {}  # the options that the jobs were got with
        self._per_node = commands.Resources()
        self._size = NodeCount(1, 1)
        self._places = itertools.count()
        self._logs = itertools.count()
        self._guard: Guard | None = None
        self._growing: asyncio.Task[None] | None = None
        self._all_cancelled = True

    @property
    def size(self) -> NodeCount:
        return self._size

    @property
    def queued(self) -> str:
        return next((job.queued for job in self._jobs if job.queued), "")

    @property
    def is_spent(self) -> bool:
        return any(map(self._is_ending, self._jobs))

    def _is_ending(self, job: SlurmJob) -> bool:
        left = job.info.left if job.info and job.ours and self.options.autosave else None
        return left is not None and left < _WORTH_KEEPING_SECONDS

    def agent_settings(self) -> object:
        return super().agent_settings(), self._wanted_job_options()

    def describe(self) -> str:
        options, lines = self.options, []
        if job := self._existing_job():
            nodes = self._size_in(job, self._slurm.job(job)).most
            per_node = commands.step_resources(options)
        else:
            nodes, per_node = (options.nnodes.least if options.nnodes else 1), self._resources()
            salloc = commands.allocation_command(options, per_node, self._job_name, nodes)
            lines.append(shlex.join(salloc))
        apart = commands.has_step_per_node(options, not job)
        hosts = ["NODE"] * (1 if apart else nodes)
        agent = self._agent_at(0, len(hosts), nodes)
        srun = commands.step_command(options, per_node, job or "JOB", hosts, not job, agent)
        lines.append(shlex.join(srun))
        if options.elastic or (apart and nodes > 1):
            more = ", and each beyond the minimum a job, with --nodes=1"
            more *= options.elastic and not job
            lines.append(f"Each node gets a step of its own{more}.")
        return "\n".join(lines)

    async def acquire(self) -> None:
        self._slurm.environ = queries.clean_environment(self.origin.environ)
        if self._jobs and self._jobs[0].ours and self._wanted_job_options() != self._job_options:
            await asyncio.to_thread(self._check_request)  # a slip must not cost the job
        if not await self._keep_jobs():
            await self._give_back(*self._jobs)
            self._job_options = self._wanted_job_options()
        if job_id := self._existing_job():
            job = SlurmJob(self._slurm, job_id)
            await job.learn_hosts()
            self._size = self._size_in(job_id, job.info)
            job.id = job.info.id if job.info else job_id
            self._per_node, self._jobs = commands.step_resources(self.options), [job]
            return
        self._size = self.options.nnodes or NodeCount(1, 1)
        if not self._jobs:
            if inside := self.origin.environ.get("SLURM_JOB_ID"):
                flag = next(flag_of(name) for name in NEW_JOB_OPTIONS if self._job_options[name])
                self.listener.announce(f"{flag} asks for a new job, so job {inside} is not used.")
            self._per_node = await asyncio.to_thread(self._resources)
            await self._submit(self._size.least)

    def launch(self, config: AgentConfig) -> None:
        self._config = config
        self._places = itertools.count()
        for job in self._jobs:
            hosts = job.hosts[: self._size.most - len(self.expected())]
            apart = commands.has_step_per_node(self.options, job.ours)
            for some in [[host] for host in hosts] if apart else [hosts]:
                self._start_step(job, some)
        self.tasks.start(self._watch_time_limits())
        self._grow()

    def expected(self) -> dict[int, str]:
        return {place: host for job in self._jobs for place, host in job.places.items()}

    def has_ended(self, place: int) -> bool:
        return any(job.steps[place].exit.done() for job in self._jobs if place in job.steps)

    async def lost(self, place: int, cause: str) -> str:
        job = next((job for job in self._jobs if place in job.places), None)
        if job is None:
            return cause
        step, end = job.steps[place], None
        with contextlib.suppress(asyncio.TimeoutError):  # the cell waits for this
            end = await asyncio.wait_for(job.ending(), _EXPLAINING_SECONDS)
        log = step.tail() if "error" in step.tail().lower() else ""
        if list(job.steps.values()).count(step) == 1:
            self.tasks.start(step.stop())
        if self.options.elastic:
            job.places.pop(place, None)
            if not job.places and job.ours:
                self.tasks.start(self._give_back(job))
            # To renew a job that was cancelled or ran out is the user's decision.
            if end in (None, reasons.JobEnd.NODE_FAIL):
                self._grow()
        if end:
            return f"Slurm job {job.id} {end.value}."
        return processes.with_log(f"{cause}\nIt was in Slurm job {job.id}.", log)

    async def replenish(self) -> None:
        """First on the nodes that our jobs still hold, where only an agent has died."""
        for job in [job for job in self._jobs if job.running]:
            await job.learn_hosts()
            idle = [host for host in job.hosts if host not in job.places.values()]
            for host in idle[: self._size.most - len(self.expected())] if job.running else ():
                self._start_step(job, [host])
        self._grow()

    async def stop_agents(self) -> None:
        await super().stop_agents()
        await asyncio.gather(*(job.stop_steps() for job in self._jobs))

    async def close(self) -> None:
        await self.stop_agents()
        await self._give_back(*self._jobs)
        if self._guard:
            self._guard.leave(self._all_cancelled)

    def _existing_job(self) -> str | None:
        if any(getattr(self.options, name) for name in NEW_JOB_OPTIONS):
            return None
        return self.options.jobid or self.origin.environ.get("SLURM_JOB_ID")

    def _wanted_job_options(self) -> dict[str, Any]:
        wanted = {name: getattr(self.options, name) for name in (*NEW_JOB_OPTIONS, *STEP_OPTIONS)}
        return {**wanted, "jobid": self._existing_job(), "elastic": self.options.elastic}

    async def _keep_jobs(self) -> bool:
        """Whether the jobs that we hold can serve the options as they now are."""
        if not (self._jobs and self._jobs[0].ours):
            return False
        wanted = self._wanted_job_options()
        if changed := [name for name in wanted if wanted[name] != self._job_options[name]]:
            flag = "--nnodes" if changed[0] == "elastic" else flag_of(changed[0])
            self.listener.announce(f"{flag} has changed, so job {self._jobs[0].id} is given back.")
            return False
        await asyncio.gather(*(job.learn_hosts() for job in self._jobs))
        size, held = self.options.nnodes or NodeCount(1, 1), 0
        for job in list(self._jobs):
            if self._is_ending(job):
                self.listener.announce(f"Job {job.id} is about to end, and is given back.")
                await self._give_back(job)
            elif job.running and held < size.most:
                held += len(job.hosts)
            else:
                await self._give_back(job)
        if self._jobs and held != size.least and not (size.elastic and held > size.least):
            has = f"Job {self._jobs[0].id} has {count(held, 'node')}"
            then = "is given back" if held < size.least else f"keeps {held - size.most} idle"
            self.listener.announce(f"{has}, and {then}.")
        return held >= size.least

    def _size_in(self, job: str, info: JobInfo | None) -> NodeCount:
        """How many nodes to use of a job that is not ours."""
        if info is None or info.state != "RUNNING":
            state = f"is {info.state}" if info else "is not known to Slurm"
            state += f" ({info.reason})" if info and info.reason else ""
            if self.options.jobid:
                raise StartError(f"Job {job} {state}.\n--jobid takes a job of yours that runs.")
            raise StartError(
                f"SLURM_JOB_ID names job {job}, which {state}.\n"
                "Ask for a new job with --partition or --time, or use --launcher local."
            )
        whole = 1 if self.options.standalone else info.nodes
        size = self.options.nnodes or NodeCount(whole, whole)
        if size.least > info.nodes:
            raise OptionError(
                f"Cannot use {size.least} nodes: job {job} has {info.nodes}.\n"
                "Leave --nnodes out, or ask for a new job with --partition or --time."
            )
        return NodeCount(size.least, min(size.most, info.nodes))

    def _check_request(self) -> None:
        self.describe()
        known = self._slurm.partitions()
        if unknown := set(filter(None, (self.options.partition or "").split(","))) - set(known):
            raise OptionError(
                f"Slurm has no partition {min(unknown)}. Job {self._jobs[0].id} is kept.\n"
                f"Choose a --partition among {', '.join(known)}."
            )

    def _resources(self) -> commands.Resources:
        shapes = []
        with contextlib.suppress(StartError):  # salloc will say what is wrong, if anything is
            shapes = self._slurm.shapes(
                self.options.partition or by_slurm_arg(self.options, "partition")
            )
        return commands.resources(self.options, shapes)

    async def _submit(self, nodes: int) -> SlurmJob:
        self._guard = self._guard or Guard(self._job_name, self._slurm.environ)
        taken = list(self.expected().values())
        command = commands.allocation_command(
            self.options, self._per_node, self._job_name, nodes, taken
        )
        log = self.folder / f"salloc-{next(self._logs)}.log"
        self._jobs.append(job := SlurmJob(self._slurm))
        try:
            await job.submit(command, log, self.origin.folder, self._guard.cover)
        except BaseException:
            await self._give_back(job)
            raise
        return job

    async def _give_back(self, *jobs: SlurmJob) -> None:
        # A job stays in the list until it is gone, so that `close` finishes what is interrupted.
        async def give_back(job: SlurmJob) -> None:
            cancelled = await job.give_back()
            self._all_cancelled &= cancelled
            await job.stop_steps()
            if job in self._jobs:
                self._jobs.remove(job)

        await asyncio.gather(*map(give_back, jobs))

    def _agent_at(self, place: int, in_step: int, in_all: int) -> list[str]:
        if self.options.elastic or in_step == in_all:
            return self.agent_command
        return commands.as_one_step(self.agent_command, place, in_all)

    def _start_step(self, job: SlurmJob, hosts: list[str]) -> None:
        places = {next(self._places): host for host in hosts}
        cancel = "unreachable" if job.ours else "never"
        variable = "SLURM_NODEID" if len(hosts) > 1 else ""
        config = replace(
            self._config, place=min(places), place_variable=variable, cancel_job=cancel
        )
        agent = self._agent_at(min(places), len(hosts), self._size.most)
        command = commands.step_command(
            self.options, self._per_node, job.id, hosts, job.ours, agent
        )
        log = self.folder / f"srun-{next(self._logs)}.log"
        where = self.origin.folder, self._slurm.environ
        step = Child(command, log, *where, NEEDS_SLURM, config.to_line())
        job.places.update(places)
        job.steps.update(dict.fromkeys(places, step))
        self.tasks.start(self._watch_step(job, step, places))

    async def _watch_step(self, job: SlurmJob, step: Child, places: dict[int, str]) -> None:
        """Wait for a step's agents, and afterwards say why its job ended."""
        while not places.keys() <= self.arrived:
            if await step.ended(0.2) or re.search(r"srun: error: .*: tasks? \d", step.tail(50)):
                await step.ended(1.0)
                await self._failed_to_start(job, step, places)
                return
        await step.ended()
        if not self.options.elastic and (end := await job.ending()):
            self.listener.report_fault(f"Slurm job {job.id} {end.value}.")

    async def _failed_to_start(self, job: SlurmJob, step: Child, places: dict[int, str]) -> None:
        absent = ", ".join(host for place, host in places.items() if place not in self.arrived)
        log = step.tail()
        if end := await job.ending():
            fact = f"Slurm job {job.id} {end.value} while it was starting."
        elif "Unable to create step" in log:
            fact = f"Slurm refused a step in job {job.id}.\nAsk for no more than the job holds."
        else:
            fact = f"The agents of job {job.id} did not start on {absent}."
            if f"exit code {HEAD_UNREACHABLE}" not in log:
                fact += f"\n{self.what_to_check}"
        if min(places) < self._size.least:
            self.listener.report_fault(processes.with_log(fact, log))
        else:
            self.listener.announce(processes.with_log(fact, log), warning=True)
            job.places.pop(min(places), None)
            if not job.places and job.ours:
                await self._give_back(job)
            if reasons.is_node_failure(end, log):
                self._grow()

    def _grow(self) -> None:
        if not self._existing_job() and (self._growing is None or self._growing.done()):
            self._growing = self.tasks.start(self._queue_for_more())

    async def _queue_for_more(self) -> None:
        """One job at a time, so that each can be kept off the nodes that we have."""
        failures = 0
        for _ in range(self._size.most + _MOST_FAILED_NODES):
            if len(self.expected()) >= self._size.most:
                return
            try:
                job = await self._submit(1)
                self._start_step(job, job.hosts)
            except StartError as error:
                # Slurm may grant the very node that we have lost, before it notices the loss.
                failures += 1
                if not isinstance(error, NodeFailed) or failures > _MOST_FAILED_NODES:
                    self.listener.announce(f"No further node is asked for. {error}", warning=True)
                    return
