"""--autosave on one machine: its folder, and signals."""

import os
import re
import shutil
import signal

import psutil
import pytest
from counting_loop import BUILD, agent_of, begin_training, steps_taken
from live_kernel import is_gone, wait_until

import nbdist
from nbdist.display.status import describe
from nbdist.head.saves import saving
from nbdist.options import presets


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def pair(warm_pair, folder):
    warm_pair.restart(autosave=folder, release_idle="off")
    return warm_pair


def save_by_signal(cluster):
    before = cluster.status().automatic
    agent_of(cluster).send_signal(signal.SIGUSR1)
    return wait_until(lambda: (now := cluster.status().automatic) != before and now)[0]


def test_a_preset_finds_its_folder_from_the_file_and_a_flag_turns_it_off(tmp_path):
    (tmp_path / "nbdist.toml").write_text('autosave = "runs/a"\nrelease-idle = "30m"')
    (below := tmp_path / "notebooks").mkdir()
    options = presets.resolve({}, folder=below)
    assert (options.autosave, options.release_idle) == (str(tmp_path / "runs/a"), 1800)
    assert presets.resolve({"autosave": None}, options, below).autosave is None
    with pytest.raises(nbdist.OptionError, match=r"(?s)could not start them again.*nbdist.toml"):
        presets.resolve({"launcher": "external"}, folder=below)


def test_a_presets_folder_may_begin_with_a_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    (tmp_path / "nbdist.toml").write_text('autosave = "$SCRATCH/run"')
    assert presets.resolve({}, folder=tmp_path).autosave == "/scratch/me/run"


def test_a_folder_that_cannot_take_a_save_is_refused_at_the_start(pair, tmp_path):
    pair.run("x = 1")
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(nbdist.OptionError, match=r"is not a save.*thesis.tex"):
        pair.restart(autosave=tmp_path)
    with pytest.raises(nbdist.OptionError, match="--autosave cannot save"):
        pair.restart(autosave=tmp_path / "thesis.tex" / "run")
    assert pair.pull("x") == [1, 1]


@pytest.mark.everyday
def test_sigterm_to_all_processes_stops_between_steps_and_saves(pair, folder, tmp_path, capsys):
    pair.run(BUILD)
    job, agent = begin_training(pair, tmp_path), agent_of(pair)
    for process in (*agent.children(recursive=True), agent):
        process.terminate()
    with pytest.raises(nbdist.RankError, match=f"(?s)between.*SIGTERM.*%nbdist load {folder}"):
        job.wait()
    wait_until(lambda: is_gone(agent) and pair.status().fault, "the agent to obey")
    with pytest.raises(nbdist.ClusterError, match=f"%nbdist load {folder}"):
        pair.run("pass")

    capsys.readouterr()
    pair.restart()
    assert f"To load it: %nbdist load {folder}" in capsys.readouterr().err
    assert f"Last save: {folder}" in describe(pair.status())
    pair.load(folder)
    assert steps_taken(pair) > 2


def test_a_signal_to_one_rank_saves_ahead_of_queued_cells_and_costs_no_rank(pair, folder, tmp_path):
    pair.run(BUILD)
    pids = [rank.pid for rank in pair.status().ranks]
    job = begin_training(pair, tmp_path)
    queued = pair.run("later = 1", background=True)
    os.kill(pids[1], signal.SIGTERM)
    with pytest.raises(nbdist.RankError, match=r"A rank on \S+ has had SIGTERM"):
        job.wait()
    queued.wait()
    steps, status = steps_taken(pair), pair.status()
    assert [rank.pid for rank in status.ranks] == pids
    assert "later" not in status.save.names
    assert "Cells have run since" in status.way_back

    save_by_signal(pair)  # of the same variables, so it takes the first one's place
    assert not folder.with_suffix(".1").exists()
    pair.restart()
    pair.load(folder)
    assert (steps_taken(pair), pair.pull("later")) == (steps, [1, 1])


def test_workers_that_die_of_the_signal_do_not_cost_the_save(pair, folder, tmp_path):
    pair.run(BUILD)
    loader = "torch.utils.data.DataLoader(torch.ones(10**5, 4), num_workers=1)"
    job = begin_training(pair, tmp_path, loader)
    for rank in pair.status().ranks:
        for process in (*psutil.Process(rank.pid).children(), psutil.Process(rank.pid)):
            process.terminate()
    with pytest.raises(nbdist.RankError, match="has saved the variables"):
        job.wait()
    pair.restart()
    pair.load(folder)
    pair.run("steps = done, int(optimizer.state[model.module.bias]['step'])")
    assert len({count for counts in pair.pull("steps") for count in counts}) == 1


def test_an_automatic_save_never_costs_a_better_one(pair, folder):
    pair.run("x = rank")
    pair.save(folder)
    pair.restart()
    agent = agent_of(pair)
    agent.terminate()  # empty ranks have nothing to save
    wait_until(lambda: pair.status().fault)
    assert not folder.with_suffix(".1").exists()

    pair.restart()
    pair.run("x = 'a new start'")
    assert f"%nbdist load {folder}.1" in save_by_signal(pair)
    pair.load(f"{folder}.1")
    assert pair.pull("x") == [0, 1]

    pair.load(folder)
    with pytest.raises(nbdist.RankError):
        pair.run("import os\nif rank: os._exit(1)")
    assert f"%nbdist load {folder}.2" in save_by_signal(pair)
    pair.load(f"{folder}.2")
    assert pair.pull("x") == ["a new start"] * 2


def test_a_second_signal_stops_the_cell_that_was_queued_at_the_first(pair, tmp_path):
    waiting = "import time; open({!r}, 'w').close(); time.sleep(600)"
    markers = [tmp_path / "first", tmp_path / "second"]
    jobs = [pair.run(waiting.format(str(marker)), background=True) for marker in markers]
    for marker, job in zip(markers, jobs, strict=True):
        wait_until(marker.exists)
        agent_of(pair).send_signal(signal.SIGUSR1)
        with pytest.raises(nbdist.RankError, match="has saved the variables"):
            job.wait()


def test_a_rank_that_died_between_cells_does_not_cost_the_others_save(pair, folder):
    pair.run(BUILD)
    pair.save(folder)
    os.kill(pair.status().ranks[1].pid, signal.SIGKILL)
    wait_until(lambda: pair.status().ranks[1].state == "dead")
    said = save_by_signal(pair)
    assert re.search("(?s)has saved.*refill --into 1.*Rank 1 was killed.*is empty", said)
    assert f"load {folder} takes all ranks back" not in said
    way_back = f"load {folder}.1 takes all ranks back to that save. %nbdist load {folder} brings"
    assert f"{way_back} back all but what rank 1 had lost" in pair.status().way_back

    pair.restart()
    pair.run(BUILD)
    with pytest.raises(nbdist.Error, match=r"(?s)lacks .*model.* of rank 1.*mix.*has changed"):
        pair.load(folder)
    pair.restart()
    assert "%nbdist refill --into 1 hands out" in pair.load(folder)
    assert "lost on the replaced rank 1" in pair.save(folder.with_name("again"))
    pair.refill(into=1)
    pair.run("model(torch.ones(4)).sum().backward(); optimizer.step()")


def test_a_fresh_save_is_made_again_if_it_is_gone(pair, folder):
    pair.run("x = 1")
    save_by_signal(pair)
    shutil.rmtree(folder)
    agent_of(pair).send_signal(signal.SIGUSR1)
    wait_until(lambda: saving.find(str(folder)))


def test_a_save_is_kept_if_the_variables_do_not_go_on_from_it(pair, folder, tmp_path):
    def is_kept_by_the_next_save():
        before = set(tmp_path.glob("run.*"))
        pair.run("step += 1")
        last = saving.find(str(folder)).saved_at
        agent_of(pair).send_signal(signal.SIGUSR1)
        wait_until(lambda: (now := saving.find(str(folder))) and now.saved_at != last)
        pair.run("pass")  # after that save's turn
        return set(tmp_path.glob("run.*")) != before

    build = "model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())"
    pair.run(f"{build}; step = 0; layer = model[0]")
    pair.save(tmp_path / "early")
    pair.snapshot()
    pair.run("step = 100")
    pair.save(folder)
    pair.run("layer = model[1]")
    assert not is_kept_by_the_next_save()
    pair.rollback()
    assert is_kept_by_the_next_save()
    pair.load(tmp_path / "early")
    assert is_kept_by_the_next_save()
    pair.load(folder)
    assert not is_kept_by_the_next_save()
    pair.run(f"{build}; layer = model[0]")
    assert is_kept_by_the_next_save()

    pair.run("held = {'model': torch.nn.Linear(1, 1)}")
    assert not is_kept_by_the_next_save()
    pair.run("alias = held['model']")
    assert not is_kept_by_the_next_save()
    pair.run("held['model'] = torch.nn.Linear(1, 1)")
    assert is_kept_by_the_next_save()
    pair.run("del held, alias")
    pair.save(folder)
    pair.snapshot()
    pair.load(folder)  # which runs no cell
    pair.rollback()
    assert is_kept_by_the_next_save()

    (module := tmp_path / "renamed.py").write_text("class Best: pass")
    importing = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import renamed"
    pair.run(f"{importing}; best = renamed.Best()")
    pair.save(folder)
    module.write_text("class AnotherName: pass")
    pair.restart()
    pair.run(f"{importing}; best = renamed.AnotherName()")
    pair.load(folder)
    assert is_kept_by_the_next_save()


def test_a_save_that_fails_is_reported_and_keeps_the_ranks(pair, folder, capsys):
    pair.run("x = 1")
    folder.write_text("in the way")
    agent_of(pair).terminate()
    wait_until(lambda: pair.status().automatic)
    capsys.readouterr()
    assert pair.pull("x") == [1, 1]
    assert "--autosave could not save" in capsys.readouterr().err


def test_without_the_option_the_signals_end_a_rank_again(pair):
    pair.restart(autosave="off")
    for name in ("SIGTERM", "SIGUSR1"):
        with pytest.raises(nbdist.RankError, match=f"Rank 1 was killed by {name}"):
            pair.run(f"import signal\nif rank: signal.raise_signal(signal.{name})")


def test_the_head_saves_at_sigterm_but_not_at_a_stop(new_kernel, folder):
    new_kernel.run("%%distributed --nproc 1 --device cpu --autosave run\nx = 7")
    pid = new_kernel.run("import nbdist; print(nbdist.current().connection.process.pid)").stdout
    (head := psutil.Process(int(pid))).terminate()
    wait_until(lambda: is_gone(head))
    assert f"%nbdist load {folder}" in new_kernel.fail("%%distributed\nx").error
    assert f"There is a save in {folder}" in new_kernel.run("%nbdist restart").text
    new_kernel.run("%nbdist load run")
    assert "7" in new_kernel.run("%%distributed\nprint(x); x = 8").stdout
    files = sorted(folder.rglob("*"))
    assert f"%nbdist load {folder}" in new_kernel.run("%nbdist stop").text
    assert sorted(folder.rglob("*")) == files
