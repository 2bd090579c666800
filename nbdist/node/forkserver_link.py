"""The agent's handle on its fork server."""

import asyncio
import shutil
import socket
import sys
from collections.abc import Callable
from typing import Any

from nbdist.errors import StartError
from nbdist.node import forkserver
from nbdist.node.forkserver_process import ForkserverProcess
from nbdist.protocol import transport
from nbdist.protocol.events import Runtime
from nbdist.system import processes


class ForkserverLink:
    def __init__(
        self,
        started: ForkserverProcess,
        on_child_exit: Callable[[int, int], None],
        on_death: Callable[[int], None],
    ) -> None:
        self.started = started
        self._on_child_exit = on_child_exit
        self._on_death = on_death
        self._loop = asyncio.get_running_loop()
        self._runtime: asyncio.Future[Runtime] = self._loop.create_future()
        self._answers = [self._runtime]  # the fork server answers in the order that it is asked
        self._gone = self._outlasts = False
        self._loop.add_reader(started.connection, self._read)

    async def runtime(self) -> Runtime:
        """Wait for the imports. Raises StartError if they fail."""
        return await asyncio.shield(self._runtime)

    async def is_current(self) -> bool:
        """Whether it lives, and no file that it imported has changed since."""
        if not self._runtime.done():
            return True
        return not self._gone and bool(await self._ask(forkserver.CHECK, []))

    async def outlast_warnings(self, wanted: bool) -> None:
        if wanted != self._outlasts:
            self._outlasts = wanted
            await self._ask(forkserver.OUTLAST if wanted else forkserver.SUCCUMB, [])

    def fork(self, role: bytes, descriptors: list[int]) -> asyncio.Future[int]:
        """Ask for a child that owns copies of the descriptors, and get its process id."""
        return self._ask(role, descriptors)

    def kill_children(self) -> None:
        if self.started.process.returncode is None:
            processes.kill_descendants(self.started.process.pid)

    def close(self) -> None:
        self._stop_reading()
        self.kill_children()
        self.started.process.kill()
        self.started.process.wait()
        shutil.rmtree(self.started.scratch, ignore_errors=True)

    def _ask(self, request: bytes, descriptors: list[int]) -> asyncio.Future[Any]:
        if self._gone:
            raise self._failure()
        socket.send_fds(self.started.connection, [request], descriptors)
        self._answers.append(self._loop.create_future())
        return self._answers[-1]

    def _read(self) -> None:
        try:
            message = transport.receive(self.started.connection)
        except EOFError:
            self._stop_reading()
            status = self.started.process.wait()
            for answer in self._answers:
                if not answer.done():
                    answer.set_exception(self._failure())
            if self._runtime.exception() is None:
                self._on_death(status)
            return
        if isinstance(message, tuple):
            self._on_child_exit(*message)
        elif not (answer := self._answers.pop(0)).done():
            answer.set_result(message)

    def _stop_reading(self) -> None:
        if not self._gone:
            self._gone = True
            self._loop.remove_reader(self.started.connection)
            self.started.connection.close()

    def _failure(self) -> StartError:
        ended = processes.describe_exit(self.started.process.returncode)
        message = (
            f"Cannot start ranks on {socket.gethostname()}: the process that imports torch and "
            f"the --preload modules {ended}.\n"
            f"Check that {sys.executable} can import them."
        )
        return StartError(processes.with_log(message, processes.log_tail(self.started.log)))
