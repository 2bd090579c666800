"""The head's links to agents: calling them, hearing them, and noticing when they fall silent."""

import asyncio
import itertools
import pickle
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate

from nbdist.errors import ClusterError
from nbdist.head.pending import PendingCalls
from nbdist.head.server import Server
from nbdist.placement.machine import Machine
from nbdist.placement.plan import Plan
from nbdist.protocol import handshake, rpc
from nbdist.protocol.events import (
    AgentError,
    FromRanks,
    NodeFault,
    RankEvent,
    Runtime,
    Signalled,
    check,
)
from nbdist.protocol.handshake import Handshake
from nbdist.protocol.rpc import P, R
from nbdist.protocol.sequence import MessageSequence
from nbdist.system import processes
from nbdist.system.tasks import BackgroundTasks, reporting

_HEARTBEAT_CHECK_SECONDS = 0.25
_HUNG_UP_SECONDS = 2.0  # for an agent that lives to connect again
_TCP_PATIENCE_SECONDS = 600.0  # later, TCP may close a connection only because it is silent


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
    unheard_since: float | None = None  # while it has no connection
    silent: bool = False  # its ranks are being held for its return
    calls: PendingCalls = field(default_factory=PendingCalls)
    sequence: MessageSequence = field(default_factory=MessageSequence)
    # Set by each start.
    machine: Machine | None = None
    runtime: Runtime | None = None
    plan: Plan | None = None
    lacks_forkserver: bool = False

    @property
    def out_of_reach(self) -> str:
        """Why it cannot answer now, or nothing."""
        return self.gone or (f"The node {self.host} is silent." if self.silent else "")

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
    fault: Callable[[AgentHandle, str, str], None]  # which process has ended there, and how
    silence: Callable[[AgentHandle], object]
    back: Callable[[AgentHandle], None]
    warning: Callable[[str], None]
    intruder: Callable[[str], None]  # with its address, if known
    signal: Callable[[str, int], None]  # who has had it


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
            node.gone, node.silent = node.gone or reason, False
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
        """Call a method of `on_agent`. The answer need not be awaited.

        A silent agent's answer fails at once, but it gets the call when it is back.
        """
        call_id = next(self._ids)
        answer = node.calls.expect(call_id)
        if node.out_of_reach:
            node.calls.fail_all(ClusterError(node.out_of_reach))
        self.send(node, rpc.encode(call_id, rpc.bind_request(method, *args, **kwargs)))
        return answer

    def send(self, node: AgentHandle, message: Any) -> None:
        if not node.gone:
            frames = node.sequence.number(pickle.dumps(message, protocol=5))
            self.server.send_bytes(node.identity, *frames)

    async def has_hung_up(self, node: AgentHandle) -> bool:
        """Whether an unheard agent has ended. One that lives hangs up only to connect again."""
        until = time.monotonic() + _HUNG_UP_SECONDS
        if until - (node.unheard_since or 0) > _TCP_PATIENCE_SECONDS:
            return False
        while not (node.gone or self.has_heartbeat(node) or self._send_receipt(node)):
            if time.monotonic() > until:
                return True
            await asyncio.sleep(_HEARTBEAT_CHECK_SECONDS)
        return False

    def _send_receipt(self, node: AgentHandle) -> bool:
        return self.server.send_bytes(node.identity, *node.sequence.receipt())

    def check_heartbeat(self, node: AgentHandle) -> None:
        # ZeroMQ closes the heartbeats' connection when they stop.
        if node.remote and not (node.gone or self.has_heartbeat(node)):
            self._fall_silent(node)

    async def _watch_heartbeat(self, node: AgentHandle) -> None:
        while not node.gone:
            self.check_heartbeat(node)
            await asyncio.sleep(_HEARTBEAT_CHECK_SECONDS)

    def _fall_silent(self, node: AgentHandle) -> None:
        if node.unheard_since is None:
            node.unheard_since = time.monotonic()
            self._handlers.silence(node)

    def _resume(self, node: AgentHandle) -> None:
        self._fall_silent(node)  # a head that was paused itself may not have noticed yet
        for frames in node.sequence.again():
            self.server.send_bytes(node.identity, *frames)
        self._handlers.back(node)  # first, since the report of a short break counts from this
        node.unheard_since = None

    async def _receive(self) -> None:
        while True:
            sender, frames = await self.server.receive()
            with reporting("A message from an agent was dropped"):
                self._take(sender, *frames)

    def _take(self, sender: bytes, *frames: memoryview) -> None:
        """Only a message that has to do with the connection itself comes without a number."""
        node, (*header, payload) = self.linked.get(sender), frames
        if header and not (node and node.sequence.take(header[0], len(payload))):
            return
        if node and node.sequence.owes_receipt:
            self._send_receipt(node)
        message = pickle.loads(payload)
        if node and message == handshake.RESUME:
            self._resume(node)
        elif node:
            self._handle(node, message)
        elif message == handshake.RESUME:
            left = handshake.dismissal("The cluster has gone on without this node.", failed=True)
            self.server.send(sender, left)
        elif isinstance(message, dict):
            self._handlers.handshake(sender, message)

    def _handle(self, node: AgentHandle, message: object) -> None:
        match message:
            case FromRanks(events):
                for each in events:
                    with reporting(f"An event of a rank on {node.host} was dropped"):
                        if isinstance(event := check(each[1]), Signalled):
                            self._handlers.signal(f"A rank on {node.host}", event.number)
                        else:
                            self._handlers.event(each[0], event)
            case Signalled(int(number)):
                self._handlers.signal(f"The node {node.host}", number)
            case bytes():
                node.calls.deliver(message)
            case NodeFault(str(process), int() | None as status, str(log)):
                fact = f"The {process} on {node.host} {processes.describe_exit(status)}."
                self._handlers.fault(node, process, processes.with_log(fact, log))
            case AgentError(str(fact)):
                self._handlers.warning(f"In the agent on {node.host}: {fact}. It goes on.")
            case _:
                raise TypeError(f"Not a message for the head: {type(message).__name__}")
