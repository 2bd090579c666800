"""Check this machine for what would stop or slow its ranks, and say how to fix it.

The exit status is 1 if there is a problem, and 0 if there are only warnings.
"""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from nbdist.doctor.diagnosis import Diagnosis, NodeReport, diagnose
from nbdist.doctor.facts import ANSWER_MARK, NodeFacts, installed_versions
from nbdist.errors import Error, OptionError
from nbdist.launch.agent_command import after_setup
from nbdist.options import presets
from nbdist.options.cluster import ClusterOptions
from nbdist.options.parser import read_arguments
from nbdist.options.placement import DOCTOR_OPTIONS, request_of
from nbdist.placement.plan import plan
from nbdist.system import processes
from nbdist.system.environment import inheritable
from nbdist.system.nccl_settings import check_for_sharing

OPTIONS = DOCTOR_OPTIONS

_PATIENCE = 300  # seconds; importing torch from a cold shared disk can take minutes


def main(argv: list[str]) -> int:
    given, _ = read_arguments(argv, OPTIONS)
    as_json = given.pop("json", False)
    diagnosis = diagnose_this_machine(given)
    print(json.dumps(diagnosis.to_json()) if as_json else diagnosis)
    return int(diagnosis.has_problems)


def diagnose_this_machine(given: Mapping[str, Any]) -> Diagnosis:
    options = presets.resolve(given)
    facts = _examine_in_child(options)
    try:
        planned = plan(facts.machine, request_of(options))
        if planned.shares_gpus:
            check_for_sharing(options.env, facts.host)
        patient = NodeReport(facts, planned)
    except OptionError as refusal:
        patient = NodeReport(facts, refusal)
    return diagnose([patient], installed_versions())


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
            timeout=_PATIENCE,
        )
    except OSError as error:
        raise OptionError(
            f"Cannot run {python}: {error.strerror}.\nGive --python the path of a Python."
        ) from None
    except subprocess.TimeoutExpired:
        raise Error(
            f"Importing torch and asking the GPU driver did not end in {_PATIENCE} s.\n"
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
