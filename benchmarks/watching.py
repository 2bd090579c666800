"""What watching for hangs costs a loop of small all_reduces.

    python benchmarks/watching.py [--pairs 60] [--seconds 1]

The same ranks run the loop in turns: as a watched cell, and bare, with torch's own `Work.wait` and
no probes. The ratio of each pair is kept, so that a drift in the machine's speed cancels. That
ratio is noisy, so the two parts of the cost are also measured directly.
"""

import argparse
import random
import statistics
import time

import psutil

import nbdist

SETUP = """
import threading, time, timeit

def loop(count, watched):
    spent = side_thread_seconds()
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
    return seconds, side_thread_seconds() - spent

def side_thread_seconds():
    side = next(each for each in threading.enumerate() if each.name == "nbdist-side")
    return time.clock_gettime(time.pthread_getcpuclockid(side.ident))

def wrapper_seconds():
    work = dist.all_reduce(torch.zeros(8, device=device), async_op=True)
    ours, torchs = (
        min(timeit.repeat(lambda: wait(work), number=2000, repeat=50)) / 2000
        for wait in (dist.Work.wait, dist.Work.wait.__wrapped__)
    )
    return ours - torchs
"""


def _cpu_seconds(processes):
    # Each process's own clock, which unlike /proc counts finer than in ticks.
    return sum(time.clock_gettime(~each.pid << 3 | 2) for each in processes)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=60)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each loop")
    parser.add_argument("--nproc", type=int, default=2)
    arguments = parser.parse_args()

    with nbdist.start(nproc=arguments.nproc) as cluster:
        cluster.run(SETUP)

        _, *above = psutil.Process(cluster.status().ranks[0].pid).parents()
        relays = above[: above.index(psutil.Process())]  # the agent and the head

        def run(count, watched):
            """The loop's seconds, and the CPU seconds of the probes in all processes."""
            kwargs = {"count": count, "watched": watched}
            if not watched:
                ask = "nbdist.head.requests:ask_ranks"  # the one way in that is not a cell
                answers = cluster.request(ask, function="__main__:loop", kwargs=kwargs, ranks=None)
                return max(answers)[0], 0
            before = _cpu_seconds(relays)
            loops, probes = zip(*cluster.call("__main__:loop", kwargs), strict=True)
            return max(loops), sum(probes) + _cpu_seconds(relays) - before

        count = int(500 * arguments.seconds / run(500, watched=True)[0])
        ratios, bare, shares = [], [], []
        for pair in range(arguments.pairs):
            runs = {each: run(count, each) for each in (pair % 2 == 0, pair % 2 == 1)}
            ratios.append(runs[True][0] / runs[False][0])
            bare.append(runs[False][0] / count)
            shares.append(runs[True][1] / runs[True][0] / arguments.nproc)
        wrapper = max(cluster.call("__main__:wrapper_seconds"))

    resampled = (statistics.median(random.choices(ratios, k=len(ratios))) for _ in range(2000))
    low, *_, high = statistics.quantiles(resampled, n=40)
    print(f"one bare all_reduce: {statistics.median(bare) * 1e6:.0f} µs")
    print(f"watched: {statistics.median(ratios) - 1:+.1%} (95%: {low - 1:+.1%} to {high - 1:+.1%})")
    print(f"the wrapper of Work.wait: {wrapper / statistics.median(bare):.2%} of an all_reduce")
    print(
        f"CPU of side threads, agent and head: {statistics.median(shares):.2%} of a core per rank"
    )


if __name__ == "__main__":
    main()
