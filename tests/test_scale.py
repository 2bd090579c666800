import subprocess
import sys
from pathlib import Path

SCALE = Path(__file__).parent.parent / "benchmarks" / "scale.py"


def test_the_head_sees_cells_through_on_1024_simulated_ranks():
    run = subprocess.run([sys.executable, SCALE, "simulated"], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines()[-1].startswith("| 1024 |")
