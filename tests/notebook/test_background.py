import pytest

import nbdist


def waiting_for(path):
    return (
        f"import os, time\nprint('began')\nwhile not os.path.exists('{path}'): time.sleep(0.01)\n"
    )


def test_a_background_cell_frees_the_kernel_and_keeps_its_output(kernel, tmp_path):
    code = waiting_for(tmp_path / "go") + "y = 1; print('ended')"
    background = kernel.run(f"%%distributed --background\n{code}")
    assert kernel.run("1 + 1").text == "2\n"

    queued = kernel.begin("%%distributed\nprint(y)")
    kernel.follow(queued, lambda cell: "Waiting for the cell" in cell.text)
    (tmp_path / "go").touch()
    assert kernel.finish(queued).text == "[ranks 0-2] 1\n"
    assert kernel.run("%nbdist wait").text == ""
    assert "[ranks 0-2] began\n[ranks 0-2] ended" in background.text


def test_a_background_cell_can_be_interrupted_and_wait_reports_it(kernel, tmp_path):
    kernel.run(f"%%distributed --background\nkept = 1\n{waiting_for(tmp_path / 'never')}")
    kernel.run("%nbdist interrupt")
    assert "Interrupted" in kernel.fail("%nbdist wait").error
    assert kernel.run("%nbdist interrupt").text == "No cell is running.\n"


def test_a_job_gives_the_result_or_the_error(cluster, tmp_path):
    job = cluster.run(waiting_for(tmp_path / "go"), background=True)
    with pytest.raises(nbdist.Error, match="still running"):
        job.wait(timeout=0.01)
    (tmp_path / "go").touch()
    assert job.wait().stdout == ["began\n"] * 3
    with pytest.raises(nbdist.RankError, match="ZeroDivisionError"):
        cluster.run("1 / 0", background=True).wait()


def test_a_restart_does_not_wait_for_a_background_cell(cluster, tmp_path):
    job = cluster.run(waiting_for(tmp_path / "never"), background=True)
    cluster.restart()
    with pytest.raises(nbdist.Interrupted):
        job.wait()
    assert cluster.pull("rank") == [0, 1, 2]


def test_a_wait_that_a_restart_overtakes_reports_the_interrupt(cluster, tmp_path):
    job = cluster.run(waiting_for(tmp_path / "never"), background=True)
    wait = job.wait
    job.wait = lambda: (cluster.restart(), wait())  # as another thread might
    with pytest.raises(nbdist.Interrupted):
        cluster.wait()


def test_wait_reports_a_failure_from_before_the_latest_background_cell(kernel):
    kernel.run("%%distributed --background\n1 / 0")
    kernel.run("%%distributed\npass")
    kernel.run("%%distributed --background\npass")
    assert "ZeroDivisionError" in kernel.fail("%nbdist wait").error
    kernel.run("%nbdist wait")
