"""A rank's two threads: the main one runs cells, and the side one answers while it does."""

import asyncio
import atexit
import contextlib
import gc
import io
import os
import select
import socket
import sys
import threading
from collections import deque
from typing import NoReturn

from nbdist.errors import ClusterError
from nbdist.protocol import transport
from nbdist.protocol.rpc import Call, Dispatcher, is_for_side_thread
from nbdist.rank import descriptors, execute, limits, setup
from nbdist.rank.shell import debugger, import_path, interpreter, output, patches, prompts
from nbdist.rank.shell.tracebacks import format_exception

_FLUSH_SECONDS = 0.2  # how long an unfinished line may stay unseen during a cell


def prepare(scratch: str, path: list[str]) -> None:
    """In the fork server: all that the ranks have in common."""
    patches.use_text_bars()
    patches.find_classes_in_cells()
    interpreter.create(scratch)
    setup.import_torch()
    import_path.extend(path)


def serve(connection: int, pipe: int) -> NoReturn:
    output.capture(pipe)
    execute.handle_interrupts()
    prompts.install()
    debugger.install()
    agent = socket.socket(fileno=connection)
    agent.setblocking(True)  # whatever default timeout an import has set
    loop = _RankLoop(agent)
    limits.install()
    descriptors.install()
    loop.run()


class _LastingLoop(asyncio.SelectorEventLoop):
    def close(self) -> None:
        """Scripts end with this, but the rank needs its loop."""


class _RankLoop:
    def __init__(self, agent: socket.socket) -> None:
        self._agent = agent
        self._sending = threading.Lock()
        self._main, self._side = (
            Dispatcher(run, lambda error: ClusterError(format_exception(error)))
            for run in (execute.run_call, Call.run)
        )
        self._calls: deque[bytearray] = deque()
        self._loop = _LastingLoop()
        self._idle = False
        self._pid = os.getpid()
        os.register_at_fork(after_in_child=agent.close)

    def run(self) -> NoReturn:
        threading.Thread(target=self._listen, name="nbdist-side", daemon=True).start()
        interpreter.current().use_loop(self._loop)
        while True:
            while self._calls:
                with limits.lifted():
                    self._main.answer(self._calls[0], self._send_after_output)
                self._calls.popleft()
            # Between cells the loop serves ipyparallel and the user's tasks. A cell runs outside
            # it, so that asyncio.run works as it does in a script.
            asyncio.set_event_loop(self._loop)
            self._idle = True
            if not self._calls:
                with contextlib.suppress(KeyboardInterrupt, SystemExit):
                    self._loop.run_forever()
            self._idle = False

    def _listen(self) -> NoReturn:
        try:
            while True:
                while not self._readable(_FLUSH_SECONDS if self._calls else None):
                    output.flush()
                with limits.lifted_if_reached():
                    self._take(transport.receive_bytes(self._agent))
        except (EOFError, OSError):
            _leave()

    def _take(self, call: bytearray) -> None:
        if is_for_side_thread(call):
            self._side.answer(call, self._send)
        else:
            self._calls.append(call)
            if self._idle:
                self._loop.call_soon_threadsafe(self._wake)

    def _readable(self, seconds: float | None) -> bool:
        poller = select.poll()
        poller.register(self._agent, select.POLLIN)
        return bool(poller.poll(seconds and seconds * 1000))

    def _wake(self) -> None:
        if self._idle:
            self._loop.stop()

    def _send_after_output(self, reply: bytes) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # the cell forked, and this is the child
        output.flush()
        self._send(reply)

    def _send(self, reply: bytes) -> None:
        with self._sending, contextlib.suppress(OSError):
            transport.send_bytes(self._agent, reply)


def _leave() -> NoReturn:
    """Do what a script's end does for the user: exit handlers, and flushing open files."""
    try:
        for found in gc.get_objects():
            if type(found) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    found.flush()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(0)
