"""Sets nbdist's p2p medians beside those of a bare ping-pong under torchrun.

Both keep two ranks alive on the same cores, and take turns, so that a change in the machine's load
falls on both. Each ratio is of two neighbouring turns, and the median ratio must be within 10%.

nbdist makes gloo's socket loop a batch thread. The ping-pong is timed with that same setting, which
is the check on nbdist's clock, and without it, which shows the stalls that the setting removes.

    python benchmarks/p2p.py [--turns N] [--backend gloo|nccl]
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

SIZES = {40_000: 0.25, 16 * 2**20: 0.5}  # and the seconds of ping-pong in one turn
TOLERANCE = 0.10


def bare_rank(backend, cpus, port):
    """Under torchrun, with no nbdist: the loop that a careful user would write."""
    rank = int(os.environ["RANK"])
    os.sched_setaffinity(0, cpus[rank])
    import torch
    import torch.distributed as dist

    device = torch.device(f"cuda:{rank}" if backend == "nccl" else "cpu")
    finish = torch.cuda.synchronize if backend == "nccl" else lambda: None
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend)

    def ping_pong(out, back, rounds):
        times = []
        for _ in range(rounds):
            began = time.perf_counter()
            if rank == 0:
                dist.send(out, 1)
                dist.recv(back, 1)
            else:
                dist.recv(back, 0)
                dist.send(out, 0)
            finish()
            times.append((time.perf_counter() - began) / 2)
        return times

    tasks = Path("/proc/self/task").iterdir()
    loops = [int(task.name) for task in tasks if (task / "comm").read_text() == "gloo_tcp_loop\n"]
    with socket.create_connection(("127.0.0.1", port)) as link, link.makefile("rw") as orders:
        for order in orders:
            size, rounds, policy = json.loads(order)
            for loop in loops:
                os.sched_setscheduler(loop, policy, os.sched_param(0))
            out, back = (torch.ones(size, dtype=torch.uint8, device=device) for _ in range(2))
            median = statistics.median(ping_pong(out, back, rounds + 2)[2:])
            print(json.dumps([rank, median]), file=orders, flush=True)
    dist.destroy_process_group()


def take_turns(cluster, backend, bare_ranks, size, turns):
    """For each turn: the medians of nbdist, of torchrun alike, and of torchrun as it comes."""
    rounds = 20

    def ours():
        nonlocal rounds
        # The ping-pong gets 60% of a budget.
        [row] = cluster.p2p(sizes=size, pairs="0:1", backend=backend, budget=SIZES[size] / 0.6).rows
        rounds = row.rounds
        return row.median_s

    def theirs(policy=os.SCHED_BATCH, share=1):
        for rank in bare_ranks:
            print(json.dumps([size, max(rounds // share, 10), policy]), file=rank, flush=True)
        return dict(json.loads(rank.readline()) for rank in bare_ranks)[0]

    ours(), theirs()
    for turn in range(turns):
        pair = (ours(), theirs()) if turn % 2 else (theirs(), ours())[::-1]
        yield *pair, theirs(os.SCHED_OTHER, share=8)  # its rounds may take 20 times as long


def main():
    import nbdist

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=24)
    parser.add_argument("--backend", choices=("gloo", "nccl"), default="gloo")
    given = parser.parse_args()
    device = "cuda" if given.backend == "nccl" else "cpu"
    within = True
    with (
        nbdist.start(nproc=2, device=device) as cluster,
        socket.create_server(("127.0.0.1", 0)) as server,
    ):
        cpus = [rank.placement.cpus for rank in cluster.status().ranks]
        setting = json.dumps([given.backend, cpus, server.getsockname()[1]])
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        env = {**os.environ, "OMP_NUM_THREADS": str(len(cpus[0]))}
        server.settimeout(300)
        with subprocess.Popen([*torchrun, "--nproc-per-node=2", __file__, setting], env=env) as job:
            try:
                bare_ranks = [server.accept()[0].makefile("rw") for _ in range(2)]
                print("     bytes     nbdist   torchrun  ratio  middle half   as it comes")
                for size in SIZES:
                    turns = list(take_turns(cluster, given.backend, bare_ranks, size, given.turns))
                    low, ratio, high = statistics.quantiles(a / b for a, b, _ in turns)
                    a, b, c = (statistics.median(each) * 1e6 for each in zip(*turns, strict=True))
                    print(
                        f"{size:10,} {a:7.1f} µs {b:7.1f} µs {ratio:6.2f}  "
                        f"{low:.2f} to {high:.2f} {c:9.1f} µs"
                    )
                    within &= abs(ratio - 1) <= TOLERANCE
                for rank in bare_ranks:
                    rank.close()
                job.wait(60)
            finally:
                job.terminate()
    return 0 if within else 1


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        bare_rank(*json.loads(sys.argv[1]))
    else:
        sys.exit(main())
