"""Take over a cluster that was started with --keep, and its variables: attach [ID]"""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def run(shell: InteractiveShell, argv: list[str]) -> None:
    _, ids = read_arguments(argv, (), words=1)
    session.attach(*ids)
