"""Where an agent starts. It imports little, so that the import of torch can begin at once."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING, NoReturn

from nbdist.node.forkserver_process import ForkserverProcess
from nbdist.protocol.agent_config import AgentConfig, ForkserverConfig
from nbdist.system import processes

if TYPE_CHECKING:
    from nbdist.protocol.handshake import LauncherTask


def main() -> None:
    """Its input has the config. A prestarted agent first gets only the fork server's part."""
    fields = json.loads(sys.stdin.buffer.readline())
    forkserver = _begin(ForkserverConfig(**fields["recipe"]), fields["scratch"])

    from nbdist.node import agent
    from nbdist.options.json_file import decode

    if "keys" not in fields:
        fields = json.loads(sys.stdin.buffer.readline())
    agent.run(decode(AgentConfig, fields, str), forkserver, None)


def run(config: AgentConfig, task: LauncherTask | None = None) -> NoReturn:
    forkserver = _begin(config.recipe, config.scratch)

    from nbdist.node import agent

    agent.run(config, forkserver, task)


def _begin(config: ForkserverConfig, scratch: str) -> ForkserverProcess:
    processes.adopt_orphans()
    processes.allow_many_descriptors()
    return ForkserverProcess(config, scratch)
