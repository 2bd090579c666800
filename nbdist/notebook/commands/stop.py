"""End the ranks and all that they started, or a kept cluster: stop [ID]"""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell


def run(shell: InteractiveShell, argv: list[str]) -> None:
    _, ids = read_arguments(argv, (), words=1)
    cluster = session.current()
    if ids and not (cluster and cluster.id == ids[0]):
        from nbdist.cluster import kept

        print(f"Stopped cluster {kept.stop(ids[0])}.")
    elif not cluster:
        print("The start was given up." if session.give_up_starts() else "No cluster is running.")
    elif cluster.is_driven_elsewhere():
        cluster.stop()
        print(f"Another kernel drives cluster {cluster.id}, so it was left running.")
    else:
        cluster.stop()
        print("Stopped.")
