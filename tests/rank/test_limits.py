import resource

import psutil
import pytest
from disorder import assert_is_interrupted, assert_kept, assert_recovers
from hanging import HEALED, assert_sums_are_right, failure, pids

USE_UP = """
held = globals().get("held", [])
try:
    while True: held.append(os.dup(0))
except OSError: pass
"""


@pytest.mark.parametrize("limit", ["(256, 256)", "(hard, hard)", "(0, 0)"])
def test_a_rank_with_no_descriptor_left_gets_its_verdict_and_heal(ranks, limit):
    ranks.run(
        "dist.barrier(); hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]\n"
        f"resource.setrlimit(resource.RLIMIT_NOFILE, {limit})"
    )
    message = failure(ranks, USE_UP + "if rank == 0: dist.barrier()")
    assert "will never join" in message and HEALED in message
    assert_is_interrupted(ranks, USE_UP + "if rank: time.sleep(999)\ndist.barrier()")
    ranks.run(USE_UP + "large = torch.ones(2**22)")
    assert ranks.pull("large", rank=1).sum() == 2**22
    assert "Too many open files" in failure(ranks, USE_UP + "open(os.devnull)")
    ranks.run(
        f"assert resource.getrlimit(resource.RLIMIT_NOFILE) == {limit}\n"
        "for each in held: os.close(each)\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))"
    )
    assert_sums_are_right(ranks)


def test_a_soft_limit_that_is_set_from_outside_is_lifted_too(cluster):
    cluster.run("import os, resource")
    for pid in pids(cluster):
        hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)[1]
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (99, hard))
    assert HEALED in failure(cluster, USE_UP + "if rank == 0: dist.barrier()")
    cluster.run("assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 99 and len(held) < 200")


def test_lowered_limits_hold_for_cells_and_not_for_a_heal_or_a_pull(ranks, tmp_path):
    ranks.run("large = torch.ones(2**24); dist.all_reduce(x.clone())")
    room = max(psutil.Process(rank.pid).memory_info().vms for rank in ranks.status().ranks) + 2**22
    ranks.run(
        f"resource.setrlimit(resource.RLIMIT_AS, ({room}, {room}))\n"
        "resource.prlimit(0, resource.RLIMIT_FSIZE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_NPROC, (1, 1)); sys.setrecursionlimit(100)"
    )
    assert HEALED in ranks.heal()
    assert HEALED in failure(ranks, "if rank == 0: dist.all_reduce(x.clone())")
    assert ranks.pull("large", rank=1).sum() == 2**24
    assert "File too large" in failure(ranks, f"open('{tmp_path}/a', 'wb', 0).write(b'.')")
    ranks.run(
        "assert sys.getrecursionlimit() == 100\n"
        f"assert resource.getrlimit(resource.RLIMIT_AS) == ({room}, {room})"
    )
    assert_kept(ranks)


def test_a_recursion_limit_too_low_for_any_cell_is_raised(cluster):
    cluster.run(
        "import sys, time; x = torch.ones(4)\n"
        "for limit in range(1, 99):\n"
        "    try: sys.setrecursionlimit(limit + 12); break\n"
        "    except RecursionError: pass"
    )
    assert_recovers(cluster)


def test_a_forked_child_has_the_hard_limit_that_the_user_sees(cluster):
    code = (
        "import resource, subprocess; resource.setrlimit(resource.RLIMIT_NOFILE, (200, 300))\n"
        "subprocess.run('ulimit -Sn; ulimit -Hn', shell=True, preexec_fn=int);"
    )
    assert cluster.run(code).stdout == ["200\n300\n"] * 3


def test_the_descriptors_of_the_rank_and_its_groups_cannot_be_closed(ranks):
    ranks.run(
        "group = dist.new_group(); dist.barrier(group); mine = os.open(os.devnull, os.O_RDONLY)\n"
        "os.closerange(3, 2**16)\n"
        "assert not os.path.exists(f'/proc/self/fd/{mine}')\n"
        "for number in range(3, 200):\n"
        "    try: os.dup2(0, number); os.close(number)\n"
        "    except OSError as error: said = str(error)\n"
        "assert 'stays open' in said\n"
        "import pickle; assert pickle.loads(pickle.dumps(os.close)) is os.close"
    )
    ranks.run("dist.barrier(group)", timeout=99)
    assert_recovers(ranks)


@pytest.mark.parametrize(
    "code",
    [
        "os.closerange(0, 3)",
        "sys.stdout.close(); sys.stderr.close()",
        "sys.stdout = sys.stderr = None",
        "sys.stdout.detach(); os.set_blocking(1, False)",
    ],
)
def test_closed_streams_are_open_again_in_the_next_cell(ranks, code):
    assert HEALED in failure(ranks, f"{code}\nif rank == 0: dist.barrier()")
    result = ranks.run("print('out'); print('err', file=sys.stderr); os.write(2, b'raw');")
    assert (result.stdout[0], result.stderr[0]) == ("out\nraw", "err\n")
    assert_sums_are_right(ranks)


def test_streams_that_lead_elsewhere_stay_so_through_a_heal(ranks, tmp_path):
    ranks.run(
        f"file = os.open(f'{tmp_path}/{{rank}}', os.O_CREAT | os.O_WRONLY)\n"
        "os.dup2(file, 1); os.dup2(file, 2); sys.stderr = object()"
    )
    assert_recovers(ranks)
    ranks.run("print('out'); os.write(2, b'raw');")
    assert (tmp_path / "0").read_text().endswith("out\nraw")
