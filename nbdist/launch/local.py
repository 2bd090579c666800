"""One agent, on this machine."""

from __future__ import annotations

import asyncio
import contextlib
import subprocess
from collections.abc import Callable
from pathlib import Path

from nbdist import processes
from nbdist.errors import StartError
from nbdist.launch.command import agent_command
from nbdist.options.cluster import ClusterOptions
from nbdist.reports import Origin
from nbdist.ticket import Ticket

_PATIENCE_SECONDS = 3.0


class LocalLauncher:
    head_address = "127.0.0.1"

    def __init__(self, options: ClusterOptions, origin: Origin, folder: Path) -> None:
        self._python = options.python or origin.python
        self._setup = options.setup
        self._origin = origin
        self._log = folder / "agent.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._waiting: asyncio.Future[int]

    def launch(self, ticket: Ticket) -> None:
        command = agent_command(self._python, self._setup)
        try:
            with open(self._log, "wb") as log:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    bufsize=0,
                    cwd=self._origin.folder,
                    env=self._origin.environ,
                    start_new_session=True,
                )
        except OSError as error:
            raise StartError(
                f"Cannot run {command[0]}: {error.strerror}.\n"
                "Give --python the path of a Python that has torch and ipyparallel."
            ) from None
        self._waiting = asyncio.get_running_loop().run_in_executor(None, self._process.wait)
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `ended` will say why
            self._process.stdin.write(ticket.to_line())

    async def ended(self, started: Callable[[], bool]) -> str:
        how = processes.describe_exit(await asyncio.shield(self._waiting))
        fact = f"The agent on this machine {how}."
        if not started():
            fix = f"that {self._python} is a Python 3.10 or later with nbdist's dependencies"
            fix = f"the --setup command, and {fix}" if self._setup else fix
            fact = f"The ranks' Python did not start: it {how}.\nCheck {fix}."
        return processes.with_log(fact, processes.log_tail(self._log))

    async def close(self) -> None:
        if self._process is None:
            return
        assert self._process.stdin
        self._process.stdin.close()
        self._process.terminate()
        await asyncio.wait([self._waiting], timeout=_PATIENCE_SECONDS)
        if not self._waiting.done():
            processes.kill_descendants(self._process.pid)
            self._process.kill()
        await self._waiting
