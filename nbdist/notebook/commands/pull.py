"""Copy variables from the ranks to the notebook, each as a list by rank: pull NAME..."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nbdist.cluster import session, transfer
from nbdist.notebook import running_cell
from nbdist.options.parser import Option, read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

OPTIONS = (Option("rank", transfer.read_rank, "Take this rank's value, not a list.", "R"),)


def run(shell: InteractiveShell, argv: list[str]) -> Any:
    given, names = read_arguments(argv, OPTIONS, words=len(argv))
    pulled = transfer.pull(session.require().connection, names, given.get("rank"))
    shell.user_ns.update(zip(names, pulled, strict=True))
    # Otherwise the value would be displayed, and a large one kept for good in Out.
    if running_cell.assigns_magic():
        return pulled[0] if len(pulled) == 1 else tuple(pulled)
    return None
