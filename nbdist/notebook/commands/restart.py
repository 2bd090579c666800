"""Replace the ranks with empty ones. Cluster options that are not given stay as they were."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.display.status import headline
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

OPTIONS = CLUSTER_OPTIONS


def run(shell: InteractiveShell, argv: list[str]) -> None:
    given, _ = read_arguments(argv, OPTIONS)
    if cluster := session.current():
        cluster.restart_with(given)
        if not given.get("dry_run"):
            print(f"Restarted {headline(cluster.status())}.")
    elif not session.rehearsed(given):
        print(f"Started {headline(session.ensure(given).status())}.")
