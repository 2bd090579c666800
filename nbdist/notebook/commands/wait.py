"""Wait for the background cells, and fail if one did. Interrupting the wait spares them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def run(shell: InteractiveShell, argv: list[str]) -> None:
    read_arguments(argv, ())
    session.require().wait()
