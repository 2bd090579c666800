"""What NCCL must be told where ranks share a GPU, and what that overrules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from nbdist.errors import OptionError
from nbdist.head.agents import Node
from nbdist.nccl_settings import HOST_ID, POSING, SOCKETS_ONLY
from nbdist.placement.plan import Plan


def settings(plan: Plan, sockets_only: bool, host_id: str) -> dict[str, str]:
    """For a rank of the node with this plan. Empty in a cluster where no GPU is shared."""
    posing = {HOST_ID: host_id, **POSING} if plan.shares_gpus else {}
    return {**posing, **(SOCKETS_ONLY if sockets_only else {})}


def check(plans: Mapping[Node, Plan], env: Mapping[str, str]) -> None:
    """Raises OptionError if --env asks for what sharing rules out."""
    for node, plan in plans.items():
        if plan.shares_gpus:
            for name, need in _conflicts(settings(plan, True, ""), env):
                raise OptionError(
                    f"Cannot use --env {name}={env[name]}: ranks share a GPU on {node.host}, which "
                    f"needs {need}.\nLeave it out, or start no more ranks than there are GPUs."
                )


def overruled(node: Node, sockets_only: bool) -> Iterator[str]:
    """A warning for each setting that the node has from its environment or an nccl.conf."""
    assert node.plan and node.runtime
    has = node.runtime.nccl_settings
    for name, need in _conflicts(settings(node.plan, sockets_only, ""), has):
        yield f"{name}={has[name]} is overruled on {node.host}: --share-gpus needs {need}."


def _conflicts(needed: Mapping[str, str], given: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for name, value in needed.items():
        if given.get(name, value).lower() != value.lower():
            yield name, f"another {name} for each rank" if name == HOST_ID else f"{name}={value}"
