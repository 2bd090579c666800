"""A start on Slurm beside ipyparallel's Slurm launcher and `srun torchrun`: 2 nodes x 4 CPU ranks.

    tests/slurm-testbed up && eval "$(tests/slurm-testbed env)"
    python benchmarks/slurm.py [--rounds N] [--address IP]

Each clock runs from the request to the end of the first all_reduce, the queue included. The
contestants take turns in each round, and the table gives medians over the rounds.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from contestants import ALL_REDUCE, Kernel, free_port, timed

NODES, EACH = 2, 4
RANKS = NODES * EACH
REDUCE = ALL_REDUCE.format(ranks=RANKS)
FAIR = {"OMP_NUM_THREADS": "1"}


def nbdist(_: str) -> float:
    with Kernel() as kernel:
        first = f"%%distributed --nnodes {NODES} --nproc {EACH} --device cpu\n{REDUCE}"
        seconds = timed(kernel, "%load_ext nbdist", first)
        kernel.run("%nbdist stop")
        return seconds


def ipyparallel(address: str) -> float:
    """The controller runs beside the kernel, which spares it a second job."""
    template = (
        f"#!/bin/sh\n#SBATCH --nodes={NODES}\n#SBATCH --ntasks-per-node={EACH}\n"
        "srun {program_and_args}\n"
    )
    start = f"""
import ipyparallel, socket
cluster = ipyparallel.Cluster(engines="slurm", n={RANKS}, controller_ip={address!r}, log_level=40)
cluster.config.SlurmEngineSetLauncher.batch_template = {template!r}
client = cluster.start_and_connect_sync(activate=True)
client[:].scatter("rank", range({RANKS}), flatten=True, block=True)
client[:]["master"] = client[0].apply_sync(socket.gethostname)
"""
    first = f"""%%px
import torch, torch.distributed as dist
dist.init_process_group("gloo", f"tcp://{{master}}:{free_port()}", rank=rank, world_size={RANKS})
{REDUCE}"""
    with (
        tempfile.TemporaryDirectory() as home,
        Kernel(cwd=home, env={**FAIR, "IPYTHONDIR": home}) as kernel,
    ):
        try:
            return timed(kernel, start, first)
        finally:
            kernel.run("cluster.stop_cluster_sync()")


def srun_torchrun(_: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        script.write_text(
            "import torch, torch.distributed as dist\n"
            f"dist.init_process_group('gloo')\n{REDUCE}\n"
            "if not dist.get_rank(): print('ready', flush=True)\n"
            "dist.destroy_process_group()"
        )
        torchrun = (
            f'exec "$0" -m torch.distributed.run --nnodes={NODES} --nproc-per-node={EACH} '
            f"--node-rank=$SLURM_NODEID --master-port={free_port()} "
            '--master-addr=$(scontrol show hostnames | head -1) "$1"'
        )
        srun = ["srun", f"--nodes={NODES}", "--ntasks-per-node=1", f"--cpus-per-task={EACH}"]
        began = time.perf_counter()
        with subprocess.Popen(
            [*srun, "sh", "-c", torchrun, sys.executable, script],
            env={**os.environ, **FAIR},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as process:
            assert process.stdout.readline() == "ready\n"
            return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--address",
        default="10.213.57.254",
        help="where the nodes reach this machine, which ipyparallel must be told",
    )
    arguments = parser.parse_args()
    samples = {contestant: [] for contestant in (nbdist, ipyparallel, srun_torchrun)}
    for _ in range(arguments.rounds):
        for contestant, seconds in samples.items():
            seconds.append(contestant(arguments.address))
    ours = statistics.median(samples[nbdist])
    print("| | median (s) | range (s) | over nbdist |\n| --- | --- | --- | --- |")
    for contestant, seconds in samples.items():
        name, median = contestant.__name__.replace("_", " "), statistics.median(seconds)
        spread = f"{min(seconds):.1f}-{max(seconds):.1f}"
        print(f"| {name} | {median:.1f} | {spread} | {median / ours:.1f} |")


if __name__ == "__main__":
    main()
