"""Getting the ranks to work together again after a hang or a death."""

from __future__ import annotations

from nbdist.commands.registry import MANY, Invocation, command
from nbdist.commands.variables import read_rank
from nbdist.options import values
from nbdist.options.parser import Option

_REFILL_OPTIONS = (
    Option("rank", read_rank, "Copy from this rank. Default: the first survivor.", "R"),
    Option("into", values.number_list, "Copy into these. Default: the empty ranks.", "RANKS"),
)


@command("heal")
def heal(call: Invocation) -> None:
    """Rebuild the process groups in place, and replace any dead rank. Variables are kept."""
    print(call.cluster.heal())


@command("refill", _REFILL_OPTIONS, words=MANY)
def refill(call: Invocation) -> None:
    """Copy a survivor's variables, all or those named, into ranks that were replaced."""
    print(call.cluster.refill(*call.words, **call.given))


@command("sync", [Option("rank", read_rank, "Copy from this rank. Default: 0.", "R")], words=MANY)
def sync(call: Invocation) -> None:
    """Make models, optimizers or other variables equal to one rank's, in place: sync NAME..."""
    print(call.cluster.sync(*call.words, **call.given))
