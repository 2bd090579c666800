"""Messages on the private sockets between an agent, its template and its ranks."""

from __future__ import annotations

import pickle
import socket
import struct
from typing import Any

import zmq

from nbdist.protocol.agent_config import Keys

LENGTH = struct.Struct("!Q")


def send(connection: socket.socket, message: Any) -> None:
    for part in with_length(pickle.dumps(message, protocol=5)):
        connection.sendall(part)


def with_length(payload: bytes) -> tuple[bytes, ...]:
    """A small payload takes one write, and a large one is not copied."""
    header = LENGTH.pack(len(payload))
    return (header + payload,) if len(payload) < 65536 else (header, payload)


def receive(connection: socket.socket) -> Any:
    """The next message. Raises EOFError once the other side has gone."""
    (length,) = LENGTH.unpack(_read(connection, LENGTH.size))
    return pickle.loads(_read(connection, length))


def _read(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    missing = memoryview(data)
    while missing:
        try:
            arrived = connection.recv_into(missing)
        except ConnectionError:
            arrived = 0
        if not arrived:
            raise EOFError
        missing = missing[arrived:]
    return data


def endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def connect(socket: zmq.Socket[Any], address: str, port: int, keys: Keys) -> None:
    socket.curve_serverkey = keys.server_public.encode()
    socket.curve_publickey = keys.public.encode()
    socket.curve_secretkey = keys.secret.encode()
    socket.linger = 0
    socket.ipv6 = ":" in address
    socket.connect(endpoint(address, port))
