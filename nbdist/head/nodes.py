"""The agents of a cluster: starting them, calling them, and noticing their end."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbdist import launch, processes
from nbdist.errors import ClusterError
from nbdist.head.gate import Gate
from nbdist.messages import Call, FromRanks, Hello, NodeFault, RankEvent, Reply, Runtime
from nbdist.options.cluster import ClusterOptions
from nbdist.placement.machine import Machine
from nbdist.placement.plan import Plan
from nbdist.reports import Origin
from nbdist.ticket import Recipe, Ticket


@dataclass(eq=False)
class Node:
    identity: bytes  # of its agent's connection
    host: str
    pid: int
    address: str = "127.0.0.1"  # where other nodes reach it
    interface: str = ""  # the one with that address, if known
    # Set by each start.
    machine: Machine | None = None
    runtime: Runtime | None = None
    plan: Plan | None = None


class Nodes:
    def __init__(
        self,
        folder: Path,
        on_event: Callable[[int, RankEvent], None],
        on_fault: Callable[[str], None],
    ) -> None:
        self.all: list[Node] = []  # by node rank
        self._folder = folder
        self._on_event = on_event
        self._on_fault = on_fault
        self._gate = Gate()
        self._launcher: launch.Launcher | None = None
        self._launched_with: object = None
        self._arrived = asyncio.Event()
        self._ids = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._watching: asyncio.Task[None] | None = None
        self.receiving = asyncio.create_task(self._receive())

    async def provide(
        self, options: ClusterOptions, origin: Origin, recipe: Recipe, say: Callable[[str], None]
    ) -> None:
        """Have an agent on each node, keeping those that still suit the options."""
        wanted = (options.python or origin.python, options.setup, origin.environ)
        if self.all and wanted == self._launched_with:
            return
        await self.release()
        self._launched_with = wanted
        self._launcher = launch.launcher_for(options, origin, self._folder)
        address = self._launcher.head_address
        port = dict(self._gate.addresses).get(address) or self._gate.listen(address)
        say("Starting Python")
        self._launcher.launch(Ticket(address, port, self._gate.keys, recipe, str(self._folder)))
        self._watching = asyncio.create_task(self._watch(self._launcher))
        await self._arrived.wait()

    @property
    def head_address(self) -> str:
        """Where the nodes reach the head's machine."""
        assert self._launcher
        return self._launcher.head_address

    def call(self, node: Node, method: str, **kwargs: Any) -> asyncio.Future[Any]:
        """Call a method of a node's agent."""
        call = Call(next(self._ids), method, kwargs)
        answer = self._answers[call.id] = asyncio.get_running_loop().create_future()
        self.send(node, call)
        return answer

    def tell(self, node: Node, method: str, **kwargs: Any) -> None:
        """Call a method of a node's agent, without waiting for it."""
        self.send(node, Call(next(self._ids), method, kwargs))

    def send(self, node: Node, message: Any) -> None:
        self._gate.send(node.identity, message)

    async def release(self) -> None:
        """End all agents."""
        if self._watching:
            self._watching.cancel()
        self._forget("The cluster was stopped.")
        if self._launcher:
            await self._launcher.close()
            self._launcher = None

    def _forget(self, reason: str) -> None:
        self.all = []
        self._arrived.clear()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_exception(ClusterError(reason))
        self._answers.clear()

    async def _watch(self, launcher: launch.Launcher) -> None:
        reason = await launcher.ended(started=self._arrived.is_set)
        self._on_fault(reason)
        self._forget(reason)

    async def _receive(self) -> None:
        while True:
            sender, message = await self._gate.receive()
            if isinstance(message, FromRanks):
                for slot, event in message.events:
                    self._on_event(slot, event)
            elif isinstance(message, Reply):
                settle(self._answers.pop(message.id, None), message)
            elif isinstance(message, Hello):
                self.all.append(Node(sender, message.host, message.pid))
                self._arrived.set()
            elif isinstance(message, NodeFault):
                for node in self.all:
                    if node.identity == sender:
                        ended = processes.describe_exit(message.status)
                        fact = f"The {message.process} on {node.host} {ended}."
                        self._on_fault(processes.with_log(fact, message.log))


def settle(answer: asyncio.Future[Any] | None, reply: Reply) -> None:
    if answer is None or answer.done():
        return
    if reply.error is None:
        answer.set_result(reply.value)
    else:
        answer.set_exception(reply.error)
