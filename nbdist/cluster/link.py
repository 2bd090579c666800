"""The kernel's connection to a head."""

from __future__ import annotations

import itertools
import json
import os
import pickle
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from typing import Any

import zmq

from nbdist import curve, processes
from nbdist.errors import ClusterError, StartError, fault_error
from nbdist.messages import Call, Reply
from nbdist.ticket import Keys

_LIFE_CHECK_MS = 200
_STOP_SECONDS = 20.0


class HeadLink:
    """Starts a head, and calls its functions from any thread."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(4)
        try:
            self.folder = tempfile.mkdtemp(prefix=f"nbdist-{self.id}-")
        except OSError as error:
            raise StartError(
                f"Cannot make a folder for the cluster's logs: {error}.\n"
                "Set TMPDIR to a folder with room that you can write to."
            ) from None
        self._log = os.path.join(self.folder, "head.log")
        self._ids = itertools.count()
        self._idle_sockets: list[zmq.Socket[bytes]] = []
        self._closing = threading.Lock()
        self._closed = False
        command = processes.python_command(
            sys.executable, "nbdist.head.main", self.id, self.folder, str(os.getpid())
        )
        with open(self._log, "wb") as log:
            # A session of its own keeps Jupyter's interrupts, which go to the group, from it.
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                start_new_session=True,
            )
        assert self._process.stdout
        with self._process.stdout as announcement:
            line = announcement.readline()
        if not line:
            self._process.wait()
            reason = self._death()
            self.close()
            raise StartError(reason)
        address = json.loads(line)
        self._port, self._keys = address["port"], Keys(**address["keys"])

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, function: str, /, **kwargs: Any) -> Any:
        """Call `function(head, **kwargs)` in the head, and give its value or raise its error."""
        self._require_alive()
        try:
            socket = self._idle_sockets.pop()
        except IndexError:
            socket = zmq.Context.instance().socket(zmq.DEALER)
            curve.connect(socket, "127.0.0.1", self._port, self._keys)
        try:
            call = Call(next(self._ids), function, kwargs)
            socket.send(pickle.dumps(call, protocol=5), copy=False)
            while not socket.poll(_LIFE_CHECK_MS):
                self._require_alive()
            reply: Reply = pickle.loads(socket.recv(copy=False).buffer)
        except BaseException:
            socket.close()  # its late reply must not answer another call
            raise
        self._idle_sockets.append(socket)
        if reply.error is not None:
            raise reply.error
        return reply.value

    def close(self) -> None:
        """End the head, which ends all else, and wait until it has."""
        with self._closing:
            self._closed = True
            self._process.terminate()
            try:
                self._process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                processes.kill_descendants(self._process.pid)
                self._process.kill()
                self._process.wait()
            while self._idle_sockets:
                self._idle_sockets.pop().close()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _require_alive(self) -> None:
        if self._closed:
            raise ClusterError("This cluster has been stopped.\nStart a new one.")
        if not self.alive:
            raise fault_error(self._death())

    def _death(self) -> str:
        fact = f"The cluster's head {processes.describe_exit(self._process.returncode)}."
        return processes.with_log(fact, processes.log_tail(self._log))
