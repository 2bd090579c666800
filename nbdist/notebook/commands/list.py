"""Show the clusters that were started with --keep."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.commands import list as list_command

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

OPTIONS = list_command.OPTIONS


def run(shell: InteractiveShell, argv: list[str]) -> None:
    list_command.main(argv)
