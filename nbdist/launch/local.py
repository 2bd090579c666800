"""One agent, on this machine."""

from __future__ import annotations

import shlex

from nbdist.errors import StartError
from nbdist.launch import prestart
from nbdist.launch.agent_command import what_to_check
from nbdist.launch.child import Child
from nbdist.launch.launcher import Launcher
from nbdist.protocol.agent_config import AgentConfig
from nbdist.protocol.handshake import Handshake
from nbdist.system import processes


class LocalLauncher(Launcher):
    name = "local"

    _agent: Child | None = None
    _arrived = False

    def describe(self) -> str:
        return shlex.join(self.agent_command)

    def launch(self, ticket: AgentConfig) -> None:
        command, log = self.agent_command, self.folder / prestart.LOG
        where = self.origin.folder, self.origin.environ
        try:
            agent = Child(command, log, *where, ticket.to_line(), prestart.take(command, *where))
        except OSError as error:
            raise StartError(
                f"Cannot run {command[0]}: {error.strerror}.\n"
                "Give --python the path of a Python that has torch and ipyparallel."
            ) from None
        self._agent, self._arrived = agent, False
        self.in_background(self._watch(agent))

    def arrived(self, hello: Handshake) -> None:
        self._arrived = True

    async def stop_agents(self) -> None:
        await super().stop_agents()
        if self._agent:
            await self._agent.stop()

    async def _watch(self, agent: Child) -> None:
        await agent.ended()
        how = processes.describe_exit(agent.exit.result())
        fact = f"The agent on this machine {how}."
        if not self._arrived:
            fix = what_to_check(self.python, self.options.setup)
            fact = f"The ranks' Python did not start: it {how}.\n{fix}"
        self.listener.report_fault(processes.with_log(fact, agent.tail()))
