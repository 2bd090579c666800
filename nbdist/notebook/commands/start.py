"""Start the cluster. Takes the cluster options."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.display.status import headline
from nbdist.errors import fault_error
from nbdist.options.cluster import CLUSTER_OPTIONS
from nbdist.options.parser import read_arguments

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

OPTIONS = CLUSTER_OPTIONS


def run(shell: InteractiveShell, argv: list[str]) -> None:
    given, _ = read_arguments(argv, OPTIONS)
    if session.rehearsed(given):
        return
    verb = "Already running:" if session.current() else "Started"
    status = session.ensure(given).status()
    if status.fault:
        raise fault_error(status.fault)
    print(f"{verb} {headline(status)}.")
