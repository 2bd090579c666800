"""p2p on real ranks."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from live_kernel import wait_until

import nbdist

QUICK = {"sizes": 40000, "budget": 0.2}
STATE = """
import os, random, threading
def state():
    names = sorted(set(globals()) - {"before", "after"})
    return (
        torch.get_rng_state().tolist(), random.getstate(), names,
        dist.get_pg_count(), threading.active_count(),
        len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")),
    )
"""


def delay_sends(cluster, condition, seconds):
    """Hold up the timing's sends for which `condition` is true of the transport `self`."""
    cluster.run(
        f"""
import time
from nbdist.rank.timings.pair import Direct
def delayed(method):
    def run(self, *args):
        if {condition}:
            time.sleep({seconds})
        self.used = True
        method(self, *args)
    return run
Direct.used = False
Direct.send, Direct.stream = delayed(Direct.send), delayed(Direct.stream)
"""
    )


def test_every_pair_is_timed_at_every_size_and_an_even_cluster_gets_no_alarm(cluster):
    result = cluster.p2p(sizes=[3, 40000, "1MiB"], budget=1)
    assert [row.key for row in result.rows] == [
        ("gloo", a, b, size)
        for a in range(3)
        for b in range(3)
        if a != b
        for size in (3, 40000, 2**20)
    ]
    for row in result.rows:
        assert 0 < row.min_s <= row.median_s <= row.p99_s
        assert row.fresh == (row.bytes == 3)
        assert min(row.warmup_s, row.gb_per_s, row.both_ways_gb_per_s) > 0
    assert result.slow_links == ()
    assert result.software["torch"] and len(result.machine) == 3


def test_the_first_call_is_kept_whole_and_apart(cluster):
    delay_sends(cluster, "rank == 0 and not self.used", 0.6)
    [row] = cluster.p2p(pairs=[(0, 1)], **QUICK).rows
    assert row.warmup_s > 0.5
    assert row.p99_s < 0.3  # half of that first trip


def test_latency_is_one_way_and_bandwidth_counts_the_window(cluster):
    delay_sends(cluster, "True", 0.1)
    [row] = cluster.p2p(pairs="0:1", window=5, **QUICK).rows
    assert 0.09 < row.median_s < 0.19
    assert 0.5 < row.gb_per_s / (5 * 40000 / 0.1 / 1e9) < 1.1
    assert 1.1 < row.both_ways_gb_per_s / (5 * 40000 / 0.1 / 1e9) < 2.2


def test_a_link_that_is_slow_only_once_is_not_named(cluster):
    delay_sends(cluster, "rank == 0 and globals().setdefault('box', self.inbox) is self.inbox", 0.3)
    result = cluster.p2p(sizes="1MiB", budget=0.2)
    assert result.rows[0].remeasured
    assert result.slow_links == ()
    assert "not when timed again" in " ".join(result.document().notes)


def test_the_ranks_are_left_as_they_were(cluster):
    cluster.run(f"{STATE}pair = dist.new_group([0, 1]); x = torch.ones(1); dist.barrier()")
    cluster.p2p(**QUICK)  # the first run imports modules
    cluster.run("before = state()")
    cluster.p2p(**QUICK)
    cluster.collectives(sizes=1200, budget=0.2)
    cluster.run("after = state()")
    assert cluster.pull("after") == cluster.pull("before")
    cluster.run("dist.all_reduce(x); rank == 2 or dist.all_reduce(x, group=pair)")
    assert [x.item() for x in cluster.pull("x")] == [6, 6, 3]


def test_a_rank_outside_the_pair_sleeps(cluster):
    busy, _, idle = (psutil.Process(rank.pid) for rank in cluster.status().ranks)

    def wakings():
        return [each.num_ctx_switches().voluntary for each in (busy, idle)]  # of the main thread

    cluster.p2p(pairs="0:1", **QUICK)
    before, idle_before = wakings(), sum(idle.cpu_times()[:2])
    result = cluster.p2p(pairs="0:1", sizes=8, budget=2)
    assert 5 * (wakings()[1] - before[1]) < wakings()[0] - before[0]
    assert sum(idle.cpu_times()[:2]) - idle_before < result.seconds / 10


def test_ranks_on_one_core_are_flagged(cluster):
    core = min(os.sched_getaffinity(0))
    try:
        cluster.restart(nproc=2, bind=f"{core}:{core}", backend="none")
        result = cluster.p2p(**QUICK)
    finally:
        cluster.restart(bind="auto")
    assert all(row.shared_core for row in result.rows)
    assert any("share a core" in each for each in result.findings)


def test_a_large_cluster_says_that_it_was_sampled(cluster):
    cluster.restart(nproc=5)
    result = cluster.p2p(**QUICK)
    assert len(result.pairs) < 20
    assert f"a sample: {len(result.pairs)} of 20 pairs" in result.findings[-1]


def test_staged_data_has_its_copies_timed_as_a_part(cluster):
    # With no GPU, the copies are between two buffers on the CPU.
    cluster.run("import nbdist.rank.timings.pair as c; c.needs_staging = lambda _: True")
    result = cluster.p2p(pairs="0:1", sizes="4MiB", budget=0.5)
    assert 0 < result.rows[0].copy_s < 2 * result.rows[0].p99_s
    assert "of it, copies" in repr(result)


def test_a_damaged_payload_gives_no_figures(cluster):
    cluster.run(
        """
from nbdist.rank.timings.pair import Direct
def receive(self, whole=Direct.receive):
    whole(self)
    self.inbox[-1] ^= rank
Direct.receive = receive
"""
    )
    with pytest.raises(nbdist.Error, match="failed its check on rank 1: a message of 40 kB"):
        cluster.p2p(pairs="0:1", **QUICK)
    cluster.run("dist.barrier()")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": "900TB"}, r"Cannot time 900 TB: that needs .* free"),
        ({"pairs": [(0, 3)]}, "only ranks 0-2"),
        ({"backend": "gloo,nccl"}, "Cannot time nccl: it needs a GPU"),
    ],
)
def test_what_the_cluster_cannot_do_is_refused(cluster, options, message):
    with pytest.raises(nbdist.OptionError, match=message):
        cluster.p2p(**options)


def test_a_rank_that_dies_while_it_is_timed_is_reported_and_replaced(cluster, tmp_path):
    cluster.run("x = rank")
    victim = cluster.status().ranks[1].pid
    delay_sends(cluster, f"rank == 1 and open({str(tmp_path / 'begun')!r}, 'w').close()", 0)
    with ThreadPoolExecutor() as pool:
        timing = pool.submit(cluster.p2p, pairs="0:1", budget=60)
        wait_until((tmp_path / "begun").exists)
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(nbdist.RankError, match=r"Rank 1 .*SIGKILL"):
            timing.result()
    cluster.run("dist.barrier()")
    assert cluster.pull("x", rank=0) == 0


def test_the_magic_shows_progress_and_can_be_interrupted(kernel):
    kernel.run("%%distributed\nx = torch.ones(1)")
    cell = kernel.begin("%nbdist p2p --budget 10m")
    kernel.follow(cell, lambda _: "over gloo: 1 of 6" in str(cell.messages[-1:]))
    kernel.interrupt()
    assert "Interrupted. Your variables" in kernel.finish(cell).error
    assert "tensor([3.])" in kernel.run("%%distributed\ndist.all_reduce(x); print(x)").text


def test_the_magic_displays_saves_and_compares_without_torch_in_the_kernel(new_kernel):
    line = "%nbdist p2p --device cpu --sizes 40000 --budget 0.2"
    data = new_kernel.run(f"{line} --save first.json").outputs[-1]["data"]
    assert set(data) == {"text/plain", "text/html", "image/svg+xml"}
    assert "2 pairs of 2 ranks" in data["text/plain"]
    assert "Compared with the run of" in new_kernel.run(f"{line} --compare first.json").text
    new_kernel.run("import sys; assert not {'torch', 'matplotlib'} & set(sys.modules)")


def test_the_terminal_command_prints_json_alone(tmp_path):
    line = "p2p --nproc 2 --device cpu --sizes 40000,1MiB --backend gloo --budget 0.2 --json"
    command = [sys.executable, "-m", "nbdist", *line.split()]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    data = json.loads(printed)
    first = data["rows"][0]
    assert (data["format"], len(data["rows"])) == (1, 4)
    assert [first[key] for key in ("backend", "src", "dst", "bytes")] == ["gloo", 0, 1, 40000]
    assert all(first[key] > 0 for key in ("warmup_s", "median_s", "p99_s", "gb_per_s"))
    (tmp_path / "run.json").write_text(printed)
    assert nbdist.load_timings(tmp_path / "run.json").rows[0].median_s == first["median_s"]
