"""A week's use in minutes: many cells, heals and restarts through one real kernel.

    python benchmarks/soak.py [--cells 5000] [--heals 300] [--restarts 100]

Each phase is measured after its first tenth and at its end. The exit status is 1 if any process
has grown beyond the allowance in between, or if anything is left after the stop.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

import psutil
from contestants import Kernel, Running

RANKS = 4
ALLOWED = {"MiB": 25, "descriptors": 4, "threads": 3}
ROLES = ("nbdist.head.boot", "nbdist.node.boot", "nbdist.node.forkserver")

TRAIN = "%%distributed\nmodel(torch.ones(2, 8)).sum().backward(); print(rank, 'stepped')"
MODEL = "%%distributed\nmodel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))"
HANG = "%%distributed\nif rank: dist.barrier()"


def footprint(running: Running) -> dict[tuple[str, str], float]:
    """For each kind of process, the largest figures."""
    largest = {}
    for process in running.processes():
        role = next((name for name in ROLES if name in process.cmdline()), "kernel")
        if role in process.parent().cmdline() and role == ROLES[-1]:
            role = "rank or store"
        figures = (process.memory_info().rss / 2**20, process.num_fds(), process.num_threads())
        for unit, figure in zip(ALLOWED, figures, strict=True):
            largest[role, unit] = max(figure, largest.get((role, unit), 0))
    largest["all", "processes"] = len(running.kernel.process.children(recursive=True))
    return largest


def phase(running: Running, name: str, times: int, step) -> bool:
    for _ in range(times // 10):
        step()
    early = footprint(running)
    for _ in range(times - times // 10):
        step()
    late = footprint(running)
    print(f"\n{times} {name}")
    over = {key for key in late if late[key] - early[key] > ALLOWED.get(key[1], 0)}
    for role in dict.fromkeys(role for role, _ in late):
        own = [key for key in late if key[0] == role]
        parts = (f"{early[k]:.0f} -> {late[k]:.0f} {k[1]}{' TOO MUCH' * (k in over)}" for k in own)
        print(f"  {role:22}{', '.join(parts)}", flush=True)
    return not over


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("cells", 5000), ("heals", 300), ("restarts", 100)):
        parser.add_argument(f"--{name}", type=int, default=default)
    counts = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Kernel(env={"TMPDIR": scratch}) as kernel:
        running = Running(kernel, 0, "")
        for cell in ("%load_ext nbdist", f"%nbdist start --nproc {RANKS} --device cpu", MODEL):
            kernel.run(cell)
        bounded = [
            phase(running, "cells", counts.cells, lambda: kernel.run(TRAIN)),
            phase(running, "heals", counts.heals, lambda: (kernel.fail(HANG), kernel.run(TRAIN))),
            phase(running, "restarts", counts.restarts, lambda: kernel.run("%nbdist restart")),
        ]
        files = [path for path in Path(scratch).glob("nbdist*/**/*") if path.is_file()]
        print(f"\n{len(files)} files of {sum(f.stat().st_size for f in files) / 1024:.0f} KiB")
        processes = running.processes()[1:]
        kernel.run("%nbdist stop")
        left = [*filter(psutil.Process.is_running, processes), *Path(scratch).glob("nbdist*")]
        print(f"left after the stop: {left or 'nothing'}")
    return 0 if all(bounded) and not left else 1


if __name__ == "__main__":
    sys.exit(main())
