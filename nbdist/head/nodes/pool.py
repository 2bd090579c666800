"""The nodes of a cluster: launching them, letting them in, and noticing their end."""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nbdist.errors import ClusterError
from nbdist.head.nodes import admission, listen
from nbdist.head.nodes.agents import AgentHandle, Agents, Handlers
from nbdist.head.nodes.membership import Membership, Stage
from nbdist.head.nodes.pool_listener import PoolListener
from nbdist.head.nodes.silence import Silences
from nbdist.head.state import log
from nbdist.launch import choice
from nbdist.launch.launcher import Launcher
from nbdist.launch.prestart import PrestartedAgent
from nbdist.node.api import on_agent
from nbdist.options.cluster import ClusterOptions
from nbdist.options.launching import is_static
from nbdist.protocol.agent_config import AgentConfig, ForkserverConfig
from nbdist.protocol.events import RankEvent
from nbdist.protocol.handshake import Handshake, dismissal
from nbdist.protocol.status import KernelOrigin
from nbdist.system.tasks import BackgroundTasks

_LEAVING_SECONDS = 3.0
_STOPPED = "The cluster was stopped."


class NodePool:
    def __init__(
        self,
        cluster_id: str,
        folder: Path,
        on_event: Callable[[int, RankEvent], None],
        listener: PoolListener,
    ) -> None:
        self.all: list[AgentHandle] = []  # the agents that have ranks, by node rank
        self.launcher: Launcher | None = None
        self.prestarted: PrestartedAgent | None = None
        self.membership = Membership(1, 1, 0)
        self.failure = ""  # why the last start failed, for agents that the user started
        self.needs_relaunch = False  # whether the agents must be launched again
        self.are_chosen = False  # whether the latest start has settled on its agents
        self._id, self._folder, self._listener = cluster_id, folder, listener
        self._launched_with: object = None
        self._changed = asyncio.Event()
        handlers = Handlers(
            self._admit,
            on_event,
            listener.process_ended,
            lambda node: self.silences.begin(node),
            lambda node: self.silences.end(node),
            lambda text: listener.announce(text, warning=True),
            self._report_intruder,
            lambda who, number: listener.signalled(who, number),
        )
        self.agents = agents = Agents(handlers)
        self.call, self.send = agents.call, agents.send
        self.announce = listener.announce
        self.silences = Silences(
            agents, self._holds_ranks, self._on_silence_or_return, self._on_loss
        )

    @property
    def machines(self) -> list[list[AgentHandle]]:
        """The agents that have ranks, grouped by node rank."""
        return self.group(list(dict.fromkeys(node.member for node in self.all)))

    @property
    def elastic(self) -> bool:
        return bool(self.launcher and self.launcher.options.elastic)

    @property
    def silent(self) -> list[AgentHandle]:
        return [node for node in self.all if node.silent]

    @property
    def can_spare_the_silent(self) -> bool:
        """Whether a resize could go on without them."""
        state, silent = self.membership, {node.member for node in self.silent}
        enough = not (self.elastic and state.would_be_short(silent))
        return enough and not silent.issuperset(state.members)

    @property
    def _replaceable(self) -> bool:
        """Whether a node can come without a new launch of them all."""
        return self.elastic or bool(self.launcher and self.launcher.started_by_user)

    @property
    def head_address(self) -> str:
        """Where the nodes reach the head's machine."""
        return min(self.all, key=lambda node: node.host == socket.gethostname()).handshake.head_ip

    def group(self, members: Sequence[str]) -> list[list[AgentHandle]]:
        known = sorted({*self.all, *self.agents.linked.values()}, key=lambda node: node.task_rank)
        return [[node for node in known if node.member == member] for member in members]

    async def provide(
        self,
        options: ClusterOptions,
        origin: KernelOrigin,
        forkserver: ForkserverConfig,
        say: Callable[[str], None],
    ) -> None:
        """Have an agent on each node, keeping the job and the agents that suit the options."""
        self.all, self.failure = [], ""
        kind = await asyncio.to_thread(choice.choose, options, origin, self.launcher)
        if self.launcher and type(self.launcher) is not kind:
            await self.release()
        launcher = self.launcher = self.launcher or kind(options, origin, self._id, self._folder)
        launcher.options, launcher.origin = options, origin
        launcher.listener, launcher.prestarted = self, self.prestarted
        self.silences.launcher = launcher
        for node in self.agents.linked.values():
            self.call(node, on_agent.hold_for, options.grace)
        if launcher.started_by_user and launcher.size:  # a resize may have made do with fewer
            self.membership = replace(self.membership, least=launcher.size.least)
        wanted = (
            *(launcher.agent_settings(), listen.settings(options)),
            *(options.nnodes, options.rdzv_id, is_static(options)),
        )
        progress = BackgroundTasks().start(self._show_progress(launcher, say))
        try:
            complete = self.membership.can_run and not (self.needs_relaunch or launcher.is_spent)
            keeps = wanted == self._launched_with and (complete or launcher.started_by_user)
            self.are_chosen = keeps
            if not keeps:
                await self._launch(launcher, forkserver)
                self._launched_with, self.are_chosen = wanted, True
            elif not complete:
                await launcher.replenish()
            await self._gather()
        finally:
            progress.cancel()

    def take_members(self) -> None:
        """Give node ranks to the members and to those that wait. Members keep their order."""
        self.membership = self.membership.resize()
        members = self.membership.members
        groups = dict(zip(members, self.group(members), strict=True))
        staying = [each for each in dict.fromkeys(n.member for n in self.all) if each in groups]
        new = {each: groups[each][0].handshake.place for each in members if each not in staying}
        self.arrange([groups[member] for member in (*staying, *admission.in_order(new))])

    def arrange(self, machines: list[list[AgentHandle]]) -> None:
        for rank, agents in enumerate(machines):
            for node in agents:
                node.rank = rank
        self.all = [node for agents in machines for node in agents]

    def describe_arrivals(self) -> str:
        handshakes = [node.handshake for node in self.agents.linked.values()]
        expected = self.launcher.expected() if self.launcher else {}
        return admission.describe_arrivals(handshakes, expected, self.membership.least)

    def who_waits(self) -> str:
        hosts = ", ".join(agents[0].host for agents in self.group(self.membership.waiting))
        return hosts and f"Waiting to join: {hosts}. Run %nbdist resize."

    async def changed(self, seconds: float) -> None:
        """Wait until a node has come or gone."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)
        self._changed.clear()

    async def release(self) -> None:
        """End all agents, and give back what was held for them."""
        await self._dismiss_all()
        if self.launcher:
            await self.launcher.close()
            self.launcher = None

    async def give_back(self) -> None:
        """As `release`, but the next start is still with a launcher of this kind."""
        if old := self.launcher:
            await self.release()
            self.launcher = type(old)(old.options, old.origin, self._id, self._folder)

    def report_fault(self, reason: str) -> None:
        """From the launcher, which knows more than a lost heartbeat tells."""
        self.needs_relaunch = True
        if self.launcher and not self.launcher.remote:  # no lost heartbeat will drop its agent
            self.agents.dismiss(list(self.agents.linked.values()), reason)
        self._listener.report_fault(reason, root_cause=True)

    def drop(self, member: str, reason: str) -> None:
        """Go on without a node."""
        [agents] = self.group([member])
        self.agents.dismiss(agents, reason)
        self.membership = self.membership.lose(member, time.monotonic())
        self._changed.set()

    async def leave_the_silent(self) -> None:
        """Before a restart, which has no use for their ranks."""
        silent, self.all = self.silent, [node for node in self.all if not node.silent]
        self.needs_relaunch |= bool(silent) and not self._replaceable
        if self.needs_relaunch:
            self.agents.dismiss(silent, _STOPPED)
        else:
            await self.silences.give_up(silent, "it was silent at the restart.")

    async def _launch(self, launcher: Launcher, forkserver: ForkserverConfig) -> None:
        await self._dismiss_all()
        options, server = launcher.options, self.agents.server
        await listen.for_agents(server, launcher)  # a bad address fails before a queue
        await launcher.acquire()
        size = launcher.size
        least, most = (size.least, size.most) if size else (1, 1)
        self.membership, self.needs_relaunch = Membership(least, most, options.last_call), False
        cluster, scratch = options.rdzv_id or self._id, str(self._folder)
        config = AgentConfig(
            cluster, server.addresses, server.keys, forkserver, scratch, launcher.name
        )
        launcher.launch(
            replace(config, remote=launcher.remote, started_by_user=launcher.started_by_user)
        )

    async def _gather(self) -> None:
        while not (self.membership.started and self.membership.can_run):
            await self.changed(0.1)
            self.membership = self.membership.tick(time.monotonic())
        self.take_members()
        assert self.launcher
        if not self.launcher.options.elastic and not self.launcher.started_by_user:
            used = {node.handshake.head_ip for node in self.all}
            for address in [each for each in self.agents.server.addresses if each[0] not in used]:
                await self.agents.server.stop_listening(address)

    async def _show_progress(self, launcher: Launcher, say: Callable[[str], None]) -> None:
        while True:
            state = self.membership
            if not launcher.remote:
                say("Starting Python")
            elif state.phase is Stage.LAST_CALL:
                left = max(0, math.ceil((state.closes_at or 0) - time.monotonic()))
                more = f"up to {state.most - len(state.present)} more"
                arrivals = self.describe_arrivals()
                say(f"Last call: starting in {left} s, unless {more} come. {arrivals}")
            else:
                queued = "" if launcher.expected() else launcher.queued
                say(queued or f"Waiting for nodes. {self.describe_arrivals()}")
            await asyncio.sleep(0.1)

    async def _dismiss_all(self) -> None:
        self._launched_with, self.all = None, []
        self.membership = Membership(1, 1, 0)
        leaving = list(self.agents.linked.values())
        self.agents.dismiss(leaving, self.failure or _STOPPED, failed=bool(self.failure))
        await self.silences.forget()
        if self.launcher:
            await self.launcher.stop_agents()
        deadline = time.monotonic() + _LEAVING_SECONDS
        while any(map(self.agents.has_heartbeat, leaving)) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def _admit(self, sender: bytes, message: Mapping[str, Any]) -> None:
        launcher = self.launcher
        if launcher is None or self._launched_with is None:
            self.agents.server.send(sender, dismissal(_STOPPED, failed=True))
            return
        try:
            handshake = admission.read_handshake(message)
            cause = self._refusal(launcher, handshake)
        except ValueError as error:
            cause = str(error)
        if cause:
            reason = f"Refused {message.get('host')} (pid {message.get('pid')}): {cause}"
            self.agents.server.send(sender, dismissal(reason, failed=True))
            if launcher.started_by_user or self.membership.started:
                self.announce(reason, warning=True)
            else:
                self._listener.report_fault(reason)
            return
        node = AgentHandle(sender, handshake, launcher.remote)
        self.agents.welcome(node)
        self.call(node, on_agent.hold_for, launcher.options.grace)
        launcher.arrived.add(handshake.place or 0)
        machines = [[node]]
        if task := handshake.task:
            tasks = ((n, n.handshake.task) for n in self.agents.linked.values() if not n.member)
            same = {n: n.handshake for n, other in tasks if other and other.launch == task.launch}
            machines = admission.nodes_of_launch(same)
        if machines:
            self._add_members(launcher, machines)
        self._changed.set()

    def _report_intruder(self, address: str) -> None:
        who = f"a client at {address}" if address else "a client"
        fact = f"Refused {who}: its secret is wrong."
        if self.launcher and self.launcher.started_by_user:
            self.announce(f"{fact} A node of yours may have a stale join file.", warning=True)
        else:  # it is no node of ours: a client of an ended cluster may still dial this port
            log.warning("%s", fact)

    def _refusal(self, launcher: Launcher, handshake: Handshake) -> str:
        if not launcher.started_by_user:  # the places are the launcher's own, and it knows them
            handshake = replace(handshake, place=None)
        static = launcher.started_by_user and is_static(launcher.options)
        others = [node.handshake for node in self.agents.linked.values()]
        cluster = launcher.options.rdzv_id or self._id
        cause = admission.refusal(handshake, others, cluster, launcher.size, static)
        if not cause and self.membership.full:
            return (
                f"the cluster already has all {self.membership.most} of its nodes.\n"
                "To allow more, start it with a larger --nnodes."
            )
        return cause

    def _add_members(self, launcher: Launcher, machines: list[list[AgentHandle]]) -> None:
        state = self.membership
        if launcher.size is None and not state.present:
            state = Membership(len(machines), len(machines), 0)
        if len(state.present) + len(machines) > state.most:
            hosts = ", ".join(agents[0].host for agents in machines)
            reason = (
                f"Refused the launch on {hosts}: the cluster has room for only "
                f"{state.most - len(state.present)} more.\nLeave --nnodes out, or make it fit."
            )
            for agents in machines:
                self.agents.dismiss(agents, reason)
            self.announce(reason, warning=True)
            return
        was_started = state.started
        for agents in machines:
            for node in agents:
                node.member = agents[0].identity.hex()
            state = state.arrive(agents[0].member, time.monotonic())
        self.membership = state
        if was_started and self.all:
            self._listener.nodes_changed("")

    def _holds_ranks(self, node: AgentHandle) -> bool:
        return node in self.all and self._listener.has_ranks

    def _on_silence_or_return(self, node: AgentHandle) -> None:
        self._changed.set()
        self._listener.silence_changed(node)
        if node.silent:
            node.calls.fail_all(ClusterError(node.out_of_reach))

    def _on_loss(self, node: AgentHandle, reason: str) -> None:
        had_ranks = node in self.all
        if node.member:
            self.drop(node.member, reason)
        else:
            self.agents.dismiss([node], reason)
        self.needs_relaunch |= not self._replaceable
        if had_ranks:
            self._listener.nodes_changed(reason)
        elif self._replaceable:
            self.announce(reason, warning=True)
        else:
            self._listener.report_fault(reason)
