"""How the nodes reach each other and the store."""

import asyncio
import socket
from collections.abc import Sequence

from nbdist.errors import StartError
from nbdist.head.head import Head
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.nodes.pool import NodePool
from nbdist.head.state import HeadState
from nbdist.node.api import on_agent
from nbdist.options.cluster import ClusterOptions
from nbdist.options.launching import rendezvous_of
from nbdist.options.parser import flag_of
from nbdist.protocol.handshake import Handshake
from nbdist.system import network
from nbdist.system.network import Address

_MOST_CLIENTS = 4  # the nodes that try each node's address
_CONNECT_SECONDS = 3.0


def candidates(
    handshake: Handshake, handshakes: Sequence[Handshake], options: ClusterOptions
) -> list[Address]:
    """A node's addresses that others might reach, the likeliest first. Pure."""
    if named := network.on_interface(handshake.addresses, options.interface):
        return named
    others = [each for each in handshakes if each.machine != handshake.machine]
    if not others and not options.elastic:
        return [each for each in handshake.addresses if each.loopback]
    # Docker's bridge has the same address on every machine.
    elsewhere = {each.ip for other in others for each in other.addresses}

    def merit(address: Address) -> tuple[object, ...]:
        shared = all(any(a.network == address.network for a in o.addresses) for o in others)
        speed = address.speed if others else 0
        toward_head = address.ip == handshake.own_ip
        return address.loopback, ":" in address.ip, not shared, -speed, not toward_head

    return sorted((each for each in handshake.addresses if each.ip not in elsewhere), key=merit)


async def choose_addresses(
    nodes: NodePool, options: ClusterOptions, agents: Sequence[AgentHandle]
) -> None:
    """Give each node an address that the others have really reached."""
    hosts = [*{node.handshake.machine: node for node in reversed(agents)}.values()]
    _check_interfaces(hosts, options)
    handshakes = [node.handshake for node in hosts]

    async def choose(index: int, node: AgentHandle) -> None:
        ring = hosts[index + 1 :] + hosts[:index]
        failures = []
        # NCCL keeps to the interface that it began with, so one that is in use stays if it can.
        in_use = node.interface and node.address
        likeliest = candidates(node.handshake, handshakes, options)
        for address in sorted(likeliest, key=lambda each: each.ip != in_use):
            failure = ring and await _try_address(nodes, node, address.ip, ring[:_MOST_CLIENTS])
            if not failure:
                for agent in agents:
                    if agent.handshake.machine == node.handshake.machine:
                        agent.address, agent.interface = address.ip, address.interface
                return
            failures.append(failure)
        failures = failures or [f"{node.host} has no address that another node could reach."]
        raise StartError(
            "\n".join(failures)
            + f"\n{node.host} has {network.describe(node.handshake.addresses)}. "
            "Choose a network that the nodes share with --interface, or open the firewall."
        )

    await asyncio.gather(*(choose(*each) for each in enumerate(hosts)))


def _check_interfaces(hosts: Sequence[AgentHandle], options: ClusterOptions) -> None:
    names = options.interface
    lacking = [node for node in hosts if not network.on_interface(node.handshake.addresses, names)]
    if not names or not lacking:
        return
    if len(lacking) == len(hosts) and network.on_interface(network.own_addresses(), names):
        return  # it names the way to the head
    raise StartError(
        f"{lacking[0].host} has no interface {' or '.join(names)} that is up and has an address.\n"
        f"It has {network.describe(lacking[0].handshake.addresses)}. --interface takes several "
        "names where machines differ."
    )


async def _try_address(
    nodes: NodePool, node: AgentHandle, ip: str, clients: Sequence[AgentHandle]
) -> str:
    try:
        port = await nodes.call(node, on_agent.open_probe, address=ip)
        return await _probe_connect(nodes, clients, ip, port, node.host)
    except StartError as error:
        return str(error)
    finally:
        nodes.call(node, on_agent.close_probe)


async def _probe_connect(
    nodes: NodePool, clients: Sequence[AgentHandle], host: str, port: int, whom: str
) -> str:
    """Which node could not connect, or nothing."""
    asked = (
        nodes.call(each, on_agent.probe_connect, host, port, _CONNECT_SECONDS) for each in clients
    )
    answers = await asyncio.gather(*asked)
    where = network.spell(host, port)
    failures = (
        f"{node.host} could not reach {whom} at {where}: {failure}."
        for node, failure in zip(clients, answers, strict=True)
        if failure
    )
    return next(failures, "")


async def put_store_owner_first(nodes: NodePool, options: ClusterOptions) -> None:
    """Unless node ranks are fixed, node 0 is whichever has --master-addr."""
    rendezvous, machines = rendezvous_of(options), nodes.machines
    fixed = rendezvous.static or any(m[0].handshake.place is not None for m in machines)
    if fixed or not rendezvous.store_host:
        return
    asked = (nodes.call(m[0], on_agent.own_address, rendezvous.store_host, "") for m in machines)
    answers = await asyncio.gather(*asked, return_exceptions=True)
    owners = [m for m, answer in zip(machines, answers, strict=True) if isinstance(answer, str)]
    nodes.arrange(owners[:1] + [each for each in machines if each not in owners[:1]])


async def open_store(head: Head) -> None:
    """Start the store on node 0, in place of any other, and see that every node reaches it."""
    nodes, rendezvous = head.nodes, rendezvous_of(head.options)
    first, flag = nodes.all[0], " or ".join(map(flag_of, rendezvous.store_options))
    by_machine = {node.handshake.machine: node for node in nodes.all}
    others = [node for machine, node in by_machine.items() if machine != first.handshake.machine]
    host = ip = first.address
    if rendezvous.store_host:
        try:
            ip = await _store_address(
                head, first, rendezvous.store_host, flag_of(rendezvous.store_options[0])
            )
            host = rendezvous.store_host
        except StartError:
            if head.state is HeadState.STARTING:
                raise
            head.announce(
                f"The node at {rendezvous.store_host} is gone, so MASTER_ADDR is now {ip}."
            )
        if others and network.is_loopback_alias(host, ip):
            host = ip = first.address
            head.announce(
                f"On {first.host}, {rendezvous.store_host} is loopback, so MASTER_ADDR is {ip}."
            )
    await asyncio.gather(*(nodes.call(node, on_agent.close_store) for node in nodes.all))
    port = await nodes.call(first, on_agent.open_store, ip, rendezvous.store_port, flag)
    head.store = (host, port)
    if failure := await _probe_connect(nodes, others, host, port, f"the store on {first.host}"):
        raise StartError(
            f"{failure}\nName an address and a port that all nodes can reach, with "
            f"{flag or '--master-addr and --master-port'}."
        )


async def _store_address(head: Head, first: AgentHandle, host: str, flag: str) -> str:
    try:
        return await head.nodes.call(first, on_agent.own_address, name=host, flag=flag)
    except StartError as error:
        hint = "The ranks' store runs on node 0."
        if flag == "--rdzv-endpoint" and first.host != socket.gethostname():
            hint += " To have nodes meet on the notebook's machine, use --rdzv-backend c10d."
        raise StartError(f"{error}\n{hint}") from None
