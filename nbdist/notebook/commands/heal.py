"""Rebuild the process groups in place, and replace any dead rank. Variables are kept."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def run(shell: InteractiveShell, argv: list[str]) -> None:
    read_arguments(argv, ())
    print(session.require().heal())
