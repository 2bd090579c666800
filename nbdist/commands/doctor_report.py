"""What `doctor` examines: this machine, or the nodes of a cluster."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nbdist.doctor.checks import Finding
from nbdist.doctor.diagnosis import Diagnosis, NodeReport, diagnose
from nbdist.doctor.facts import ANSWER_MARK, NodeFacts, installed_versions
from nbdist.errors import Error, OptionError
from nbdist.launch.agent_command import after_setup
from nbdist.options import presets
from nbdist.options.cluster import ClusterOptions
from nbdist.options.placement import request_of
from nbdist.placement.plan import plan
from nbdist.protocol.rpc import RemoteName, bind
from nbdist.system import processes
from nbdist.system.environment import inheritable
from nbdist.system.nccl_settings import check_for_sharing
from nbdist.text.ranges import name_ranks

if TYPE_CHECKING:
    from nbdist.cluster.cluster import Cluster
    from nbdist.doctor import collect
    from nbdist.protocol.status import ClusterStatus, RankStatus
else:
    collect = RemoteName("nbdist.doctor.collect")  # it runs on the ranks, and imports torch

_IMPORT_SECONDS = 300  # importing torch from a cold shared disk can take minutes
_ANSWER_SECONDS = 60  # a rank that holds its GIL cannot answer


def diagnose_this_machine(given: Mapping[str, Any]) -> Diagnosis:
    options = presets.resolve(given)
    facts = _examine_in_child(options)
    try:
        planned = plan(facts.machine, request_of(options))
        if planned.shares_gpus:
            check_for_sharing(options.env, facts.host)
        report = NodeReport(facts, planned)
    except OptionError as refusal:
        report = NodeReport(facts, refusal)
    return diagnose([report], installed_versions())


def _examine_in_child(options: ClusterOptions) -> NodeFacts:
    """The child is the ranks' Python, and may import torch and start CUDA as a kernel may not."""
    python = options.python or sys.executable
    command = processes.python_command(python, "nbdist.doctor.collect")
    fix = f"Check {'--setup, and ' if options.setup else ''}that it is Python 3.10 or later."
    try:
        child = subprocess.run(
            after_setup(options.setup, command),
            env={**inheritable(os.environ), **options.env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_IMPORT_SECONDS,
        )
    except OSError as error:
        raise OptionError(
            f"Cannot run {python}: {error.strerror}.\nGive --python the path of a Python."
        ) from None
    except subprocess.TimeoutExpired:
        raise Error(
            f"Importing torch and asking the GPU driver did not end in {_IMPORT_SECONDS} s.\n"
            "If nvidia-smi or rocm-smi hangs too, the driver is stuck and needs a reboot."
        ) from None
    # --setup, or a start-up file of that Python, may have printed before the answer.
    printed, marked, answer = child.stdout.partition(ANSWER_MARK)
    if child.returncode or not marked:
        fact = f"{python} {processes.describe_exit(child.returncode)} without a result.\n{fix}"
        log = (printed + child.stderr).decode(errors="replace")[-2000:]
        raise Error(processes.with_log(fact, log))
    facts: NodeFacts = pickle.loads(answer)
    return facts


def diagnose_cluster(cluster: Cluster) -> Diagnosis:
    status = cluster.status()
    if status.released:
        fact = f"{status.released} Only this machine was checked."
        local = diagnose_this_machine({})
        released = Finding("cluster", "warning", fact, "Run a cell first, to check its nodes.")
        return replace(local, findings=(released, *local.findings))
    living = [rank for rank in status.ranks if rank.state not in ("dead", "silent")]
    living *= not status.fault
    diagnosis = _examine_nodes(cluster, status, living) if living else diagnose_this_machine({})
    if living and len(living) == len(status.ranks) and not status.outage:
        return diagnosis
    dead = [rank.rank for rank in status.ranks if rank.state == "dead"]
    fact = (
        status.fault
        or status.outage.partition("\n")[0]
        or f"The cluster has lost {name_ranks(dead)}."
    )
    fact += "" if living else " Only this machine was checked."
    fix = "%nbdist heal replaces dead ranks, and the others keep their variables. "
    fix += status.way_back
    if status.fault:
        fix = f"%nbdist restart gives new, empty ranks. {status.way_back}"
    elif status.outage:
        fix = "%nbdist status says how to go on."
    broken = Finding("cluster", "problem", fact, fix)
    return replace(diagnosis, findings=(broken, *diagnosis.findings))


def _examine_nodes(cluster: Cluster, status: ClusterStatus, living: list[RankStatus]) -> Diagnosis:
    """One rank on each node answers, on its side thread, so a running cell is no obstacle."""
    one_per_node = list({rank.node_rank: rank for rank in living}.values())
    ranks = [rank.rank for rank in one_per_node]
    answers = cluster.connection.ask_ranks(bind(collect.examine), ranks, _ANSWER_SECONDS)
    reports = []
    for asked, answer in zip(one_per_node, answers, strict=True):
        node = status.nodes[asked.node_rank]
        pids = [rank.pid for rank in status.ranks if rank.node_rank == asked.node_rank]
        reports.append(NodeReport(NodeFacts(node.host, node.machine, **answer), node.plan, pids))
    return diagnose(reports, installed_versions())
