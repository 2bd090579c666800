"""A port of the head. Only a client with its keys gets in, and all traffic is encrypted."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

import zmq
import zmq.asyncio
from zmq.utils import z85
from zmq.utils.monitor import parse_monitor_message

from nbdist.protocol.agent_config import Keys
from nbdist.protocol.transport import endpoint
from nbdist.system.tasks import BackgroundTasks


class Server:
    def __init__(self, on_intruder: Callable[[str], None] = lambda address: None) -> None:
        self._on_intruder = on_intruder
        server_public, server_secret = zmq.curve_keypair()
        public, secret = zmq.curve_keypair()
        self.keys = Keys(server_public.decode(), public.decode(), secret.decode())
        self.addresses: list[tuple[str, int]] = []
        # A context has one authenticator, so each server has its own.
        self._context = zmq.asyncio.Context()
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._tasks = BackgroundTasks()
        self._tasks.start(self._admit(z85.decode(public)))
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.curve_server = True
        self._socket.curve_secretkey = server_secret
        self._socket.sndhwm = 0  # a ROUTER would drop what is over the mark
        self._socket.rcvhwm = 16
        self._socket.linger = 0
        self._socket.router_mandatory = True  # so that `send` can tell who is gone
        self._socket.router_handover = True  # an agent's new connection takes its old one's place
        self._tasks.start(
            self._watch(self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL))
        )

    def listen(self, address: str, port: int = 0) -> int:
        """Listen on one more address, at a free port if given 0. Gives the port."""
        self._socket.ipv6 = ":" in address
        self._socket.bind(endpoint(address, port or "*"))
        port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self.addresses.append((address, port))
        return port

    async def stop_listening(self, address: tuple[str, int]) -> None:
        """Also ends the connections that were made to it."""
        self.addresses.remove(address)
        self._socket.ipv6 = ":" in address[0]
        self._socket.unbind(endpoint(*address))
        await asyncio.sleep(0.005)  # ZeroMQ's own thread closes the port

    async def receive(self) -> tuple[bytes, list[memoryview]]:
        """Who sent the next message, and its frames."""
        await asyncio.sleep(0)  # a busy socket must not starve the other tasks
        sender, *frames = await self._socket.recv_multipart(copy=False)
        return sender.bytes, [frame.buffer for frame in frames]

    def send(self, receiver: bytes, message: Any) -> bool:
        """False if the receiver is not connected."""
        return self.send_bytes(receiver, pickle.dumps(message, protocol=5))

    def send_bytes(self, receiver: bytes, *frames: bytes) -> bool:
        if self._socket.closed:
            return False
        sending = self._socket.send_multipart([receiver, *frames], zmq.DONTWAIT, copy=False)
        sent = asyncio.ensure_future(sending)
        return not (sent.done() and sent.exception())

    def close(self) -> None:
        self._tasks.cancel()
        self._context.destroy(linger=0)

    async def _admit(self, allowed: bytes) -> None:
        while True:
            version, request, _, address, *_, key = await self._authenticator.recv_multipart()
            status = b"200" if key == allowed else b"400"
            await self._authenticator.send_multipart([version, request, status, b"", b"", b""])
            if key != allowed:
                self._on_intruder(address.decode(errors="replace"))

    async def _watch(self, monitor: zmq.asyncio.Socket) -> None:
        """Keys that do not fit together fail before the authenticator is asked."""
        while True:
            event = parse_monitor_message(await monitor.recv_multipart())
            if event["value"] == zmq.PROTOCOL_ERROR_ZMTP_CRYPTOGRAPHIC:
                self._on_intruder("")
