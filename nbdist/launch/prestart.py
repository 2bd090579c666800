"""An agent that a new head starts before its own imports, so that torch loads meanwhile.

The kernel orders one when the ranks are sure to run on this machine. The local launcher then takes
it in place of a new one, and gives it its config.
"""

import contextlib
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist.system import processes

LOG = "agent.log"


def order(
    command: Sequence[str], folder: str, environ: Mapping[str, str], forkserver: Mapping[str, Any]
) -> bytes:
    return json.dumps([command, folder, environ, forkserver]).encode()


class PrestartedAgent:
    def __init__(self, order: bytes, scratch: str) -> None:
        """A failure is left for the launcher to meet again, and to explain."""
        command, folder, environ, forkserver = json.loads(order)
        self._started_with = command, folder, environ
        self._process: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(OSError):
            agent = processes.start_logged(command, os.path.join(scratch, LOG), folder, environ)
            assert agent.stdin
            line = json.dumps({"recipe": forkserver, "scratch": scratch})  # as in `AgentConfig`
            agent.stdin.write(f"{line}\n".encode())
            agent.stdin.flush()
            self._process = agent

    def take(
        self, command: list[str], folder: str, environ: Mapping[str, str]
    ) -> subprocess.Popen[bytes] | None:
        """Its process, once, if it was started in this very way. Otherwise that is ended."""
        agent, self._process = self._process, None
        if agent and (command, folder, environ) != self._started_with:
            with agent:
                agent.kill()
            return None
        return agent
