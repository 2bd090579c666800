"""An agent on each of --hosts, started with the user's own ssh."""

from __future__ import annotations

import asyncio
import dataclasses
import re
import shlex
from typing import Any

from nbdist.errors import StartError
from nbdist.launch.agent_command import what_to_check
from nbdist.launch.child import Child
from nbdist.launch.launcher import Launcher
from nbdist.options.nodes import NodeCount
from nbdist.protocol.agent_config import AgentConfig
from nbdist.protocol.handshake import Handshake
from nbdist.system import processes

_SSH_FAILED = 255
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 2.0, 15.0
_NEEDS_KEY = "nbdist never prompts: add a key that {host} accepts, or load yours with ssh-add."
_NEEDS_TRUST = "Run `ssh {host}` once in a terminal, and check and accept its key."
# What ssh prints, the cause, the fix, and whether to try again. Repeated logins get users banned.
_CAUSES = (
    ("Could not resolve", "its name does not resolve", "Check --hosts and ~/.ssh/config.", True),
    ("Permission denied|Too many authentication", "it refused your keys", _NEEDS_KEY, False),
    ("IDENTIFICATION HAS CHANGED", "its host key has changed", _NEEDS_TRUST, False),
    ("Host key verification", "its host key is not known", _NEEDS_TRUST, False),
    ("Connection refused", "it refused the connection", "Check that sshd runs there.", True),
    ("timed out|No route|unreachable", "it cannot be reached", "Check that it is up.", True),
    ("", "ssh failed", "Check that `ssh {host} true` works without a prompt.", True),
)


def command(host: str, agent: list[str]) -> list[str]:
    quiet = ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10", "-o", "RemoteCommand=none"]
    return ["ssh", *quiet, "--", host, shlex.join(agent)]


class SshLauncher(Launcher):
    name = "ssh"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sessions: dict[int, Child] = {}
        self._present: set[int] = set()
        self._given_up: set[int] = set()

    @property
    def size(self) -> NodeCount:
        hosts = len(self.options.hosts)
        return NodeCount(self.options.nnodes.least if self.options.nnodes else hosts, hosts)

    def agent_settings(self) -> object:
        return self.agent_command, self.options.hosts

    def describe(self) -> str:
        return "\n".join(shlex.join(command(h, self.agent_command)) for h in self.options.hosts)

    def expected(self) -> dict[int, str]:
        return dict(enumerate(self.options.hosts))

    def launch(self, ticket: AgentConfig) -> None:
        self._ticket = ticket
        for place in self.expected():
            self._connect(place)
            self.in_background(self._attend(place))

    def arrived(self, hello: Handshake) -> None:
        self._present.add(hello.place or 0)

    async def lost(self, hello: Handshake) -> str:
        place = hello.place or 0
        session = self._sessions[place]
        ended = await session.ended(1.0)
        self._present.discard(place)
        await session.stop()
        if self.options.elastic:
            self._given_up.add(place)
            self.in_background(self._reconnect(place))
        if not ended:
            return ""
        how = processes.describe_exit(session.exit.result())
        fact = f"The ssh session to {self.options.hosts[place]} {how}."
        return processes.with_log(fact, session.tail())

    async def replenish(self) -> None:
        for place in list(self._given_up):
            await self._reconnect(place, delay=0)

    async def stop_agents(self) -> None:
        await super().stop_agents()
        grace = {place: 3.0 * (place in self._present) for place in self._sessions}
        await asyncio.gather(*(each.stop(grace[place]) for place, each in self._sessions.items()))
        for held in (self._sessions, self._present, self._given_up):
            held.clear()

    def _connect(self, place: int) -> None:
        host = self.options.hosts[place]
        # BatchMode does not reach a jump host's ssh, which has no terminal but might open a window.
        environ = {**self.origin.environ, "SSH_ASKPASS_REQUIRE": "never"}
        ticket = dataclasses.replace(self._ticket, place=place).to_line()
        log = self.folder / f"ssh-{place}.log"
        try:
            session = Child(command(host, self.agent_command), log, "/", environ, ticket)
        except OSError as error:
            raise StartError(
                f"Cannot run ssh: {error.strerror}.\nInstall OpenSSH's client, or put it on PATH."
            ) from None
        self._sessions[place] = session

    async def _reconnect(self, place: int, delay: float = _FIRST_RETRY_SECONDS) -> None:
        await asyncio.sleep(delay)
        if place in self._given_up:
            self._given_up.discard(place)
            self._connect(place)
            self.in_background(self._attend(place))

    async def _attend(self, place: int) -> None:
        """See a host's agent in. An elastic cluster keeps trying a host that may only be late."""
        pause, said = _FIRST_RETRY_SECONDS, ""
        while True:
            session = self._sessions[place]
            while not await session.ended(0.2) and place not in self._present:
                pass
            if place in self._present:
                return
            reason, retry = self._failure(self.options.hosts[place], session)
            if not (retry and self.options.elastic):
                self._given_up.add(place)
            if (
                not self._present and self.size.most - len(self._given_up) < self.size.least
            ) or not self.options.elastic:
                self.listener.report_fault(reason)
            elif reason.partition("\n")[0] != said:
                said = reason.partition("\n")[0]
                self.listener.announce(reason, warning=True)
            if place in self._given_up:
                return
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LAST_RETRY_SECONDS)
            await session.stop()
            self._connect(place)

    def _failure(self, host: str, session: Child) -> tuple[str, bool]:
        status, log = session.exit.result(), session.tail()
        if status != _SSH_FAILED:
            fix = what_to_check(self.python, self.options.setup)
            fix = "" if "could not reach the head" in log else f"\n{fix}"
            fact = f"The agent did not start on {host}: it {processes.describe_exit(status)}.{fix}"
            return processes.with_log(fact, log), False
        _, cause, fix, retry = next(each for each in _CAUSES if re.search(each[0], log))
        fact = f"Cannot log in to {host}: {cause}.\n{fix.format(host=host)}"
        return processes.with_log(fact, log), retry
