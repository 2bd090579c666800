"""The memory that a large push takes outside the ranks.

python benchmarks/transfer.py [--nproc 8] [--mib 1024]
"""

import argparse
import threading

import numpy as np
import psutil

import nbdist


def peak_outside_ranks(cluster, mib):
    """The most that this process, the head and the agent grow, together, during a push."""
    ranks = {rank.pid for rank in cluster.status().ranks}
    own = psutil.Process()
    others = [each for each in (own, *own.children(recursive=True)) if each.pid not in ranks]
    array = np.ones(mib * 2**17)

    def held():
        return sum(each.memory_info().rss for each in others) + psutil.virtual_memory().shared

    samples, done = [held()], threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(held())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        cluster.push(x=array)
    finally:
        done.set()
        sampler.join()
    cluster.run("del x")
    grown = (max(samples) - samples[0]) / 2**20
    print(f"A push of {mib} MiB takes {grown:.0f} MiB more outside the ranks.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=8)
    parser.add_argument("--mib", type=int, default=1024)
    asked = parser.parse_args()
    with nbdist.start(nproc=asked.nproc, device="cpu") as cluster:
        peak_outside_ranks(cluster, asked.mib)


if __name__ == "__main__":
    main()
