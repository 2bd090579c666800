"""Copy variables from the notebook to every rank: push NAME..."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session, transfer
from nbdist.errors import TransferError
from nbdist.options.parser import read_arguments
from nbdist.options.values import suggest

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def run(shell: InteractiveShell, argv: list[str]) -> None:
    _, names = read_arguments(argv, (), words=len(argv))
    transfer.check_names(names, "push")
    for name in names:
        if name not in shell.user_ns:
            fix = suggest(name, shell.user_ns) or "Run the cell that sets it first."
            raise TransferError(f"Cannot push {name}: the notebook has no such variable.\n{fix}")
    session.require().push({name: shell.user_ns[name] for name in names})
