"""How messages travel: with their length on a node's private sockets, and by ZeroMQ to the head."""

from __future__ import annotations

import pickle
import socket
import struct
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import zmq

    from nbdist.protocol.agent_config import Keys

LENGTH = struct.Struct("!Q")


def with_length(payload: bytes) -> tuple[bytes, ...]:
    """A small payload takes one write, and a large one is not copied."""
    header = LENGTH.pack(len(payload))
    return (header + payload,) if len(payload) < 65536 else (header, payload)


def send_bytes(connection: socket.socket, payload: bytes) -> None:
    for part in with_length(payload):
        connection.sendall(part)


def receive_bytes(connection: socket.socket) -> bytearray:
    """The next message. Raises EOFError once the other side has gone."""
    (length,) = LENGTH.unpack(_read(connection, LENGTH.size))
    return _read(connection, length)


def send(connection: socket.socket, message: Any) -> None:
    send_bytes(connection, pickle.dumps(message))


def receive(connection: socket.socket) -> Any:
    return pickle.loads(receive_bytes(connection))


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


def connect(client: zmq.Socket[Any], address: str, port: int, keys: Keys) -> None:
    """To the head, encrypted with CURVE."""
    client.curve_serverkey = keys.server_public.encode()
    client.curve_publickey = keys.public.encode()
    client.curve_secretkey = keys.secret.encode()
    client.linger = 0
    client.ipv6 = ":" in address
    client.connect(endpoint(address, port))
