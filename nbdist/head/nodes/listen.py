"""Where the head listens for agents."""

import zmq

from nbdist.errors import StartError
from nbdist.head.server import Server
from nbdist.launch.launcher import Launcher
from nbdist.options.cluster import ClusterOptions
from nbdist.options.launching import rendezvous_of
from nbdist.system import network

_FLAG = "--rdzv-endpoint"


def settings(options: ClusterOptions) -> object:
    """The options that decide it."""
    return rendezvous_of(options).nodes, options.interface, options.standalone


async def for_agents(server: Server, launcher: Launcher) -> None:
    """Listen wherever a node might come, and nowhere else."""
    ips, port = await _choose(launcher)
    for address in list(server.addresses):
        if address[0] not in ips or port not in (0, address[1]):
            await server.stop_listening(address)
    failure = None
    for ip in ips:
        if ip not in dict(server.addresses):
            try:
                server.listen(ip, port)
            except zmq.ZMQError as error:
                failure = network.cannot_listen("The head", ip, port, error.errno, _FLAG)
    if failure and not server.addresses:
        raise failure


async def _choose(launcher: Launcher) -> tuple[list[str], int]:
    options = launcher.options
    if endpoint := rendezvous_of(options).nodes:
        try:
            ip = await network.resolve_own(endpoint.host, _FLAG)
        except StartError as error:
            raise StartError(
                f"{error}\nWith c10d, nodes meet at the head, on the notebook's machine."
            ) from None
        ips, port = [ip], endpoint.port or 0
        # This machine's name is loopback only here. Other nodes know it by another address.
        if launcher.remote and network.is_loopback_alias(endpoint.host, ip):
            ips += _outward(options)
        return list(dict.fromkeys(ips)), port
    if not launcher.remote or (launcher.started_by_user and options.standalone):
        return ["127.0.0.1"], 0
    return _outward(options), 0


def _outward(options: ClusterOptions) -> list[str]:
    own = network.own_addresses()
    chosen = network.on_interface(own, options.interface) or [a for a in own if not a.loopback]
    return [each.ip for each in chosen] or ["127.0.0.1"]
