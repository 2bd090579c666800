"""The cluster's status: its ranks, what they use, and the ports on which it listens."""

import asyncio
import contextlib
import dataclasses
import os
import socket

from nbdist.errors import Error
from nbdist.head.head import Head
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.ranks import Rank
from nbdist.node.api import on_agent
from nbdist.options.launching import rendezvous_of
from nbdist.options.parser import flag_of
from nbdist.placement.machine import Gpu
from nbdist.protocol.events import RUNNING
from nbdist.protocol.status import (
    ClusterStatus,
    Listening,
    NodeStatus,
    RankStatus,
    SnapshotStatus,
    Usage,
)
from nbdist.system.network import OpenPort, open_ports

_ANSWER_SECONDS = 3.0
_USAGE_SECONDS = 2.0  # one silent node must not hold up the others' figures
_SLURM = ("srun", "salloc")


async def status(head: Head, detailed: bool = False) -> ClusterStatus:
    """A detailed status asks Slurm about the jobs, and every node for its open ports."""
    nodes, launcher = head.nodes, head.nodes.launcher
    listening = await _listening(head) if detailed else ()
    jobs = await launcher.jobs(fresh=detailed) if launcher else ()
    waiting = nodes.group(nodes.membership.waiting) if nodes.membership.started else []
    kept, release = head.backups.snapshot, head.vigil.release
    found = ClusterStatus(
        id=head.id,
        options=head.options,
        backend=head.backend,
        nodes=tuple(filter(None, map(_node_status, nodes.machines))),
        ranks=tuple(
            RankStatus(
                rank=rank.number,
                node_rank=rank.node.rank,
                host=rank.node.host,
                pid=rank.pid,
                device=rank.device,
                seat=rank.placement,
                observed=rank.observed,
                state=_state(rank),
            )
            for rank in head.ranks.all
            if rank.node in nodes.all
        ),
        logs=str(head.folder),
        fault=head.reason if head.has_failed else "",
        launcher=launcher.name if launcher else "",
        jobs=jobs,
        waiting=tuple(agents[0].host for agents in waiting),
        outage=head.describe_outage() if head.is_degraded else head.reason * bool(head.outage),
        news=tuple(note.text for note in head.news),
        listening=listening,
        holds_nodes=bool(launcher and launcher.holds_nodes),
        snapshot=SnapshotStatus(kept.age, kept.size, kept.is_lost) if kept else None,
        save=head.backups.summary,
        way_back=head.way_back(),
        automatic=head.vigil.describe(head.options) if head.has_ranks else (),
    )
    if release is None:
        return found
    if not head.has_ranks:  # a cell is checked against their number before it wakes them
        ranks = (dataclasses.replace(rank, pid=0, state="released") for rank in release.was.ranks)
        found = dataclasses.replace(found, ranks=tuple(ranks), nodes=release.was.nodes, fault="")
    return dataclasses.replace(found, released=release.describe())


async def usage(head: Head) -> dict[int, Usage]:
    """By rank. The agents answer, so a busy rank delays nothing."""
    found: dict[int, Usage] = {}

    async def ask(node: AgentHandle) -> None:
        ranks = {r.pid: r for r in head.ranks.all if r.node is node and r.pid and r.alive}
        gpus: dict[int | None, Gpu] = dict(
            enumerate(node.machine.visible_gpus if node.machine else ())
        )
        of_process = {pid: gpus.get(rank.placement.gpu) for pid, rank in ranks.items()}
        answer = head.nodes.call(node, on_agent.read_usage, of_process)
        with contextlib.suppress(Error, asyncio.TimeoutError):
            used = await asyncio.wait_for(answer, _USAGE_SECONDS)
            found.update({ranks[each.pid].number: each for each in used})

    await asyncio.gather(*(ask(node) for node in head.nodes.all if not node.out_of_reach))
    return found


def _node_status(agents: list[AgentHandle]) -> NodeStatus | None:
    node = agents[0]
    if not (node.machine and node.plan and node.runtime):
        return None
    placements = tuple(
        placement for each in agents if each.plan for placement in each.plan.placements
    )
    plan = dataclasses.replace(node.plan, placements=placements)
    return NodeStatus(node.host, node.machine, plan, node.runtime, node.address)


def _state(rank: Rank) -> str:
    if not rank.alive:
        return "dead"
    if rank.node.silent:
        return "silent"
    if not rank.run and rank.latest and not rank.latest.answer.done():
        return RUNNING  # in a cell that an outage has cut short
    return (rank.run.operation.state(rank.number) or RUNNING) if rank.run else "idle"


async def _listening(head: Head) -> tuple[Listening, ...]:
    """Read from the sockets that are really open, so that no port can be left out."""
    agents = [node for node in head.nodes.agents.linked.values() if not node.silent]
    asked = {node: head.nodes.call(node, on_agent.open_ports) for node in agents}
    here = socket.gethostname()
    below = {node.pid for node in agents if node.host == here}
    found = [_of_head(head, port) for port in await asyncio.to_thread(open_ports, below)]
    if asked:
        await asyncio.wait(asked.values(), timeout=_ANSWER_SECONDS)
    for node, answer in asked.items():
        if answer.done() and not answer.exception():
            store, ports = answer.result()
            found += [_of_node(head, node, port, store) for port in ports]
    return tuple(found)


def _of_head(head: Head, port: OpenPort) -> Listening:
    process, purpose, source = "head", "the notebook's requests", "automatic"
    if (port.ip, port.port) in head.nodes.agents.server.addresses:
        purpose = "rendezvous: nodes meet here"
        if rendezvous_of(head.options).nodes:
            source = _source(head, "rdzv_endpoint")
        elif port.ip != "127.0.0.1":
            source = _source(head, "interface")
    elif port.program in _SLURM:
        process, purpose, source = port.program, "Slurm's messages and the agents' output", "Slurm"
    elif port.program == "ssh":
        process, purpose, source = "ssh", "a forwarded port", "your ssh config"
    elif port.pid != os.getpid():
        process, purpose = "ipyparallel controller", "cluster.client"
    return Listening(socket.gethostname(), port.ip, port.port, process, port.pid, purpose, source)


def _of_node(head: Head, node: AgentHandle, port: OpenPort, store: int | None) -> Listening:
    ranks = (each for each in head.ranks.all if each.node is node and each.pid in port.lineage)
    process, purpose, source = port.program, "opened by --setup or an import", "your code"
    if port.pid == store:
        process, purpose = "store", "the ranks' store: MASTER_ADDR and MASTER_PORT"
        source = _source(head, *rendezvous_of(head.options).store_options, "interface")
    elif rank := next(ranks, None):
        process, purpose = f"rank {rank.number}", "opened by your code"
        if port.pid == rank.pid and port.ip in {each.ip for each in node.handshake.addresses}:
            purpose, source = "a process group, or your code", _source(head, "interface")
    elif port.pid == node.pid:
        process, purpose, source = "agent", "a test of the network", "automatic"
    return Listening(node.host, port.ip, port.port, process, port.pid, purpose, source)


def _source(head: Head, *names: str) -> str:
    sources = head.options.sources
    given = [f"{flag_of(name)} ({sources[name]})" for name in names if name in sources]
    return ", ".join(given) or "automatic"
