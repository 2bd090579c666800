"""The client's end of an encrypted link to the head."""

from __future__ import annotations

from typing import Any

import zmq

from nbdist.ticket import Keys


def endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def connect(socket: zmq.Socket[Any], address: str, port: int, keys: Keys) -> None:
    socket.curve_serverkey = keys.server_public.encode()
    socket.curve_publickey = keys.public.encode()
    socket.curve_secretkey = keys.secret.encode()
    socket.linger = 0
    socket.ipv6 = ":" in address
    socket.connect(endpoint(address, port))
