"""One agent, on this machine."""

import shlex

from nbdist.launch import prestart
from nbdist.launch.child import Child
from nbdist.launch.launcher import Launcher
from nbdist.protocol.agent_config import AgentConfig
from nbdist.system import processes


class LocalLauncher(Launcher):
    name = "local"
    remote = False

    _agent: Child | None = None

    def describe(self) -> str:
        return shlex.join(self.agent_command)

    def launch(self, config: AgentConfig) -> None:
        command, log = self.agent_command, self.folder / prestart.LOG
        where = self.origin.folder, self.origin.environ
        started = self.prestarted.take(command, *where) if self.prestarted else None
        fix = "Give --python the path of a Python that has torch and ipyparallel."
        self._agent = Child(command, log, *where, fix, config.to_line(), started)
        self.tasks.start(self._watch(self._agent))

    async def stop_agents(self) -> None:
        await super().stop_agents()
        if self._agent:
            await self._agent.stop()

    async def _watch(self, agent: Child) -> None:
        await agent.ended()
        how = processes.describe_exit(agent.exit.result())
        fact = f"The agent on this machine {how}."
        if not self.arrived:
            fact = f"The ranks' Python did not start: it {how}.\n{self.what_to_check}"
        self.listener.report_fault(processes.with_log(fact, agent.tail()))
