"""Check the cluster's nodes, and say how to fix what is wrong.

Before a start, or with options, check the notebook's own machine.
"""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING

from nbdist.cluster import session
from nbdist.cluster.cluster import Cluster
from nbdist.commands.doctor import diagnose_this_machine
from nbdist.doctor.diagnosis import Diagnosis, NodeReport, diagnose
from nbdist.doctor.facts import NodeFacts, installed_versions
from nbdist.doctor.finding import Finding
from nbdist.options.parser import read_arguments
from nbdist.options.placement import DOCTOR_OPTIONS
from nbdist.protocol.status import ClusterStatus, RankStatus
from nbdist.text.ranges import name_ranks

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

OPTIONS = DOCTOR_OPTIONS
_PATIENCE_S = 60  # a rank that holds its GIL cannot answer


def run(shell: InteractiveShell, argv: list[str]) -> None:
    given, _ = read_arguments(argv, OPTIONS)
    as_json = given.pop("json", False)
    cluster = session.current()
    if cluster is None or given:
        diagnosis = diagnose_this_machine(given)
    else:
        diagnosis = diagnose_cluster(cluster)
    print(json.dumps(diagnosis.to_json()) if as_json else diagnosis)


def diagnose_cluster(cluster: Cluster) -> Diagnosis:
    status = cluster.status()
    living = [rank for rank in status.ranks if rank.state != "dead" and not status.fault]
    diagnosis = _ask(cluster, status, living) if living else diagnose_this_machine({})
    if living and len(living) == len(status.ranks):
        return diagnosis
    dead = [rank.rank for rank in status.ranks if rank.state == "dead"]
    fact = status.fault or f"The cluster has lost {name_ranks(dead)}."
    fact += "" if living else " Only this machine was checked."
    broken = Finding("cluster", "problem", fact, "%nbdist restart gives new, empty ranks.")
    return replace(diagnosis, findings=(broken, *diagnosis.findings))


def _ask(cluster: Cluster, status: ClusterStatus, living: list[RankStatus]) -> Diagnosis:
    """One rank on each node answers, on its side thread, so a running cell is no obstacle."""
    one_per_node = list({rank.node_rank: rank for rank in living}.values())
    ranks = [rank.rank for rank in one_per_node]
    answers = cluster.ask("nbdist.doctor.collect:examine", {}, ranks, _PATIENCE_S)
    patients = []
    for asked, answer in zip(one_per_node, answers, strict=True):
        node = status.nodes[asked.node_rank]
        pids = [rank.pid for rank in status.ranks if rank.node_rank == asked.node_rank]
        patients.append(NodeReport(NodeFacts(node.host, node.machine, **answer), node.plan, pids))
    return diagnose(patients, installed_versions())
