"""What a call of `nbdist.log` costs, and what ten million points do to the memory and the notebook.

    python benchmarks/log.py [--nproc 2] [--device cpu] [--points 10000000]

A call is timed on real ranks, with the sending included: the clock stops when all its points have
left the rank. `cpu` is the time of all the rank's threads, which other work on the machine does not
lengthen. The last part gives the head's code the points of 1,024 made-up ranks.
"""

import argparse
import json
import math
import time
from array import array

import psutil

import nbdist
from nbdist.display.current_view import redirected
from nbdist.display.views import View
from nbdist.metrics.plots import chart_of
from nbdist.metrics.store import MetricStore
from nbdist.metrics.table import ChartDisplay

SETUP = """
import time, nbdist
from nbdist.rank.metrics.recorder import flush

loss = (torch.ones(1, device=device, requires_grad=True) * 2).sum()

def cost(call, count):
    call()
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(count):
        call()
    while flush():
        pass
    return [(time.perf_counter() - wall) / count, (time.process_time() - cpu) / count]
"""
CALLS = (
    "loss.item()",
    "nbdist.log(a=0.5)",
    "nbdist.log(b=loss)",
    "nbdist.log(c=loss, lr=0.5)",
    'nbdist.log({"train/loss": loss}, step=7)',
)
FLOOD = """
for i in range({start}, {end}):
    nbdist.log(loss=1e3 if i == 12_345 else float("nan") if i == 23_456 else i * 7919 % 1000 / 1e3)
"""
TURNS, CALLS_IN_A_TURN, CELLS = 5, 50_000, 5


def time_calls(cluster):
    print(f"{'µs a call, median':44}{'wall':>6}{'cpu':>6}")
    for call in CALLS:
        timing = f"cost(lambda: {call}, {CALLS_IN_A_TURN})"
        with redirected(View()):
            cluster.run(f"costs = sorted({timing} for _ in range({TURNS}))", ranks=[0])
        wall, cpu = cluster.pull("costs", rank=0)[TURNS // 2]
        print(f"{call:44}{wall * 1e6:6.1f}{cpu * 1e6:6.1f}")


def flood(cluster, points):
    ranks = cluster.status().ranks
    pids = {"rank 0": ranks[0].pid, "head": cluster.connection.process.pid, "kernel": None}
    print(f"\n{'points':>12}{'kept':>10}{'chart, kB':>11}", *(f"{n + ', MB':>12}" for n in pids))
    each = points // len(ranks) // CELLS
    for cell in range(CELLS):
        with redirected(view := View()):
            cluster.run(FLOOD.format(start=cell * each, end=(cell + 1) * each))
        saved, kept = len(json.dumps(view.extra_outputs)), len(cluster.metrics)
        memory = (f"{psutil.Process(pid).memory_info().rss / 1e6:12.0f}" for pid in pids.values())
        print(f"{(cell + 1) * each * len(ranks):12,}{kept:10,}{saved / 1e3:11.0f}", *memory)
    print(f"\n{cluster.metrics}\n")


def many_ranks(ranks=1024, steps=2000, batch=10):
    store, taking = MetricStore(), 0.0
    for start in range(0, steps, batch):
        own = array("d", range(start, start + batch))
        batches = [array("d", (math.sin(rank * step) for step in own)) for rank in range(ranks)]
        began = time.process_time()
        for rank, values in enumerate(batches):
            store.add(rank, "loss", own, values)
        taking += time.process_time() - began
    began = time.process_time()
    chart = chart_of(store, ["loss"])
    print(
        f"{ranks:,} ranks, {ranks * steps:,} points: the head takes "
        f"{taking / (steps // batch) * 1e3:.0f} ms for {batch} steps of all ranks, and "
        f"{(time.process_time() - began) * 1e3:.0f} ms for a chart of "
        f"{len(json.dumps(ChartDisplay(chart).bundle())) / 1e3:.0f} kB. It keeps {store.kept:,}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--points", type=int, default=10_000_000, help="over all ranks")
    arguments = parser.parse_args()
    with nbdist.start(nproc=arguments.nproc, device=arguments.device) as cluster:
        cluster.run(SETUP)
        time_calls(cluster)
        cluster.metrics.clear()
        flood(cluster, arguments.points)
    many_ranks()


if __name__ == "__main__":
    main()
