"""What NCCL must be told where ranks share a GPU, and what that overrules."""

from __future__ import annotations

from collections.abc import Iterator

from nbdist.head.nodes.agents import AgentHandle
from nbdist.placement.plan import Plan
from nbdist.system.nccl_settings import HOST_ID, POSING, SOCKETS_ONLY, conflicts


def settings(plan: Plan, sockets_only: bool, host_id: str) -> dict[str, str]:
    """For a rank of the node with this plan. Empty in a cluster where no GPU is shared."""
    posing = {HOST_ID: host_id, **POSING} if plan.shares_gpus else {}
    return {**posing, **(SOCKETS_ONLY if sockets_only else {})}


def overruled(node: AgentHandle, sockets_only: bool) -> Iterator[str]:
    """A warning for each setting that the node has from its environment or an nccl.conf."""
    assert node.plan and node.runtime
    has = node.runtime.nccl_settings
    for name, need in conflicts(settings(node.plan, sockets_only, ""), has):
        yield f"{name}={has[name]} is overruled on {node.host}: --share-gpus needs {need}."
