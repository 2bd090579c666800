"""What every launcher does."""

from __future__ import annotations

import abc
import asyncio
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Protocol

from nbdist.launch.agent_command import agent_command
from nbdist.options.cluster import ClusterOptions
from nbdist.options.nodes import NodeCount
from nbdist.protocol.agent_config import AgentConfig
from nbdist.protocol.handshake import Handshake
from nbdist.protocol.status import JobStatus, KernelOrigin


class LauncherListener(Protocol):
    def announce(self, text: str, warning: bool = False, now_or_never: bool = False) -> None:
        """Tell the user, in the running cell or else in the next."""

    def report_fault(self, reason: str) -> None:
        """The cluster cannot start, or cannot go on."""


class Launcher(abc.ABC):
    name: str

    def __init__(
        self,
        options: ClusterOptions,
        origin: KernelOrigin,
        cluster_id: str,
        folder: Path,
        listener: LauncherListener,
    ) -> None:
        self.options = options  # a restart replaces these two
        self.origin = origin
        self.cluster_id = cluster_id
        self.folder = folder
        self.listener = listener
        self.queued = ""  # while a scheduler keeps it waiting: how things stand
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def size(self) -> NodeCount | None:
        """How many nodes to expect, once `acquire` is done. None lets the first comers decide."""
        return self.options.nnodes or NodeCount(1, 1)

    @property
    def python(self) -> str:
        return self.options.python or self.origin.python

    @property
    def agent_command(self) -> list[str]:
        return agent_command(self.python, self.options.setup)

    def agent_settings(self) -> object:
        """All that a running agent cannot change."""
        return self.agent_command, self.origin.environ

    @abc.abstractmethod
    def describe(self) -> str:
        """What `acquire` and `launch` would run."""

    async def acquire(self) -> None:  # noqa: B027
        """Get hold of the nodes, keeping what is held if it still suits the options."""

    @abc.abstractmethod
    def launch(self, ticket: AgentConfig) -> None:
        """Start the agents. Raises StartError, or later reports a fault if they do not come."""

    def expected(self) -> dict[int, str]:
        """The hosts that have been launched on, by their places."""
        return {}

    def arrived(self, hello: Handshake) -> None:  # noqa: B027
        """This agent is in. From now on, its end is noticed by its heartbeats."""

    async def lost(self, hello: Handshake) -> str:
        """This agent is gone. Says why, if the launcher knows."""
        return ""

    async def replenish(self) -> None:  # noqa: B027
        """Ask again for nodes that an elastic cluster lacks."""

    async def jobs(self, fresh: bool = False) -> tuple[JobStatus, ...]:
        return ()

    def reminder(self) -> str:
        """What to tell the user at each cell."""
        return ""

    async def stop_agents(self) -> None:
        """End the agents, but keep what was acquired."""
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def close(self) -> None:
        """End the agents, and give back what was held for them."""
        await self.stop_agents()

    def in_background(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a job until the agents are stopped."""
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
