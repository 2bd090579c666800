"""The agent's handle on one rank: its socket, its output pipe and its signals."""

import asyncio
import contextlib
import fcntl
import os
import re
import signal
import socket
from collections import deque
from collections.abc import Callable
from pathlib import Path

from nbdist.node import oom
from nbdist.protocol import transport
from nbdist.protocol.events import Answer, Began, Exited, RankEvent
from nbdist.protocol.frames import FrameReader
from nbdist.system import processes
from nbdist.system.files import read_text
from nbdist.system.tasks import reporting

_PIPE_BYTES = 256 * 1024
_GATHER_SECONDS = 0.02  # between reads of a pipe, so that a flood comes in few pieces


class RankLink:
    def __init__(
        self,
        pid: int,
        connection: socket.socket,
        pipe: int,
        emit: Callable[[list[RankEvent]], None],
        congested: Callable[[], bool],
    ) -> None:
        self.pid = pid
        self._connection = connection
        self._pipe = pipe
        self._emit = emit
        self._congested = congested
        self._loop = asyncio.get_running_loop()
        self._frames = FrameReader(pid)
        self._received = bytearray()
        self._unsent: deque[memoryview] = deque()
        self._resume: asyncio.TimerHandle | None = None
        self._began = 0
        self._interrupt_at: int | None = None
        self._oom = oom.watch()
        connection.setblocking(False)
        os.set_blocking(pipe, False)
        with contextlib.suppress(AttributeError, OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._loop.add_reader(connection, self._read_answers)
        self._loop.add_reader(pipe, self._gather_output)

    def send(self, call: bytes) -> None:
        idle = not self._unsent
        self._unsent += map(memoryview, transport.with_length(call))
        if idle:
            self._write()

    def interrupt(self, run: int) -> None:
        """Interrupt the rank's nth RunRequest, as soon as it has begun."""
        if self._began < run:
            self._interrupt_at = run
            return
        self._interrupt_at = None
        if self._began > run:
            return
        ignored, caught = self._treatment_of_interrupts()
        with contextlib.suppress(ProcessLookupError):
            # Its children, DataLoader workers among them, are spared unless it waits in
            # os.system, which ignores the signal until the child has ended.
            if ignored:
                os.killpg(self.pid, signal.SIGINT)
            elif caught:  # or it would end the rank, which has another way to interrupt itself
                processes.interrupt_main_thread(self.pid)

    def hang_up(self) -> None:
        """Tell the rank to run its exit handlers and leave."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(self.pid, signal.SIGKILL)

    def exited(self, status: int) -> None:
        """Pass on the rank's last words, and end what it left running."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        with reporting("The last output of a rank was dropped"):  # its exit must still be told
            while self._read_answers():
                pass
            self._drain()
        self._emit([Exited(status, self._oom.killed(status))])
        self.close()

    def close(self) -> None:
        if self._resume:
            self._resume.cancel()
        self._loop.remove_reader(self._connection)
        self._loop.remove_writer(self._connection)
        self._loop.remove_reader(self._pipe)
        self._connection.close()
        os.close(self._pipe)

    def _write(self, was_blocked: bool = False) -> None:
        try:
            while self._unsent:
                sent = self._connection.send(self._unsent[0])
                self._unsent[0] = self._unsent[0][sent:]
                if not self._unsent[0]:
                    self._unsent.popleft()
        except BlockingIOError:
            self._loop.add_writer(self._connection, self._write, True)
            return
        except OSError:
            self._unsent.clear()  # the rank has died, which the fork server will report
        if was_blocked:
            self._loop.remove_writer(self._connection)

    def _read_answers(self) -> bool:
        try:
            data = self._connection.recv(_PIPE_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._loop.remove_reader(self._connection)
            return False
        self._received += data
        while len(self._received) >= transport.LENGTH.size:
            end = transport.LENGTH.size + transport.LENGTH.unpack_from(self._received)[0]
            if len(self._received) < end:
                break
            self._drain()  # what the rank printed before it answered comes first
            self._emit([Answer(bytes(memoryview(self._received)[transport.LENGTH.size : end]))])
            del self._received[:end]
        return True

    def _gather_output(self) -> None:
        # While the head lags the pipe stays unread, which slows the rank instead of filling memory.
        count = 0 if self._congested() else self._read_output()
        if count is None:
            self._loop.remove_reader(self._pipe)
        elif count < 32768:
            self._loop.remove_reader(self._pipe)
            self._resume = self._loop.call_later(
                _GATHER_SECONDS, self._loop.add_reader, self._pipe, self._gather_output
            )

    def _drain(self) -> None:
        count = self._read_output()
        if (count or 0) < _PIPE_BYTES and (rest := self._frames.finish()):
            self._emit(rest)

    def _read_output(self) -> int | None:
        """Read all that is in the pipe. Gives the number of bytes, or None at its end."""
        try:
            data = os.read(self._pipe, _PIPE_BYTES)
        except BlockingIOError:
            return 0
        if events := self._frames.feed(data):
            self._emit(events)
            self._began += events.count(Began())
            if self._interrupt_at is not None:
                self.interrupt(self._interrupt_at)
        return len(data) or None

    def _treatment_of_interrupts(self) -> tuple[bool, bool]:
        """Whether SIGINT is ignored, and whether it is caught."""
        status = read_text(Path(f"/proc/{self.pid}/status"))
        masks = dict(re.findall(r"^Sig(Ign|Cgt):\s*(\w+)", status, re.MULTILINE))
        has = {kind: bool(int(mask, 16) >> (signal.SIGINT - 1) & 1) for kind, mask in masks.items()}
        return has.get("Ign", False), has.get("Cgt", True)
