"""What every launcher does. A new one is a subclass, and a case in `choice.py`."""

import abc
from pathlib import Path
from typing import Protocol

from nbdist.launch.agent_command import agent_command
from nbdist.launch.prestart import PrestartedAgent
from nbdist.options.cluster import ClusterOptions
from nbdist.options.nodes import NodeCount
from nbdist.protocol.agent_config import AgentConfig
from nbdist.protocol.status import JobStatus, KernelOrigin
from nbdist.system.tasks import BackgroundTasks


class LauncherListener(Protocol):
    def announce(self, text: str, warning: bool = False, now_or_never: bool = False) -> None:
        """Tell the user, in the running cell or else in the next."""

    def report_fault(self, reason: str) -> None:
        """The cluster cannot start, or cannot go on."""


class Launcher(abc.ABC):
    name: str  # only to show: code asks for one of the capabilities below
    # Its agents may be on other machines, so they look for the head and send it heartbeats.
    remote = True
    # The user starts its agents. So they come at any time, choose their node ranks, speak to a
    # terminal, and cannot be launched again.
    started_by_user = False
    # It has queued for its nodes, so a restart stays with it unless another is named.
    holds_nodes = False

    listener: LauncherListener  # the head sets these two; `describe` needs neither
    prestarted: PrestartedAgent | None

    def __init__(
        self, options: ClusterOptions, origin: KernelOrigin, cluster_id: str, folder: Path
    ) -> None:
        self.options = options  # a restart replaces these two
        self.origin = origin
        self.cluster_id = cluster_id
        self.folder = folder
        self.arrived: set[int] = set()  # the places whose agents the head has let in
        self.tasks = BackgroundTasks()  # they run until the agents are stopped

    @property
    def size(self) -> NodeCount | None:
        """How many nodes to expect, once `acquire` is done. None lets the first comers decide."""
        return self.options.nnodes or NodeCount(1, 1)

    @property
    def queued(self) -> str:
        """While a scheduler keeps it waiting: how things stand."""
        return ""

    @property
    def is_spent(self) -> bool:
        """Whether its nodes are about to go, so that a restart should get others."""
        return False

    @property
    def python(self) -> str:
        return self.options.python or self.origin.python

    @property
    def agent_command(self) -> list[str]:
        return agent_command(self.python, self.options.setup)

    @property
    def what_to_check(self) -> str:
        """The fix for an agent that did not start."""
        setup = "the --setup command, and " if self.options.setup else ""
        python = f"{self.python} is a Python 3.10 or later with nbdist's dependencies"
        return f"Check {setup}that {python}."

    def agent_settings(self) -> object:
        """All that a running agent cannot change."""
        return self.agent_command, self.origin.environ

    @abc.abstractmethod
    def describe(self) -> str:
        """What `acquire` and `launch` would run."""

    async def acquire(self) -> None:  # noqa: B027
        """Get hold of the nodes, keeping what is held if it still suits the options."""

    @abc.abstractmethod
    def launch(self, config: AgentConfig) -> None:
        """Start the agents. Raises StartError, or later reports a fault if they do not come."""

    def expected(self) -> dict[int, str]:
        """The hosts that have been launched on, by their places."""
        return {}

    def has_ended(self, place: int) -> bool:
        """Whether a silent agent is known never to come back."""
        return False

    async def lost(self, place: int, cause: str) -> str:
        """This agent is gone. Gives the head's `cause`, or a better one if the launcher knows."""
        return cause

    async def replenish(self) -> None:  # noqa: B027
        """Ask again for nodes that an elastic cluster lacks."""

    async def jobs(self, fresh: bool = False) -> tuple[JobStatus, ...]:
        return ()

    def reminder(self) -> str:
        """What to tell the user at each cell."""
        return ""

    async def stop_agents(self) -> None:
        """End the agents, but keep what was acquired."""
        await self.tasks.cancel()
        self.arrived.clear()

    async def close(self) -> None:
        """End the agents, and give back what was held for them."""
        await self.stop_agents()
