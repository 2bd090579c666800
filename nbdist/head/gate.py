"""A port of the head. Only a client with its keys gets in, and all traffic is encrypted."""

from __future__ import annotations

import asyncio
import pickle
from typing import Any

import zmq
import zmq.asyncio
from zmq.utils import z85

from nbdist.curve import endpoint
from nbdist.ticket import Keys


class Gate:
    def __init__(self) -> None:
        server_public, server_secret = zmq.curve_keypair()
        public, secret = zmq.curve_keypair()
        self.keys = Keys(server_public.decode(), public.decode(), secret.decode())
        self.addresses: list[tuple[str, int]] = []
        # A context has one authenticator, so each gate has its own.
        self._context = zmq.asyncio.Context()
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")
        self._admitting = asyncio.create_task(self._admit(z85.decode(public)))
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.curve_server = True
        self._socket.curve_secretkey = server_secret
        self._socket.sndhwm = 0  # a ROUTER would drop what is over the mark
        self._socket.rcvhwm = 16
        self._socket.linger = 0

    def listen(self, address: str, port: int = 0) -> int:
        """Listen on one more address, at a free port if given 0. Gives the port."""
        self._socket.ipv6 = ":" in address
        self._socket.bind(endpoint(address, port or "*"))
        port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self.addresses.append((address, port))
        return port

    async def receive(self) -> tuple[bytes, Any]:
        """The next message, and who sent it."""
        await asyncio.sleep(0)  # a busy socket must not starve the other tasks
        sender, payload = await self._socket.recv_multipart(copy=False)
        return sender.bytes, pickle.loads(payload.buffer)

    def send(self, receiver: bytes, message: Any) -> None:
        if not self._socket.closed:
            self._socket.send_multipart([receiver, pickle.dumps(message, protocol=5)], copy=False)

    def close(self) -> None:
        self._admitting.cancel()
        self._context.destroy(linger=0)

    async def _admit(self, allowed: bytes) -> None:
        while True:
            version, request, *_, key = await self._authenticator.recv_multipart()
            status = b"200" if key == allowed else b"400"
            await self._authenticator.send_multipart([version, request, status, b"", b"", b""])
