"""The kernel's connection to a head."""

from __future__ import annotations

import itertools
import math
import pickle
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

import zmq

from nbdist.cluster.head_process import HeadProcess
from nbdist.errors import ClusterError, fault_error
from nbdist.protocol import transport
from nbdist.protocol.rpc import Call, Reply

_LIFE_CHECK_MS = 200


class HeadConnection:
    """Calls a head's functions, from any thread. Given no head, it starts one."""

    def __init__(self, process: HeadProcess | None = None, early_agent: bytes = b"") -> None:
        self.token = secrets.token_hex(8)  # tells kernels apart; the secret is in the keys
        self.process = process or HeadProcess.start(self.token, early_agent)
        self._ids = itertools.count()
        self._idle_sockets: list[zmq.Socket[bytes]] = []
        self._closed = False

    def call(self, function: str, /, **kwargs: Any) -> Any:
        """Call `function(head, **kwargs)` in the head, and give its value or raise its error."""
        return self.call_within(math.inf, function, **kwargs)

    def call_within(self, seconds: float, function: str, /, **kwargs: Any) -> Any:
        self._require_alive()
        deadline = time.monotonic() + seconds
        try:
            socket = self._idle_sockets.pop()
        except IndexError:
            socket = zmq.Context.instance().socket(zmq.DEALER)
            transport.connect(socket, "127.0.0.1", self.process.port, self.process.keys)
        try:
            call = Call(next(self._ids), function, kwargs)
            socket.send(pickle.dumps((self.token, call), protocol=5), copy=False)
            while not socket.poll(_LIFE_CHECK_MS):
                self._require_alive()
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"Cluster {self.process.id} did not answer in {seconds:g} s."
                    )
            reply: Reply = pickle.loads(socket.recv(copy=False).buffer)
        except BaseException:
            socket.close()  # its late reply must not answer another call
            raise
        self._idle_sockets.append(socket)
        if self._closed:
            self.close()
        if reply.error is not None:
            raise reply.error
        return reply.value

    def ask_ranks(
        self, function: str, kwargs: Mapping[str, Any], ranks: Sequence[int] | None, seconds: float
    ) -> list[Any]:
        """Call a function on the side threads of these ranks, or of all, even during a cell."""
        request = {"function": function, "kwargs": kwargs, "ranks": ranks}
        return list(self.call_within(seconds, "nbdist.head.requests:ask_ranks", **request))

    def close(self) -> None:
        """Hang up. The head goes on."""
        self._closed = True
        idle, self._idle_sockets = self._idle_sockets, []
        for socket in idle:
            socket.close()

    def _require_alive(self) -> None:
        if self._closed:
            raise ClusterError("This cluster has been stopped.\nStart a new one.")
        if not self.process.alive:
            raise fault_error(self.process.death())
