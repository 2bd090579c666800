"""An agent that a new head starts before its own imports, so that torch loads meanwhile.

The kernel orders one when the ranks are sure to run on this machine. The local launcher then takes
it in place of a new one, and gives it its ticket.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist.system import processes

LOG = "agent.log"

_waiting: dict[str, subprocess.Popen[bytes]] = {}  # by how it was started


def order(
    command: Sequence[str], folder: str, environ: Mapping[str, str], recipe: Mapping[str, Any]
) -> bytes:
    return json.dumps([command, folder, environ, recipe]).encode()


def start(order: bytes, scratch: str) -> None:
    """A failure is left for the launcher to meet again, and to explain."""
    command, folder, environ, recipe = json.loads(order)
    with contextlib.suppress(OSError):
        agent = processes.start_logged(command, os.path.join(scratch, LOG), folder, environ)
        assert agent.stdin
        agent.stdin.write(json.dumps({"recipe": recipe, "scratch": scratch}).encode() + b"\n")
        agent.stdin.flush()
        _waiting[json.dumps([command, folder, environ])] = agent


def take(
    command: Sequence[str], folder: str, environ: Mapping[str, str]
) -> subprocess.Popen[bytes] | None:
    """The waiting agent, if it was started in this very way. Any other is ended."""
    agent = _waiting.pop(json.dumps([command, folder, environ]), None)
    while _waiting:
        with _waiting.popitem()[1] as other:
            other.kill()
    return agent
