"""From --backend to the string that torch is given, and what NCCL is told for shared GPUs."""

from collections.abc import Iterator, Sequence

from nbdist.errors import OptionError
from nbdist.head.nodes.agents import AgentHandle
from nbdist.options.values import suggest
from nbdist.placement.plan import Plan
from nbdist.system.nccl_settings import HOST_ID, POSING, SOCKETS_ONLY, conflicts


def choose(wanted: str, on_gpus: bool, nodes: Sequence[AgentHandle]) -> str:
    """Raises OptionError for a backend that these nodes cannot run."""
    if wanted == "none":
        return wanted
    if wanted == "auto":
        have_nccl = all(node.runtime and "nccl" in node.runtime.backends for node in nodes)
        return "cpu:gloo,cuda:nccl" if on_gpus and have_nccl else "gloo"
    for name in (part.rpartition(":")[2] for part in wanted.split(",")):
        if name == "nccl" and not on_gpus:
            raise OptionError(
                f"Cannot use --backend {wanted}: NCCL needs a GPU for every rank, and these ranks "
                "are on the CPU.\n"
                "Use --backend gloo, or see %nbdist doctor if there should be GPUs."
            )
        for node in nodes:
            assert node.runtime
            usable = [each for each in node.runtime.backends if each not in ("undefined", "fake")]
            if name not in node.runtime.backends:
                fix = suggest(name, {"auto", "none", "nccl", *usable} - {name})
                raise OptionError(
                    f"Cannot use --backend {wanted}: torch {node.runtime.torch} on {node.host} has "
                    f"{', '.join(usable)}, but no {name}.\n"
                    + (fix or "If a plug-in provides it, name that module in --preload.")
                )
    return wanted


def sharing_settings(plan: Plan, sockets_only: bool, host_id: str) -> dict[str, str]:
    """For a rank of the node with this plan. Empty in a cluster where no GPU is shared."""
    posing = {HOST_ID: host_id, **POSING} if plan.shares_gpus else {}
    return {**posing, **(SOCKETS_ONLY if sockets_only else {})}


def overruled(node: AgentHandle, sockets_only: bool) -> Iterator[str]:
    """A warning for each setting that the node has from its environment or an nccl.conf."""
    assert node.plan and node.runtime
    has = node.runtime.nccl_settings
    for name, need in conflicts(sharing_settings(node.plan, sockets_only, ""), has):
        yield f"{name}={has[name]} is overruled on {node.host}: --share-gpus needs {need}."
