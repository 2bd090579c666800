import os
import subprocess
import sys

import pytest

from nbdist.hardware.discovery import read_machine


def nbdist(*arguments):
    command = [sys.executable, "-m", "nbdist", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_demo_trains_on_eight_ranks():
    demo = nbdist("demo")
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "[ranks 0-7] tensor([28., 28.]" in demo.stdout
    assert "[ranks 0-7] weights [1.0, -2.0, 3.0, 0.5]" in demo.stdout


@pytest.mark.parametrize(
    ("arguments", "said"), [(["dmo"], "Did you mean demo?"), (["demo", "--x"], "no option --x")]
)
def test_bad_arguments_exit_with_2(arguments, said):
    refused = nbdist(*arguments)
    assert (refused.returncode, refused.stdout) == (2, "")
    assert said in refused.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("gpus", [1, 8])
def test_the_demo_trains_on_gpus(gpus, monkeypatch):
    if "GPU_TESTBED_STATE" in os.environ:
        monkeypatch.setenv("GPU_TESTBED_GPUS", str(gpus))
    elif gpus > len(visible := read_machine().visible_gpus):
        pytest.skip(f"needs {gpus} GPUs")
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(gpu.uuid for gpu in visible[:gpus]))
    demo = nbdist("demo")
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert f"tensor([28., 28.], device='cuda:{gpus - 1}')" in demo.stdout
    assert "[ranks 0-7] weights [1.0, -2.0, 3.0, 0.5]" in demo.stdout
    assert ("Ranks share GPUs" in demo.stdout) == (gpus == 1)
