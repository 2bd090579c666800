import subprocess
import sys
from pathlib import Path

CHAOS = Path(__file__).parent.parent / "benchmarks" / "chaos.py"


def test_ddp_training_survives_one_fault_of_every_kind():
    run = subprocess.run([sys.executable, CHAOS, "--faults", "21"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "21 faults: no hang, no wrong sum" in run.stdout
