"""Make models, optimizers or other variables equal to one rank's, in place: sync NAME..."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session, transfer
from nbdist.options.parser import Option, read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

OPTIONS = (Option("rank", transfer.read_rank, "Copy from this rank. Default: 0.", "R"),)


def run(shell: InteractiveShell, argv: list[str]) -> None:
    given, names = read_arguments(argv, OPTIONS, words=len(argv))
    print(session.require().sync(*names, **given))
