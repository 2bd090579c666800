"""What it costs to keep evidence of replicas: between cells, and after a failure.

    python benchmarks/marks.py

It gives the processor time of one CPU rank, so that other work on the machine matters little.
"""

import nbdist

MODELS = {
    "no model": "pass",
    "10 tensors, 20,800 values": "model = layers(5, 64)",
    "800 tensors, 100 million values": "model = layers(400, 500)",
    "the same under DDP": "model = torch.nn.parallel.DistributedDataParallel(model)",
}

SET_UP = """
import statistics, time, timeit
from nbdist.rank.recovery import history, replicas

def layers(count, width):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(count)))

def milliseconds(function):
    times = timeit.repeat(function, timer=time.thread_time, number=1, repeat=9)
    return 1000 * statistics.median(times)
"""

if __name__ == "__main__":
    with nbdist.start(nproc=1, device="cpu", threads=1) as cluster:
        cluster.run(SET_UP)
        for name, code in MODELS.items():
            cluster.run(code)
            cluster.run("times = milliseconds(history.mark), milliseconds(replicas.survey)")
            mark, survey = cluster.pull("times", rank=0)
            print(f"{name}: {mark:.1f} ms between cells, {survey:.1f} ms after a failure")
