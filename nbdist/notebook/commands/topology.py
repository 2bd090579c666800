"""Show where each rank sits on its machine. Before a start, or with options, show a plan."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING

from IPython.display import display

from nbdist.cluster import session
from nbdist.cluster.cluster import Cluster
from nbdist.commands.topology import planned
from nbdist.display.topology import Topology, as_reported
from nbdist.options.parser import read_arguments
from nbdist.options.placement import TOPOLOGY_OPTIONS
from nbdist.placement.machine_file import save_machine
from nbdist.protocol.status import ClusterStatus

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

OPTIONS = TOPOLOGY_OPTIONS


def run(shell: InteractiveShell, argv: list[str]) -> None:
    given, _ = read_arguments(argv, OPTIONS)
    as_json = given.pop("json", False)
    cluster = session.current()
    status = cluster.status() if cluster else None
    if cluster and status and status.ranks and set(given) <= {"save"}:
        if "save" in given:
            save_machine(status.nodes[0].machine, os.path.expanduser(given["save"]))
        topology = observed(cluster, status)
    else:
        topology = planned(given, [node.machine for node in status.nodes] if status else ())
    if as_json:
        print(json.dumps(topology.to_json()))
    else:
        display(topology)


def observed(cluster: Cluster, status: ClusterStatus) -> Topology:
    """What the ranks say of themselves. Only the thread that runs cells knows its device."""
    remark = ""
    if status.fault or any(rank.state != "idle" for rank in status.ranks):
        reports = [rank.observed for rank in status.ranks]
        remark = "As the ranks reported it when they started: some are busy or gone now."
    else:
        reports = cluster.call("nbdist.rank.pinning:observe")
    return as_reported(status, reports, remark)
