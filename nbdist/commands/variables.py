"""Copying variables between the notebook and the ranks, and from rank to rank."""

from typing import Any

from nbdist.commands.registry import MANY, Invocation, command
from nbdist.errors import TransferError
from nbdist.options import values
from nbdist.options.parser import Option
from nbdist.text.ranges import LARGEST

read_rank = values.whole_number(0, LARGEST)

_DRY_RUN = Option("dry_run", values.switch, "Only say what would be copied and overwritten.")
_REFILL_OPTIONS = (
    Option("rank", read_rank, "Copy from this rank. Default: a replica of each variable.", "R"),
    Option(
        "into", values.number_list, "Overwrite these. Default: fill the replaced ranks.", "RANKS"
    ),
    Option(
        "force", values.switch, "Copy NaN over finite values, and from a --rank that is no replica."
    ),
    _DRY_RUN,
)
_SYNC_OPTIONS = (
    Option("rank", read_rank, "Copy from this rank. Default: 0.", "R"),
    Option("into", values.number_list, "Copy into these. Default: its replicas, or all.", "RANKS"),
    Option("force", values.switch, "Copy NaN or inf over finite values."),
    _DRY_RUN,
)


@command("push", words=MANY)
def push(call: Invocation) -> None:
    """Copy variables from the notebook to every rank: push NAME..."""
    from nbdist.cluster import transfer

    transfer.check_names(call.words, "push")
    for name in call.words:
        if name not in call.namespace:
            fix = values.suggest(name, call.namespace) or "Run the cell that sets it first."
            raise TransferError(f"Cannot push {name}: the notebook has no such variable.\n{fix}")
    call.cluster.push({name: call.namespace[name] for name in call.words})


@command(
    "pull", [Option("rank", read_rank, "Take this rank's value, not a list.", "R")], words=MANY
)
def pull(call: Invocation) -> Any:
    """Copy variables from the ranks to the notebook, each as a list by rank: pull NAME..."""
    from nbdist.cluster import transfer

    pulled = transfer.pull(call.cluster.connection, call.words, call.given.get("rank"))
    call.namespace.update(zip(call.words, pulled, strict=True))
    # Otherwise the value would be displayed, and a large one kept for good in Out.
    if call.assigned:
        return pulled[0] if len(pulled) == 1 else tuple(pulled)
    return None


@command("refill", _REFILL_OPTIONS, words=MANY)
def refill(call: Invocation) -> None:
    """Copy the variables that replaced ranks lack, or those named, each from a replica."""
    print(call.cluster.refill(*call.words, **call.given))


@command("sync", _SYNC_OPTIONS, words=MANY)
def sync(call: Invocation) -> None:
    """Make models, optimizers or other variables equal to one rank's, in place: sync NAME..."""
    print(call.cluster.sync(*call.words, **call.given))
