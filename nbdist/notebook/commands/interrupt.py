"""Interrupt the background cells. Doing it again replaces a rank that ignores it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def run(shell: InteractiveShell, argv: list[str]) -> None:
    read_arguments(argv, ())
    print("Interrupting." if session.require().interrupt() else "No cell is running.")
