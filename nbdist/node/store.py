"""torch's TCPStore, in a process of its own so that every rank can be replaced."""

import signal
import socket

import torch.distributed as dist

from nbdist.system import dns


def serve(descriptor: int) -> None:
    """Serve on a bound socket. Given only a host name, torch would listen on every interface."""
    listener = socket.socket(fileno=descriptor)
    address, port = listener.getsockname()[:2]
    with dns.short_timeout(address):
        _kept_alive = dist.TCPStore(
            address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    while True:
        signal.pause()
