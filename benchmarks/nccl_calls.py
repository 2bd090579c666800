"""What watching adds to the host's time for one NCCL call.

    python benchmarks/nccl_calls.py [--turns 30]

One rank queues all_reduces of eight numbers, in turns with nbdist's hook on c10d's operators and
without it. The time is the host's alone, so simulated GPUs show it too.
"""

import argparse
import statistics

import nbdist

LOOP = """
import time
from nbdist.rank.c10d import hooks

def per_call(watched, count=300):
    if "allreduce_" in hooks._libraries:
        hooks._libraries.pop("allreduce_")._destroy()
    if watched:
        hooks._libraries["allreduce_"] = hooks._intercept("allreduce_")
    x = torch.zeros(8, device=device)
    began = time.thread_time()
    for _ in range(count):
        dist.all_reduce(x)
    seconds = time.thread_time() - began
    torch.cuda.synchronize()
    return seconds / count
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=30)
    turns = parser.parse_args().turns
    with nbdist.start(nproc=1, device="cuda") as cluster:
        cluster.run(f"{LOOP}\ntimes = [(per_call(False), per_call(True)) for _ in range({turns})]")
        bare, watched = map(statistics.median, zip(*cluster.pull("times", rank=0), strict=True))
    print(f"one call: {bare * 1e6:.0f} µs bare, {watched * 1e6:.0f} µs watched")


if __name__ == "__main__":
    main()
