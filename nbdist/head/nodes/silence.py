"""Follows a node that has fallen silent, until it is back or must be given up."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sequence

from nbdist.head.nodes.agents import AgentHandle, Agents
from nbdist.launch.launcher import Launcher
from nbdist.protocol.handshake import SILENCE_SECONDS
from nbdist.system.tasks import BackgroundTasks, reporting

_LOOK_SECONDS = 0.25
_TOGETHER_SECONDS = 1.3  # nodes that stop at one moment are missed up to a heartbeat apart
_ENDED = "its agent has ended."
_UNHEARD = "it has not been heard for {:g} s, as after a node failure or a cut in the network."


class Silences:
    launcher: Launcher

    def __init__(
        self,
        agents: Agents,
        holds_ranks: Callable[[AgentHandle], bool],
        on_change: Callable[[AgentHandle], None],
        on_loss: Callable[[AgentHandle, str], None],
    ) -> None:
        self._agents = agents
        self._holds_ranks, self._on_change, self._on_loss = holds_ranks, on_change, on_loss
        self._following: dict[AgentHandle, asyncio.Task[None]] = {}
        self._held: set[AgentHandle] = set()  # those of them that are known to be worth the wait
        self._tasks = BackgroundTasks()

    def begin(self, node: AgentHandle) -> None:
        self._following[node] = self._tasks.start(self._follow(node))

    def end(self, node: AgentHandle) -> None:
        """Unless it is already being given up."""
        if following := self._following.pop(node, None):
            following.cancel()
            if self._holds_ranks(node):
                self._report([node, *self._held])  # however short the break, its cell has failed
            self._held.discard(node)
            if node.silent:
                node.silent = False
                self._on_change(node)

    async def until_known(self, nodes: Sequence[AgentHandle]) -> None:
        """Wait until each of these is known to be there, silent or gone."""
        for node in nodes:
            self._agents.check_heartbeat(node)
        while any(node.unheard_since and not node.out_of_reach for node in nodes):
            await asyncio.sleep(0.05)

    def seconds_left(self, node: AgentHandle) -> float:
        since = node.unheard_since or -math.inf
        return max(0.0, since + self.launcher.options.grace - time.monotonic())

    async def give_up(self, nodes: Iterable[AgentHandle], cause: str) -> None:
        """Before their grace is over. Once begun, this goes on even if it is cancelled."""
        losing = []
        for node in nodes:
            if following := self._following.pop(node, None):
                following.cancel()
                losing.append(self._tasks.start(self._lose(node, cause)))
        if losing:
            await asyncio.wait(losing)

    async def forget(self) -> None:
        self._following.clear()
        self._held.clear()
        await self._tasks.cancel()

    def _report(self, nodes: Iterable[AgentHandle]) -> None:
        """All at once, so that no message offers to go on with one of them."""
        new = [node for node in dict.fromkeys(nodes) if not node.out_of_reach]
        for node in new:
            node.silent = True
        for node in new:
            self._on_change(node)

    async def _follow(self, node: AgentHandle) -> None:
        cause, report_at = "", time.monotonic() + _TOGETHER_SECONDS
        while not (cause or node.gone):
            if await self._agents.has_hung_up(node):
                cause = _ENDED
            elif not (self._holds_ranks(node) and self.launcher.options.grace):
                cause = _UNHEARD.format(SILENCE_SECONDS)
            elif self.launcher.has_ended(node.handshake.place or 0):
                cause = "it has failed, or its agent has ended."
            elif not self.seconds_left(node):
                cause = f"it was not back within the --grace of {self.launcher.options.grace:g} s."
            else:
                self._held.add(node)
                if time.monotonic() > report_at:
                    self._report(self._held)
                await asyncio.sleep(_LOOK_SECONDS)
        del self._following[node]
        if cause:
            await self._lose(node, cause)

    async def _lose(self, node: AgentHandle, cause: str) -> None:
        self._held.discard(node)
        with reporting(f"The launcher failed over the loss of {node.host}"):
            cause = await self.launcher.lost(node.handshake.place or 0, cause)
        if not node.gone:
            self._on_loss(node, f"Lost the node {node.host}: {cause}")
