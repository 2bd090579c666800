"""The kernel's connection to a head."""

from __future__ import annotations

import math
import pickle
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Concatenate

import zmq

from nbdist.cluster.head_process import HeadProcess
from nbdist.cluster.interrupts import Interrupts
from nbdist.errors import IF_SAVED, ClusterError, Interrupted, fault_error
from nbdist.head.api import on_head
from nbdist.protocol import rpc, transport
from nbdist.protocol.rpc import Call, P, R

ASK_SECONDS = 3.0
_LIFE_CHECK_MS = 200
_SILENCE_SECONDS = 10.0


class HeadDied(ClusterError):
    """The head's process has ended. A restart begins a new one."""


class HeadConnection:
    """Calls a head's functions, from any thread. Given no head, it starts one."""

    def __init__(self, process: HeadProcess | None = None, prestart: bytes = b"") -> None:
        self.token = secrets.token_hex(8)  # tells kernels apart; the secret is in the keys
        self.process = process or HeadProcess.start(self.token, prestart)
        self.kept = False  # whether the head outlives this kernel
        self._idle_sockets: list[zmq.Socket[bytes]] = []
        self._closed = False

    def request(
        self,
        function: Callable[Concatenate[Any, P], Awaitable[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> R:
        """Call a function of `on_head` that answers at once, even during a cell."""
        return self.send(rpc.bind_request(function, *args, **kwargs))

    def ask_ranks(
        self, call: Call[R], ranks: Sequence[int] | None = None, seconds: float = ASK_SECONDS
    ) -> list[R]:
        """Make a call on the side threads of these ranks, or of all, even during a cell.

        A rank that holds its GIL cannot answer.
        """
        asking = rpc.bind_request(on_head.requests.ask_ranks, call, ranks, seconds)
        return self.send(asking, seconds + 1)

    def send(
        self, call: Call[R], seconds: float = math.inf, held_back: Interrupts | None = None
    ) -> R:
        """Gives the call's value, or raises its error. An interrupt that is being held back ends
        the wait only once the head has been silent for long."""
        self._require_alive()
        began = time.monotonic()
        try:
            request = rpc.encode(0, call)  # a socket has one call under way, so it needs no id
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise ClusterError(
                f"A value cannot be sent to the cluster: {error}.\nPass a plain one, or push it."
            ) from None
        try:
            socket = self._idle_sockets.pop()
        except IndexError:
            socket = zmq.Context.instance().socket(zmq.DEALER)
            transport.connect(socket, "127.0.0.1", self.process.port, self.process.keys)
        try:
            socket.send_multipart([self.token.encode(), request], copy=False)
            while not socket.poll(_LIFE_CHECK_MS):
                self._require_alive()
                waited = time.monotonic() - began
                if held_back and held_back.count and waited > _SILENCE_SECONDS:
                    raise Interrupted(
                        f"The head (process {self.process.pid}) has not answered for {waited:.0f} "
                        "s, so what it was asked may still run.\n"
                        "It may be suspended. %nbdist logs --head shows what it did last."
                    )
                if waited > seconds:
                    raise ClusterError(
                        f"Cluster {self.process.id} did not answer in {seconds:g} s."
                    )
            reply = socket.recv(copy=False).buffer
        except BaseException:
            socket.close()  # its late reply must not answer another call
            raise
        self._idle_sockets.append(socket)
        if self._closed:
            self.close()
        result: R = rpc.result_of(reply)
        return result

    def close(self) -> None:
        """Hang up. The head goes on."""
        self._closed = True
        self._close_idle_sockets()

    def _close_idle_sockets(self) -> None:
        idle, self._idle_sockets = self._idle_sockets, []
        for socket in idle:
            socket.close()

    def _require_alive(self) -> None:
        if self._closed:
            raise ClusterError("This cluster has been stopped.\nStart a new one.")
        if not self.process.alive:
            self._close_idle_sockets()  # or they dial whoever gets its port next
            way_back = self.process.way_back() or IF_SAVED
            raise HeadDied(str(fault_error(self.process.death(), way_back)))
