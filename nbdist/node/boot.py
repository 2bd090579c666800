"""Where an agent starts. It imports little, so that the import of torch can begin at once."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

from nbdist.protocol.agent_config import AgentConfig, ForkserverConfig
from nbdist.system import processes
from nbdist.system.environment import inheritable

if TYPE_CHECKING:
    from nbdist.protocol.handshake import LauncherTask


@dataclass(frozen=True)
class StartedForkserver:
    recipe: ForkserverConfig
    process: subprocess.Popen[bytes]
    connection: socket.socket
    scratch: str

    @property
    def log(self) -> str:
        return os.path.join(self.scratch, "template.log")


def start_template(recipe: ForkserverConfig, scratch_parent: str) -> StartedForkserver:
    parent = scratch_parent if os.access(scratch_parent, os.W_OK) else None
    scratch = tempfile.mkdtemp(prefix="nbdist-node-", dir=parent)
    ours, theirs = socket.socketpair()
    imports = json.dumps([recipe.preload, recipe.import_path])
    environ = {
        **inheritable(os.environ),
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        **recipe.env,
    }
    with theirs, open(os.path.join(scratch, "template.log"), "ab") as log:
        process = subprocess.Popen(
            processes.python_command(
                sys.executable, "nbdist.node.forkserver", str(theirs.fileno()), scratch, imports
            ),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            cwd=recipe.folder if os.path.isdir(recipe.folder) else None,
            env=environ,
            start_new_session=True,
        )
    return StartedForkserver(recipe, process, ours, scratch)


def main() -> None:
    """Its input has the ticket. An early agent gets the recipe on a line before that."""
    fields = json.loads(sys.stdin.buffer.readline())
    template = _begin(ForkserverConfig(**fields["recipe"]), fields["scratch"])

    from nbdist.node import agent

    if "keys" not in fields:
        fields = json.loads(sys.stdin.buffer.readline())
    agent.run(AgentConfig.from_fields(fields), template, None)


def run(ticket: AgentConfig, task: LauncherTask | None = None) -> NoReturn:
    template = _begin(ticket.recipe, ticket.scratch)

    from nbdist.node import agent

    agent.run(ticket, template, task)


def _begin(recipe: ForkserverConfig, scratch: str) -> StartedForkserver:
    processes.adopt_orphans()
    processes.allow_many_descriptors()
    return start_template(recipe, scratch)
