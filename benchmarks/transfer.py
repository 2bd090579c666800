"""Push and pull beside ipyparallel, and the memory that a large push takes outside the ranks.

python benchmarks/transfer.py [--nproc 8] [--mib 256] [--repeats 5] [--memory-mib 1024]
"""

import argparse
import logging
import statistics
import sys
import threading
import time

import ipyparallel
import numpy as np
import psutil

import nbdist


def timed(action):
    start = time.perf_counter()
    value = action()
    return time.perf_counter() - start, value


def round_trip(push, pull, clear, array, nproc):
    """Seconds for a push to all ranks, a pull from all, and a pull from one."""
    pushing, _ = timed(lambda: push(array))
    pulling, copies = timed(lambda: pull(None))
    assert len(copies) == nproc
    assert all(np.array_equal(copy, array) for copy in copies)
    del copies
    pulling_one, _ = timed(lambda: pull(0))
    clear()
    return pushing, pulling, pulling_one


def compare(cluster, nproc, mib, repeats):
    # An array, because ipyparallel sends one without a copy, where it would pickle a tensor.
    array = np.random.default_rng(0).random(mib * 2**17)
    with ipyparallel.Cluster(n=nproc, log_level=logging.ERROR) as client:

        def forget():
            client[:].execute("del x", block=True)
            client.purge_local_results("all")

        def peer_pull(rank):
            return client[slice(None) if rank is None else rank].pull("x", block=True)

        ours = (
            lambda x: cluster.push(x=x),
            lambda rank: cluster.pull("x", rank=rank),
            lambda: cluster.run("del x"),
        )
        contenders = {
            "nbdist": ours,
            "ipyparallel": (lambda x: client[:].push({"x": x}, block=True), peer_pull, forget),
        }
        times = {name: [] for name in contenders}
        for _ in range(repeats):
            for name, steps in contenders.items():
                times[name].append(round_trip(*steps, array, nproc))
                print(name, *(f"{each:.2f}" for each in times[name][-1]), file=sys.stderr)

    print(f"{mib} MiB, {nproc} ranks, median of {repeats}   nbdist  ipyparallel  quicker by")
    for column, title in enumerate(["push to all", "pull from all", "pull from one"]):
        we, they = (statistics.median(row[column] for row in each) for each in times.values())
        print(f"{title:<30}{we:8.2f} s{they:11.2f} s{they / we:11.1f}x")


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
        seconds, _ = timed(lambda: cluster.push(x=array))
    finally:
        done.set()
        sampler.join()
    cluster.run("del x")
    grown = (max(samples) - samples[0]) / 2**20
    print(f"A push of {mib} MiB takes {seconds:.1f} s, and {grown:.0f} MiB more outside the ranks.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=8)
    parser.add_argument("--mib", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--memory-mib", type=int, default=1024, help="0 skips it")
    asked = parser.parse_args()
    with nbdist.start(nproc=asked.nproc, device="cpu") as cluster:
        if asked.memory_mib:
            peak_outside_ranks(cluster, asked.memory_mib)
        compare(cluster, asked.nproc, asked.mib, asked.repeats)


if __name__ == "__main__":
    main()
