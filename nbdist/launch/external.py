"""Agents that the user starts, by hand or with any launcher."""

import contextlib
import os
import shlex
from pathlib import Path

from nbdist.errors import StartError
from nbdist.launch import join_file
from nbdist.launch.launcher import Launcher
from nbdist.options.launching import is_static
from nbdist.options.nodes import NodeCount
from nbdist.protocol.agent_config import AgentConfig


class ExternalLauncher(Launcher):
    name = "external"
    started_by_user = True

    _written: tuple[Path, AgentConfig] | None = None

    @property
    def size(self) -> NodeCount | None:
        return NodeCount(1, 1) if self.options.standalone else self.options.nnodes

    @property
    def _path(self) -> Path:
        # Of all folders, the home is likeliest to be on the nodes too.
        default = os.path.expanduser(f"~/.nbdist/join-{self.cluster_id}.json")
        return Path(self.options.join_file or default)

    def agent_settings(self) -> object:
        return self._path

    def describe(self) -> str:
        command = shlex.join(["nbdist", "join", str(self._path)])
        if is_static(self.options) and self.size and self.size.most > 1:
            command += " --node-rank K"
        return f"Run this on each node, or for each rank under torchrun, srun or mpirun:\n{command}"

    def launch(self, config: AgentConfig) -> None:
        if not self.options.join_file:
            with contextlib.suppress(OSError):  # writing will say what is wrong
                self._path.parent.mkdir(mode=0o700, exist_ok=True)
        join_file.write(self._path, config)
        self._written = self._path, config
        self.listener.announce(self.describe())

    async def replenish(self) -> None:
        self.listener.announce(self.describe())

    async def stop_agents(self) -> None:
        if self._written:
            (path, config), self._written = self._written, None
            with contextlib.suppress(OSError, StartError):
                if join_file.read(path).keys == config.keys:  # or a later cluster has taken it over
                    path.unlink()
