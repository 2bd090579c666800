"""The three real Slurm nodes that `tests/slurm-testbed up` starts.

Import the fixture where it is needed: `from testbed import slurm`.
"""

import contextlib
import functools
import os
import re
import shlex
import socket
import subprocess
from pathlib import Path

import pytest
from live_kernel import wait_until

SCRIPT = Path(__file__).parents[1] / "slurm-testbed"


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

    def jobs_of(self, cluster_id):
        """The ids of the jobs that a cluster has submitted and that are not yet gone."""
        return self.run("squeue", "-h", "-o", "%i", f"--name=nbdist-{cluster_id}").split()

    def job(self, job_id):
        """What Slurm records of a job."""
        record = self.run("scontrol", "--oneliner", "show", "job", job_id)
        return dict(re.findall(r"(\S+?)=(.*?)(?= \S+=|$)", record))

    @contextlib.contextmanager
    def allocation(self, *arguments):
        """A running job of the user's own. Gives its id."""
        said = subprocess.run(
            ["salloc", "--no-shell", *arguments], capture_output=True, text=True, check=True
        )
        job = re.search(r"Granted job allocation (\d+)", said.stderr)[1]
        try:
            yield job
        finally:
            self.run("scancel", "--quiet", job)

    def on(self, host, *command):
        """The command that runs another on a node, outside Slurm."""
        slurmd = Path(os.environ["SLURM_CONF"]).with_name(f"{host}.pid").read_text().strip()
        return ["nsenter", f"--target={slurmd}", "--net", "--mount", "--uts", *map(str, command)]

    def address(self, host):
        return socket.gethostbyname(host)

    @contextlib.contextmanager
    def unplugged(self, host):
        """The node's processes live on, but nothing reaches or leaves it."""
        self.run(SCRIPT, "cut-node", host.removeprefix("node"))
        try:
            yield
        finally:
            self.run(SCRIPT, "join-node", host.removeprefix("node"))
            self.start_node(host)

    @contextlib.contextmanager
    def stopped(self, host):
        """As in a power cut."""
        self.stop_node(host)
        try:
            yield
        finally:
            self.start_node(host)

    def stop_node(self, host):
        self.run(SCRIPT, "stop-node", host.removeprefix("node"))

    def start_node(self, host):
        def in_service():
            # A node that is down shows as "mix" until its last job has been cleared.
            self.run(SCRIPT, "start-node", host.removeprefix("node"))
            return "Reason=" not in self.run("scontrol", "show", "node", host)

        wait_until(in_service, f"{host} to serve again")


@pytest.fixture(scope="session")
def slurm():
    """Points this process, and the kernels that it starts from now on, at the test bed."""
    if reason := why_unusable():
        pytest.skip(reason)
    name, _, value = shlex.split(control("env").stdout)[1].partition("=")
    os.environ[name] = value
    return Testbed()
