"""Timings on the Slurm test bed's three nodes."""

import contextlib
import subprocess
import sys

import pytest
from testbed import slurm  # noqa: F401

import nbdist

# Each node's monotonic clock is a further 1000 s ahead, as if it had been booted earlier.
SKEWED_PYTHON = f"""#!/bin/sh
exec unshare --time --monotonic $((SLURM_NODEID * 1000)) {sys.executable} "$@"
"""


@pytest.fixture(scope="module")
def nodes(slurm, tmp_path_factory):  # noqa: F811
    python = tmp_path_factory.mktemp("skew") / "python"
    python.write_text(SKEWED_PYTHON)
    python.chmod(0o755)
    with nbdist.start(launcher="slurm", nnodes=3, nproc=1, device="cpu", python=python) as cluster:
        yield cluster


@contextlib.contextmanager
def throttled(source, target):
    """Limit what one node sends to one other."""

    def run(*words):
        command = ["ip", "netns", "exec", f"slurmtb-{source}", *" ".join(words).split()]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    address = run("getent hosts", target).split()[0]
    run("tc qdisc add dev eth0 root handle 1: htb")
    try:
        run("tc class add dev eth0 parent 1: classid 1:1 htb rate 80mbit")
        run("tc filter add dev eth0 parent 1: u32 match ip dst", address, "flowid 1:1")
        yield
    finally:
        run("tc qdisc del dev eth0 root")


def test_the_throttled_link_is_the_one_named(nodes):
    hosts = [rank.host for rank in nodes.status().ranks]
    even = nodes.p2p(sizes="8,1MiB", budget=1)
    assert {row.link for row in even.rows} == {"network"}
    assert even.slow_links == ()
    with throttled(hosts[2], hosts[1]):
        result = nodes.p2p(sizes="8,1MiB", budget=1)
    assert [(each.src, each.dst) for each in result.slow_links] == [(2, 1)], result.findings
    [slow] = result.slow_links
    assert 0.005 < slow.value < 0.011  # 80 Mbit/s
    assert any(f"Slow link: {hosts[2]} → {hosts[1]}" in each for each in result.findings)


def test_a_trace_puts_nodes_with_different_clocks_on_one(nodes):
    nodes.run("import time; now = time.perf_counter()")
    first, *_, last = sorted(nodes.pull("now"))
    assert last - first > 1900
    nodes.run("dist.barrier()\ntime.sleep(rank == 1)\ndist.barrier()", trace=True)
    trace = nodes.trace
    barriers = [recording.spans[-1] for recording in trace.recordings]
    assert max(b.start for b in barriers) <= min(b.end for b in barriers) + trace.clock_error_s
    assert trace.clock_error_s < 0.05 and trace.seconds < 60
    assert trace.straggler.rank == 1


def test_a_profile_puts_their_operators_on_that_clock(nodes):
    nodes.run("import time; time.sleep(rank == 1)\ndist.barrier()", profile=True)
    trace = nodes.trace
    barriers = [e for e in trace.to_perfetto()["traceEvents"] if e["name"] == "gloo:barrier"]
    first_end = min(each["ts"] + each["dur"] for each in barriers)
    assert len(barriers) == 3
    assert max(each["ts"] for each in barriers) <= first_end + (trace.clock_error_s + 0.01) * 1e6
    assert [row.waiting_s > 0.6 for row in trace.profile.ranks] == [True, False, True]
    assert "clocks are aligned" in repr(trace)
