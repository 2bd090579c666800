"""The three real Slurm nodes that `tests/slurm-testbed up` starts.

Import the fixture where it is needed: `from testbed import slurm`.
"""

import functools
import os
import shlex
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("slurm-testbed")


def control(*arguments):
    return subprocess.run([SCRIPT, *map(str, arguments)], capture_output=True, text=True)


@functools.cache
def why_unusable():
    if os.geteuid():
        return "the Slurm test bed needs root"
    if control("status").returncode:
        return "the Slurm test bed is not up: run tests/slurm-testbed up"
    return ""


class Testbed:
    __test__ = False

    def run(self, *command):
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    def jobs(self):
        """The state of each job that is queued or running, by id."""
        return dict(map(str.split, self.run("squeue", "-h", "-o", "%i %T").splitlines()))

    def stop_node(self, host):
        self.run(SCRIPT, "stop-node", host.removeprefix("node"))

    def start_node(self, host):
        self.run(SCRIPT, "start-node", host.removeprefix("node"))


@pytest.fixture(scope="session")
def slurm():
    """Points this process, and the kernels that it starts from now on, at the test bed."""
    if reason := why_unusable():
        pytest.skip(reason)
    name, _, value = shlex.split(control("env").stdout)[1].partition("=")
    os.environ[name] = value
    return Testbed()
