import subprocess
import sys
from pathlib import Path

import pytest

CHAOS = Path(__file__).parent.parent / "benchmarks" / "chaos.py"


def test_ddp_training_survives_one_fault_of_every_kind():
    run = subprocess.run([sys.executable, CHAOS, "--faults", "21"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "21 faults: no hang, no wrong sum" in run.stdout


@pytest.mark.gpu
def test_ddp_and_fsdp2_on_gpus_survive_faults_with_no_weight_changed():
    kinds = ["error", "uneven batches", "interrupt", "CUDA assert", "SIGKILL"]
    arguments = ["--faults", "10", "--device", "cuda", "--model", "ddp", "fsdp2"]
    arguments += [f"--kind={kind}" for kind in kinds]
    run = subprocess.run([sys.executable, CHAOS, *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "No weight was changed by a failed step" in run.stdout
