"""The head's links to agents: calling them, hearing them, and noticing when they fall silent."""

import asyncio
import itertools
import pickle
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate

from nbdist.errors import ClusterError
from nbdist.head.pending import PendingCalls
from nbdist.head.server import Server
from nbdist.placement.machine import Machine
from nbdist.placement.plan import Plan
from nbdist.protocol import handshake, rpc
from nbdist.protocol.events import AgentError, FromRanks, NodeFault, RankEvent, Runtime, check
from nbdist.protocol.handshake import Handshake
from nbdist.protocol.rpc import P, R
from nbdist.system import processes
from nbdist.system.tasks import BackgroundTasks, reporting

_HEARTBEAT_CHECK_SECONDS = 0.25


@dataclass(eq=False)
class AgentHandle:
    """An agent. Where torchrun or the like starts one for each rank, several share a machine."""

    identity: bytes  # of its connection
    handshake: Handshake
    remote: bool
    member: str = ""  # shared by the agents of one machine
    rank: int = 0  # the node rank
    address: str = "127.0.0.1"  # where other nodes reach it
    interface: str = ""  # the one with that address, if known
    gone: str = ""  # why it takes no more calls
    calls: PendingCalls = field(default_factory=PendingCalls)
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

    @property
    def task_rank(self) -> int:
        return self.handshake.task.rank if self.handshake.task else 0


@dataclass(frozen=True)
class Handlers:
    handshake: Callable[[bytes, Mapping[str, Any]], None]
    event: Callable[[int, RankEvent], None]
    fault: Callable[[str], None]  # a process that ranks depend on has ended
    silence: Callable[[AgentHandle], object]
    warning: Callable[[str], None]
    intruder: Callable[[str], None]  # with its address, if known


class Agents:
    def __init__(self, handlers: Handlers) -> None:
        self.server = Server(handlers.intruder)
        self.linked: dict[bytes, AgentHandle] = {}
        self._handlers = handlers
        self._ids = itertools.count()
        self._tasks = BackgroundTasks()
        self._tasks.start(self._receive())

    def welcome(self, node: AgentHandle) -> None:
        self.linked[node.identity] = node
        self.server.send(node.identity, handshake.WELCOME)
        if node.remote:
            self._tasks.start(self._watch_heartbeat(node))

    def dismiss(self, nodes: Sequence[AgentHandle], reason: str, failed: bool = True) -> None:
        """Send agents away. Whatever they say from now on is ignored."""
        for node in nodes:
            self.linked.pop(node.identity, None)
            self.server.send(node.identity, handshake.dismissal(reason, failed))
            node.gone = node.gone or reason
            node.calls.fail_all(ClusterError(node.gone))

    def has_heartbeat(self, node: AgentHandle) -> bool:
        return node.remote and self.server.send(handshake.heartbeat_identity(node.identity), None)

    def call(
        self,
        node: AgentHandle,
        method: Callable[Concatenate[Any, P], Awaitable[R]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> asyncio.Future[R]:
        """Call a method of `on_agent`. The answer need not be awaited."""
        call_id = next(self._ids)
        answer = node.calls.expect(call_id)
        if node.gone:
            node.calls.fail_all(ClusterError(node.gone))
        self.send(node, rpc.encode(call_id, rpc.bind_request(method, *args, **kwargs)))
        return answer

    def send(self, node: AgentHandle, message: Any) -> None:
        if not node.gone:
            self.server.send(node.identity, message)

    async def _watch_heartbeat(self, node: AgentHandle) -> None:
        # ZeroMQ closes the heartbeats' connection when they stop.
        while not node.gone and self.has_heartbeat(node):
            await asyncio.sleep(_HEARTBEAT_CHECK_SECONDS)
        if not node.gone:
            self._handlers.silence(node)

    async def _receive(self) -> None:
        while True:
            sender, frames = await self.server.receive()
            with reporting("A message from an agent was dropped"):
                (frame,) = frames
                message = pickle.loads(frame)
                if node := self.linked.get(sender):
                    self._handle(node, message)
                elif isinstance(message, dict):
                    self._handlers.handshake(sender, message)

    def _handle(self, node: AgentHandle, message: object) -> None:
        match message:
            case FromRanks(events):
                for each in events:
                    with reporting(f"An event of a rank on {node.host} was dropped"):
                        self._handlers.event(each[0], check(each[1]))
            case bytes():
                node.calls.deliver(message)
            case NodeFault(str(process), int() | None as status, str(log)):
                fact = f"The {process} on {node.host} {processes.describe_exit(status)}."
                self._handlers.fault(processes.with_log(fact, log))
            case AgentError(str(fact)):
                self._handlers.warning(f"In the agent on {node.host}: {fact}. It goes on.")
            case _:
                raise TypeError(f"Not a message for the head: {type(message).__name__}")
