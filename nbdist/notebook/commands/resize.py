"""Take in the nodes that wait. The ranks that there are keep their variables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def run(shell: InteractiveShell, argv: list[str]) -> None:
    read_arguments(argv, ())
    print(session.require().resize())
