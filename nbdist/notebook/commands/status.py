"""Show the ranks, where they run, and the cluster's options."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.display.status import describe
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def run(shell: InteractiveShell, argv: list[str]) -> None:
    read_arguments(argv, ())
    cluster = session.current()
    print(describe(cluster.status(detailed=True)) if cluster else "No cluster is running.")
