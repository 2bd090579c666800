"""What watching for hangs costs a loop of small all_reduces.

    python benchmarks/watching.py [--turns 100] [--seconds 1]

The same ranks run the loop in turns: as a watched cell, and as a cell with torch's own `Work.wait`
and no probes. The ratio of each turn is kept, so that a drift in the machine's speed cancels.
A third run, outside any cell, shows what it costs to follow a cell's output as well.
"""

import argparse
import os
import random
import statistics
from pathlib import Path

import nbdist
from nbdist.head.hangs import monitor

SETUP = """
import time

def loop(count, watched):
    ours = dist.Work.wait
    dist.Work.wait = ours if watched else ours.__wrapped__
    x = torch.zeros(8, device=device)
    dist.barrier()
    began = time.perf_counter()
    for _ in range(count):
        dist.all_reduce(x)
    x.sum().item()
    seconds = time.perf_counter() - began
    dist.Work.wait = ours
    return seconds
"""
KINDS = ("watched", "unwatched", "outside a cell")


async def probe_every(head, seconds):
    """Runs in the head."""
    monitor._CALM_S = seconds


def run(cluster, count, kind):
    watched = kind == "watched"
    kwargs = {"count": count, "watched": watched}
    if kind == "outside a cell":
        return max(cluster.ask("__main__:loop", kwargs, seconds=600))
    cluster.request("watching:probe_every", seconds=monitor._CALM_S if watched else 600)
    return max(cluster.call("__main__:loop", kwargs))


def summary(ratios):
    resampled = (statistics.median(random.choices(ratios, k=len(ratios))) for _ in range(2000))
    low, *_, high = statistics.quantiles(resampled, n=40)
    return f"{statistics.median(ratios) - 1:+.1%} (95%: {low - 1:+.1%} to {high - 1:+.1%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each loop")
    parser.add_argument("--nproc", type=int, default=2)
    arguments = parser.parse_args()

    path = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))  # so the head finds this file
    with nbdist.start(nproc=arguments.nproc) as cluster:
        cluster.run(SETUP)
        count = int(500 * arguments.seconds / run(cluster, 500, "watched"))
        turns = [
            {kind: run(cluster, count, kind) for kind in random.sample(KINDS, len(KINDS))}
            for _ in range(arguments.turns)
        ]
    print(
        f"one all_reduce: {statistics.median(t['unwatched'] for t in turns) / count * 1e6:.0f} µs"
    )
    for other in KINDS[1:]:
        print(f"watched against {other}: {summary([t['watched'] / t[other] for t in turns])}")


if __name__ == "__main__":
    main()
