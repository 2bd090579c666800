"""Copy a survivor's variables, all or those named, into ranks that were replaced."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session, transfer
from nbdist.options import values
from nbdist.options.parser import Option, read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

OPTIONS = (
    Option("rank", transfer.read_rank, "Copy from this rank. Default: the first survivor.", "R"),
    Option("into", values.number_list, "Copy into these. Default: the empty ranks.", "RANKS"),
)


def run(shell: InteractiveShell, argv: list[str]) -> None:
    given, names = read_arguments(argv, OPTIONS, words=len(argv))
    print(session.require().refill(*names, **given))
