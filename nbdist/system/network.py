"""This machine's network addresses and ports, and plain words for why one cannot be used."""

import asyncio
import errno
import ipaddress
import os
import socket
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from nbdist.errors import StartError

_RESOLVE_SECONDS = 5.0
_CONNECT_SECONDS = 5.0


@dataclass(frozen=True)
class Address:
    interface: str
    ip: str
    network: str  # as in 10.0.0.0/24
    speed: int = 0  # in Mbit/s, where known

    @property
    def loopback(self) -> bool:
        return is_loopback(self.ip)


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def is_loopback_alias(name: str, ip: str) -> bool:
    """Whether a real host name resolves to loopback, as Debian has it on the host itself."""
    return is_loopback(ip) and name != ip and "localhost" not in name


def spell(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def own_addresses() -> list[Address]:
    """Those of the interfaces that are up, IPv4 first. Link-local ones serve no other machine."""
    import psutil

    states = psutil.net_if_stats()
    found = []
    for interface, entries in psutil.net_if_addrs().items():
        state = states.get(interface)
        for entry in entries:
            if entry.family not in (socket.AF_INET, socket.AF_INET6) or (state and not state.isup):
                continue
            ip = ipaddress.ip_address(entry.address.partition("%")[0])
            if not ip.is_link_local:
                prefix = int(ipaddress.ip_address(entry.netmask or ip)).bit_count()
                network = ipaddress.ip_network((ip, prefix), strict=False)
                found.append(Address(interface, str(ip), str(network), state.speed if state else 0))
    return sorted(found, key=lambda address: ":" in address.ip)


def on_interface(addresses: Sequence[Address], names: Sequence[str]) -> list[Address]:
    """The addresses of the first of these interfaces that has any."""
    chosen = ([each for each in addresses if each.interface == name] for name in names)
    return next(filter(None, chosen), [])


def describe(addresses: Sequence[Address]) -> str:
    return ", ".join(f"{each.ip} ({each.interface})" for each in addresses)


async def resolve_own(name: str, flag: str) -> str:
    """The address of this machine that a name stands for. Raises StartError."""
    here = socket.gethostname()
    try:
        lookup = asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
        answers = await asyncio.wait_for(lookup, _RESOLVE_SECONDS)
    except (OSError, UnicodeError, asyncio.TimeoutError):
        raise StartError(
            f"{flag} names {name}, which does not resolve on {here}.\n"
            "Check its spelling, or give an IP address."
        ) from None
    ips = sorted({str(answer[4][0]) for answer in answers}, key=lambda ip: (":" in ip, ip))
    own = own_addresses()
    for ip in ips:
        if is_loopback(ip) or any(ip == each.ip for each in own):
            return ip
    shown = name if ips == [name] else f"{name} ({', '.join(ips)})"
    raise StartError(
        f"{flag} names {shown}, which is not an address of {here}, where it has to listen.\n"
        f"That machine has {describe(own)}."
    )


def cannot_listen(what: str, ip: str, port: int, number: int | None, flag: str) -> StartError:
    """The error for a failed bind, from its errno."""
    fact = f"{what} cannot listen on {spell(ip, port)} on {socket.gethostname()}"
    if number == errno.EADDRINUSE:
        return StartError(
            f"{fact}: the port is already in use{_user_of(port)}.\n"
            f"Choose another port with {flag}, or leave it out to get a free one."
        )
    return StartError(f"{fact}: {os.strerror(number or 0).lower()}.\nCheck {flag}.")


def _user_of(port: int) -> str:
    import psutil

    with suppress(psutil.Error):
        for each in psutil.net_connections("tcp"):
            if each.status == "LISTEN" and each.laddr and each.laddr.port == port and each.pid:
                return f" by {psutil.Process(each.pid).name()} (pid {each.pid})"
    return ""


@dataclass(frozen=True)
class ConnectResult:
    source: str = ""  # the address from which the connection was made
    failure: str = ""
    refused: bool = False  # the machine answered that nothing listens there


async def probe_connect(host: str, port: int, seconds: float = _CONNECT_SECONDS) -> ConnectResult:
    """Connect, and hang up."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), seconds)
    except asyncio.TimeoutError:
        return ConnectResult(failure=f"no answer in {seconds:g} s")
    except socket.gaierror:
        return ConnectResult(failure="the name does not resolve")
    except OSError as error:
        cause = os.strerror(error.errno).lower() if error.errno else str(error)
        return ConnectResult(failure=cause, refused=isinstance(error, ConnectionRefusedError))
    source = writer.get_extra_info("sockname")[0]
    writer.close()
    return ConnectResult(source)


@dataclass(frozen=True)
class OpenPort:
    ip: str
    port: int
    pid: int
    program: str
    lineage: tuple[int, ...]  # its process, that one's parent, and so on up to the root


def open_ports(without: Collection[int] = ()) -> list[OpenPort]:
    """Where this process and all below it listen, but for the trees under `without`."""
    import psutil

    root = psutil.Process()
    lineages: dict[int, tuple[int, ...]] = {}
    found: dict[tuple[str, int], OpenPort] = {}
    # Parents first, since their forks inherit their sockets.
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            lineage = lineages[process.pid] = (process.pid, *lineages.get(process.ppid(), ()))
            if not set(lineage).isdisjoint(without):
                continue
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN:
                    port = OpenPort(*each.laddr, process.pid, process.name(), lineage)
                    found.setdefault((port.ip, port.port), port)
    return list(found.values())
