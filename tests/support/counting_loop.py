"""A training loop whose variables show whether it was stopped between two steps."""

import psutil
from live_kernel import wait_until

BUILD = """
import itertools, pathlib, time
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.Adam(model.parameters())
begun = done = 0

def train(marker, batches=None):
    global begun, done
    for batch in batches or itertools.repeat(torch.ones(2, 4)):
        begun += 1
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.01)
        done += 1
        if done > 2:
            pathlib.Path(marker).touch()
"""


def begin_training(cluster, tmp_path, batches="None"):
    """Gives the job, once it has taken some steps. It never ends by itself."""
    (marker := tmp_path / "training").unlink(missing_ok=True)
    job = cluster.run(f"train({str(marker)!r}, {batches})", background=True)
    wait_until(marker.exists, "the first steps")
    return job


def steps_taken(cluster):
    """All ranks, their counters and their optimizers must agree on it."""
    cluster.run("counts = begun, done, int(optimizer.state[model.module.bias]['step'])")
    [steps] = {count for counts in cluster.pull("counts") for count in counts}
    return steps


def agent_of(cluster):
    return psutil.Process(cluster.status().ranks[0].pid).parent().parent()
