"""The methods that the head calls on an agent, as in `on_agent.fork_ranks`."""

from typing import TYPE_CHECKING

from nbdist.protocol.rpc import RemoteName

__all__ = ["on_agent"]

if TYPE_CHECKING:
    from nbdist.node.agent import Agent as on_agent
else:
    on_agent = RemoteName("nbdist.node.agent:Agent")
