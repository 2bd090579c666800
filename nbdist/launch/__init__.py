"""Ways to start one agent on each node."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from nbdist.options.cluster import ClusterOptions
from nbdist.reports import Origin
from nbdist.ticket import Ticket


class Launcher(Protocol):
    head_address: str  # where the head must listen for the agents

    def launch(self, ticket: Ticket) -> None:
        """Start the agents. Raises StartError."""

    async def ended(self, started: Callable[[], bool]) -> str:
        """Wait until an agent ends by itself, and say why."""

    async def close(self) -> None:
        """End the agents, and give back what was held for them."""


def launcher_for(options: ClusterOptions, origin: Origin, folder: Path) -> Launcher:
    from nbdist.launch.local import LocalLauncher

    return LocalLauncher(options, origin, folder)
