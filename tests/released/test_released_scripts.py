"""Scripts that a release exported still run, with today's nbdist where they import it."""

import contextlib
import shutil
import socket
import subprocess
import sys

import psutil
from live_kernel import PATIENCE
from releases import environment, every_release, read_json, terminal


def run_ranks(command, folder, **variables):
    """Gives what each of the two ranks has written."""
    said = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment(**variables), **said) as process:
        try:
            output = process.communicate(timeout=PATIENCE)[0]
        except subprocess.TimeoutExpired:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.Error):
                    each.kill()
            raise
    assert process.returncode == 0, output
    return [read_json(folder / f"rank-{rank}.json") for rank in (0, 1)]


def job_with_a_free_port():
    """The job script takes its port from the job's id."""
    for job in range(9000, 9500):  # above the ports of the tests' kernels
        with contextlib.suppress(OSError), socket.create_server(("", 20000 + job)):
            return str(job)
    raise AssertionError("no port is free")


@every_release
def test_a_released_script_runs_under_torchrun(release, tmp_path):
    shutil.copy(release / "plain.py.txt", tmp_path / "plain.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    found = run_ranks(
        [*torchrun, "--nproc-per-node=2", "plain.py"], tmp_path, CUDA_VISIBLE_DEVICES=""
    )
    assert found == read_json(release / "script-results.json")["plain"]


@every_release
def test_a_released_job_runs_its_script_which_imports_nbdist_and_spawns(release, tmp_path):
    script = (release / "spawning.py.txt").read_text()
    assert "from nbdist." in script
    (tmp_path / "spawning.py").write_text(script)
    job = (release / "spawning.sh.txt").read_text().replace("/home/ada/work", str(tmp_path))
    # Stand-ins for the two commands of Slurm that the job calls.
    slurm = 'scontrol() { echo 127.0.0.1; }\nsrun() { "${@: -3}"; }\n'
    job = slurm + job.replace("/home/ada/venv/bin/python", sys.executable)
    (tmp_path / "job.sh").write_text(job)
    node = {"SLURM_JOB_NUM_NODES": "1", "SLURM_NODEID": "0", "SLURM_JOB_ID": job_with_a_free_port()}
    found = run_ranks(["bash", "job.sh"], tmp_path, **node)
    assert found == read_json(release / "script-results.json")["spawning"]


@every_release
def test_an_export_replaces_the_scripts_that_a_release_made(release, tmp_path):
    for name in ("plain.ipynb", "spawning.py", "spawning.sh"):
        shutil.copy(release / f"{name}.txt", tmp_path / name)
    targets = ("-o", "spawning.py", "--sbatch", "spawning.sh")
    terminal("export", "plain.ipynb", *targets, cwd=tmp_path, PATH="none")  # so, no sinfo
    assert "scale = 10" in (tmp_path / "spawning.py").read_text()
    assert "plain.ipynb" in (tmp_path / "spawning.sh").read_text()
