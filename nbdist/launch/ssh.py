"""An agent on each of --hosts, started with the user's own ssh."""

import asyncio
import dataclasses
import re
import shlex
from typing import Any

from nbdist.launch.child import Child
from nbdist.launch.launcher import Launcher
from nbdist.options.nodes import NodeCount
from nbdist.protocol.agent_config import AgentConfig
from nbdist.protocol.handshake import HEAD_UNREACHABLE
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

    def launch(self, config: AgentConfig) -> None:
        self._config = config
        for place in self.expected():
            self._connect(place)
            self.tasks.start(self._await_arrival(place))

    async def lost(self, place: int, cause: str) -> str:
        session = self._sessions[place]
        ended = await session.ended(1.0)
        self.arrived.discard(place)
        await session.stop()
        if self.options.elastic:
            self._given_up.add(place)
            self.tasks.start(self._reconnect(place))
        if not ended:
            return cause
        how = processes.describe_exit(session.exit.result())
        fact = f"{cause}\nThe ssh session to {self.options.hosts[place]} {how}."
        return processes.with_log(fact, session.tail())

    async def replenish(self) -> None:
        for place in list(self._given_up):
            await self._reconnect(place, delay=0)

    async def stop_agents(self) -> None:
        grace = {place: 3.0 * (place in self.arrived) for place in self._sessions}
        await super().stop_agents()
        await asyncio.gather(*(each.stop(grace[place]) for place, each in self._sessions.items()))
        self._sessions.clear()
        self._given_up.clear()

    def _connect(self, place: int) -> None:
        host = self.options.hosts[place]
        # BatchMode does not reach a jump host's ssh, which has no terminal but might open a window.
        environ = {**self.origin.environ, "SSH_ASKPASS_REQUIRE": "never"}
        line = dataclasses.replace(self._config, place=place).to_line()
        log = self.folder / f"ssh-{place}.log"
        fix = "Install OpenSSH's client, or put it on PATH."
        ssh = command(host, self.agent_command)
        self._sessions[place] = Child(ssh, log, "/", environ, fix, line)

    async def _reconnect(self, place: int, delay: float = _FIRST_RETRY_SECONDS) -> None:
        await asyncio.sleep(delay)
        if place in self._given_up:
            self._given_up.discard(place)
            self._connect(place)
            self.tasks.start(self._await_arrival(place))

    async def _await_arrival(self, place: int) -> None:
        """An elastic cluster keeps trying a host that may only be late."""
        pause, said = _FIRST_RETRY_SECONDS, ""
        while True:
            session = self._sessions[place]
            while not await session.ended(0.2) and place not in self.arrived:
                pass
            if place in self.arrived:
                return
            fact, retry = self._failure(self.options.hosts[place], session)
            reason = processes.with_log(fact, session.tail())
            if not (retry and self.options.elastic):
                self._given_up.add(place)
            too_few = self.size.most - len(self._given_up) < self.size.least
            if (too_few and not self.arrived) or not self.options.elastic:
                self.listener.report_fault(reason)
            elif fact != said:
                said = fact
                self.listener.announce(reason, warning=True)
            if place in self._given_up:
                return
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, _LAST_RETRY_SECONDS)
            await session.stop()
            self._connect(place)

    def _failure(self, host: str, session: Child) -> tuple[str, bool]:
        """What to tell the user, and whether to try again."""
        status, log = session.exit.result(), session.tail()
        if status != _SSH_FAILED:
            fix = "" if status == HEAD_UNREACHABLE else f"\n{self.what_to_check}"
            how = processes.describe_exit(status)
            return f"The agent did not start on {host}: it {how}.{fix}", False
        _, cause, fix, retry = next(each for each in _CAUSES if re.search(each[0], log))
        return f"Cannot log in to {host}: {cause}.\n{fix.format(host=host)}", retry
