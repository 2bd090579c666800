import sys
import threading
from pathlib import Path

import pytest

import nbdist


def test_ranks_have_their_names_and_a_ready_group(cluster):
    cluster.run("x = torch.tensor([rank + 1.0]); dist.all_reduce(x)")
    cluster.run("y = rank, local_rank, world_size, str(device), x.item(), dist.get_backend()")
    assert cluster.pull("y") == [(rank, rank, 3, "cpu", 6.0, "gloo") for rank in range(3)]


def test_context_describes_the_rank(cluster):
    cluster.run(
        "c = nbdist.context()\n"
        "y = c.rank, c.local_rank, c.world_size, c.local_world_size, c.node_rank, c.backend\n"
        "assert c.device == device"
    )
    assert cluster.pull("y") == [(rank, rank, 3, 3, 0, "gloo") for rank in range(3)]


def test_ranks_draw_different_random_numbers_until_seeded(cluster):
    draw = "import random, numpy\ny = torch.rand(1).item(), numpy.random.rand(), random.random()"
    cluster.run(draw)
    first = cluster.pull("y")
    cluster.restart()
    cluster.run(draw)
    assert all(len(set(numbers)) == 6 for numbers in zip(*first, *cluster.pull("y"), strict=True))
    cluster.run("torch.manual_seed(1); y = torch.rand(1).item()")
    assert len(set(cluster.pull("y"))) == 1


def test_a_script_gets_folded_output_and_each_ranks_text(cluster, capsys):
    capsys.readouterr()
    result = cluster.run("import sys; print('same'); print(rank); print('e', file=sys.stderr)")
    assert capsys.readouterr() == (
        "[ranks 0-2] same\n[rank 0] 0\n[rank 1] 1\n[rank 2] 2\n",
        "[ranks 0-2] e\n",
    )
    assert result.stdout == ["same\n0\n", "same\n1\n", "same\n2\n"]
    assert result.stderr == ["e\n"] * 3


def test_ranks_limits_who_runs(cluster):
    cluster.run("y = 0")
    assert cluster.run("y = 1", ranks="0,2").ranks == (0, 2)
    assert cluster.pull("y") == [1, 0, 1]


def test_an_error_names_its_ranks_and_keeps_the_variables(cluster):
    with pytest.raises(nbdist.RankError) as raised:
        cluster.run("y = 5\nif rank: 1 / 0")
    assert raised.value.ranks == (1, 2)
    assert str(raised.value) == "[ranks 1-2] ZeroDivisionError: division by zero"
    assert [failure.line for failure in raised.value.failures] == [2]
    assert cluster.pull("y") == [5, 5, 5]


@pytest.mark.parametrize(
    "code",
    [
        "class Odd(Exception):\n    def __str__(self): raise TypeError\nraise Odd",
        "raise ValueError('\\udcff' + 'x' * 10**6)",
        "def f(): f()\nf()",
        "raise GeneratorExit",
    ],
)
def test_awkward_exceptions_are_reported_briefly(cluster, code):
    with pytest.raises(nbdist.RankError) as raised:
        cluster.run(code)
    assert raised.value.ranks == (0, 1, 2)
    assert len(raised.value.report.encode()) < 30_000


def test_backend_none_leaves_the_group_to_the_user(cluster):
    cluster.restart(backend="none")
    cluster.run(
        "assert not dist.is_initialized()\n"
        "dist.init_process_group('gloo')\n"
        "x = torch.ones(1); dist.all_reduce(x); y = x.item()"
    )
    assert cluster.pull("y") == [3, 3, 3]


def test_a_backend_string_goes_to_torch(cluster):
    cluster.restart(backend="cpu:gloo")
    cluster.run("dist.barrier(); y = dist.get_backend_config()")
    assert cluster.pull("y", rank=0) == "cpu:gloo"


def test_a_refused_restart_keeps_the_variables(cluster):
    cluster.run("y = rank")
    with pytest.raises(nbdist.OptionError, match="Did you mean gloo"):
        cluster.restart(backend="glo")
    assert cluster.pull("y") == [0, 1, 2]
    assert cluster.options.backend == "auto"


def test_a_flood_is_cut_and_its_whole_is_in_the_log(cluster, capsys):
    result = cluster.run("for i in range(100_000): print(rank, i)")
    shown = capsys.readouterr().out
    assert all(len(output.entries) < 1000 for output in result.outputs.values())
    assert all(part in shown for part in ("[rank 2] 2 0\n", "left out", "[rank 2] 2 99999\n"))
    assert result.stdout[2] == "".join(f"2 {i}\n" for i in range(100_000))
    log = Path(cluster.status().logs, "rank-1.log")
    assert log.read_text().endswith("".join(f"1 {i}\n" for i in range(100_000)))


def test_runs_from_several_threads_take_turns(cluster):
    cluster.run("y = 0")
    code = "x = torch.ones(1); dist.all_reduce(x); y += x.item()"
    threads = [threading.Thread(target=cluster.run, args=[code]) for _ in range(5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert cluster.pull("y") == [15, 15, 15]


def test_a_users_error_is_not_taken_for_an_aborted_collective(cluster):
    with pytest.raises(nbdist.RankError) as raised:
        cluster.run("raise RuntimeError('Aborted: nbdist has closed the door')")
    assert str(raised.value) == "[ranks 0-2] RuntimeError: Aborted: nbdist has closed the door"


def test_entries_of_sys_path_that_are_no_paths_stay_behind(cluster, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path, "/a\0b", "/\ud800", None, "/good"])
    cluster.run("import sys; last = sys.path[-4:]")
    assert {"/a\0b", "/\ud800", "None", "/good"} & set(cluster.pull("last", rank=0)) == {"/good"}
