import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

CHAOS = Path(__file__).parent.parent / "benchmarks" / "chaos.py"


def chaos(*arguments):
    run = subprocess.run([sys.executable, CHAOS, *arguments], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.skipif(version("torch").startswith("2.9."), reason="this torch has no gloo pipelines")
@pytest.mark.timeout(900)
def test_every_way_of_training_survives_a_fault_and_every_kind_of_fault_is_survived():
    assert "28 faults of 28 kinds in 21 ways of training: no hang" in chaos("--faults", "28")


def test_atomic_cells_are_undone_after_faults():
    kinds = ["two interrupts", "uneven batches", "two SIGKILLs", "SIGKILL when idle"]
    arguments = ["--faults", "4", "--atomic", "--way", "zero", "--way", "tensor parallel"]
    assert "4 faults of 4 kinds in 2 ways" in chaos(*arguments, *(f"--kind={e}" for e in kinds))


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_training_on_gpus_survives_faults():
    kinds = ["error", "uneven batches", "interrupt", "CUDA assert", "SIGKILL"]
    arguments = ["--faults", "10", "--device", "cuda", "--way", "ddp", "--way", "fsdp2"]
    assert "10 faults of 5 kinds in 2 ways" in chaos(*arguments, *(f"--kind={e}" for e in kinds))
