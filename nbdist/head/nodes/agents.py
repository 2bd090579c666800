"""The head's links to agents: calling them, hearing them, and noticing when they fall silent."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import ClusterError
from nbdist.head import replies
from nbdist.head.server import Server
from nbdist.placement.machine import Machine
from nbdist.placement.plan import Plan
from nbdist.protocol import handshake
from nbdist.protocol.events import FromRanks, NodeFault, RankEvent, Runtime
from nbdist.protocol.handshake import Handshake
from nbdist.protocol.rpc import Call, Reply
from nbdist.system import processes

_PULSE_SECONDS = 0.25


@dataclass(eq=False)
class AgentHandle:
    """An agent. Where a foreign launcher starts one for each rank, several share a machine."""

    identity: bytes  # of its connection
    handshake: Handshake
    remote: bool
    member: str = ""  # shared by the agents of one machine
    rank: int = 0  # the node rank
    address: str = "127.0.0.1"  # where other nodes reach it
    interface: str = ""  # the one with that address, if known
    gone: str = ""  # why it takes no more calls
    answers: dict[int, asyncio.Future[Any]] = field(default_factory=dict)
    # Set by each start.
    machine: Machine | None = None
    runtime: Runtime | None = None
    plan: Plan | None = None

    @property
    def host(self) -> str:
        return self.handshake.host

    @property
    def pid(self) -> int:
        return self.handshake.pid


@dataclass(frozen=True)
class Handlers:
    handshake: Callable[[bytes, Mapping[str, Any]], None]
    event: Callable[[int, RankEvent], None]
    fault: Callable[[AgentHandle, str], None]  # a process that its ranks depend on has ended
    silence: Callable[[AgentHandle], None]
    intruder: Callable[[str], None]


class Agents:
    def __init__(self, handlers: Handlers) -> None:
        self.gate = Server(handlers.intruder)
        self.linked: dict[bytes, AgentHandle] = {}
        self._handlers = handlers
        self._ids = itertools.count()
        self._feeling: set[asyncio.Task[None]] = set()
        self.receiving = asyncio.create_task(self._receive())

    def welcome(self, node: AgentHandle) -> None:
        self.linked[node.identity] = node
        self.gate.send(node.identity, handshake.WELCOME)
        if node.remote:
            self._feeling.add(task := asyncio.create_task(self._feel_pulse(node)))
            task.add_done_callback(self._feeling.discard)

    def dismiss(self, node: AgentHandle, reason: str, failed: bool) -> None:
        """Send an agent away. Whatever it says from now on is ignored."""
        self.linked.pop(node.identity, None)
        self.gate.send(node.identity, handshake.dismissal(reason, failed))
        node.gone = node.gone or reason
        replies.fail_all(node.answers, ClusterError(node.gone))

    def has_pulse(self, node: AgentHandle) -> bool:
        return node.remote and self.gate.send(handshake.heartbeat_identity(node.identity), None)

    def call(self, node: AgentHandle, method: str, **kwargs: Any) -> asyncio.Future[Any]:
        """Call a method of an agent."""
        call = Call(next(self._ids), method, kwargs)
        answer = node.answers[call.id] = asyncio.get_running_loop().create_future()
        if node.gone:
            replies.fail_all(node.answers, ClusterError(node.gone))
        self.send(node, call)
        return answer

    def tell(self, node: AgentHandle, method: str, **kwargs: Any) -> None:
        """Call a method of an agent, without waiting for it."""
        self.send(node, Call(next(self._ids), method, kwargs))

    def send(self, node: AgentHandle, message: Any) -> None:
        if not node.gone:
            self.gate.send(node.identity, message)

    async def _feel_pulse(self, node: AgentHandle) -> None:
        # ZeroMQ closes the pulse's connection when its heartbeats stop.
        while not node.gone and self.has_pulse(node):
            await asyncio.sleep(_PULSE_SECONDS)
        if not node.gone:
            self._handlers.silence(node)

    async def _receive(self) -> None:
        while True:
            sender, message = await self.gate.receive()
            node = self.linked.get(sender)
            if node is None:
                if isinstance(message, dict):
                    self._handlers.handshake(sender, message)
            elif isinstance(message, FromRanks):
                for slot, event in message.events:
                    self._handlers.event(slot, event)
            elif isinstance(message, Reply):
                replies.deliver(node.answers, message)
            elif isinstance(message, NodeFault):
                ended = processes.describe_exit(message.status)
                fact = f"The {message.process} on {node.host} {ended}."
                self._handlers.fault(node, processes.with_log(fact, message.log))
