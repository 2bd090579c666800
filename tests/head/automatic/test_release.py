"""--release-idle on one machine."""

import psutil
import pytest
import torch
from live_kernel import is_gone, wait_until

import nbdist
from nbdist.display.status import describe
from nbdist.notebook.panel.readings import Readings


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def pair(warm_pair, folder):
    warm_pair.restart(autosave=folder, release_idle=1)
    yield warm_pair
    warm_pair.snapshot(drop=True)


def until_released(cluster):
    wait_until(lambda: cluster.status().ranks[0].state == "released", "the release")


def refusal(cluster, words):
    return wait_until(lambda: [each for each in cluster.status().automatic if words in each], words)


def test_idle_ranks_end_and_the_next_cell_has_all_that_they_had(pair, folder, tmp_path, capsys):
    pair.run(
        f"import os; os.chdir({str(tmp_path)!r}); os.environ['TOKEN'] = f'secret-{{rank}}'\n"
        "def failing(): 1 / 0\nx = torch.full((2,), rank); pid = os.getpid()"
    )
    pair.snapshot()
    assert "Snapshot: " in describe(pair.status())
    ranks = [psutil.Process(rank.pid) for rank in pair.status().ranks]
    until_released(pair)
    wait_until(lambda: all(map(is_gone, ranks)))

    (panel := Readings(pair)).look()
    for text in (describe(pair.status(True)), pair.stacks(), panel.state["cluster"]["backups"]):
        assert f"The variables are in {folder}" in text
    assert (pair.world_size, pair.status().ranks[0].state) == (2, "released")

    capsys.readouterr()
    with pytest.raises(nbdist.RankError) as raised:
        pair.run("print(x.tolist(), os.environ['TOKEN'], os.getcwd()); failing()", ranks=1)
    shown = "".join(capsys.readouterr())
    assert f"Starting again, and loading {folder}. The snapshot was lost" in shown
    assert f"[1, 1] secret-1 {tmp_path}" in shown
    assert "<cell 2>" in raised.value.report

    until_released(pair)
    pair.push(large=(large := torch.rand(2**20)))
    assert torch.equal(pair.pull("large", rank=1), large)
    assert not folder.with_suffix(".1").exists()


def test_it_says_once_why_it_does_not_release(pair, folder, tmp_path, capsys):
    pair.run(f"log = open({str(tmp_path / 'log')!r}, 'w')")
    refusal(pair, "would leave out log")
    capsys.readouterr()
    pair.run("pass")
    assert "has not released" in capsys.readouterr().err

    pair.run(
        "import os, threading, time\ndel log\ndef wait():\n"
        f"    while not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.05)\n"
        "threading.Thread(target=wait, name='evaluation').start()"
    )
    assert "has not released" not in capsys.readouterr().err
    refusal(pair, "the thread evaluation")
    folder.write_text("in the way")
    (tmp_path / "go").touch()
    refusal(pair, "is a file")
    assert len(pair.client) == 2
    refusal(pair, "cluster.client")


def test_it_ends_no_program_of_the_users_and_no_snapshot_that_is_the_only_copy(pair):
    pair.restart(release_idle="off")
    pair.run("work = 42")
    pair.snapshot()
    pair.restart(release_idle=1)
    refusal(pair, "only it has work")
    pair.rollback()
    pair.run("import subprocess; pid = subprocess.Popen(['sleep', '600']).pid")
    refusal(pair, "the process sleep")
    pair.run(
        "import os, multiprocessing.resource_tracker\nos.kill(pid, 9); del work\n"
        "multiprocessing.resource_tracker.ensure_running()"
    )
    until_released(pair)


def test_a_seed_outlasts_a_release_of_ranks_without_variables(pair):
    pair.run("torch.manual_seed(5 + rank);")
    until_released(pair)
    pair.run("assert torch.initial_seed() == 5 + rank")


def test_nothing_runs_until_the_save_is_back_or_a_restart_gives_it_up(pair, folder, tmp_path):
    pair.run("x = rank")
    until_released(pair)
    folder.rename(away := tmp_path / "away")
    for _ in range(2):
        with pytest.raises(nbdist.ClusterError, match=r"(?s)no save.*Nothing was run. The next"):
            pair.run(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    assert not (tmp_path / "ran").exists()
    away.rename(folder.with_suffix(".2"))  # as another cluster's automatic save does
    assert pair.pull("x") == [0, 1]

    until_released(pair)
    pair.restart(release_idle="off")
    pair.run("assert 'x' not in globals()")
    assert f"%nbdist load {folder}" in pair.status().way_back


def test_a_start_that_fails_is_tried_again_by_the_next_cell(new_kernel, tmp_path):
    start = "%%distributed --nproc 1 --device cpu --release-idle 1 --setup 'test ! -e broken'"
    said = new_kernel.run(f"{start}\nx = 7").text
    assert f"--release-idle will save to {tmp_path}/nbdist-save-" in said
    wait_until(lambda: "The next cell starts" in new_kernel.run("%nbdist status").text)
    (tmp_path / "broken").touch()
    assert "The save stays in" in new_kernel.fail("%%distributed\nx").error
    assert "The next cell starts" in new_kernel.run("%nbdist status").text
    (tmp_path / "broken").unlink()
    assert "7" in new_kernel.run(f"{start}\nprint(x)").stdout
    assert f"%nbdist load {tmp_path}/nbdist-save-" in new_kernel.run("%nbdist stop").text
