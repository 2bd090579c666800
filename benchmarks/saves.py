"""Snapshots beside a plain copy, and saves and loads beside bare torch.distributed.checkpoint.

python benchmarks/saves.py [--nproc 2] [--mib 1024] [--rounds 15] [--device cpu] [--folder DIR]

The state is a model and its AdamW. The contestants take turns, and each figure is a median. Memory
is the most that the ranks and shared memory grow, in copies of what all ranks hold.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import threading
import time
from pathlib import Path

import psutil

import nbdist

LAYERS = 24
PRELOAD = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict"]
WRAPPERS = {
    "FSDP2": "[torch.distributed.fsdp.fully_shard(each) for each in (*net, net)][-1]",
    "DDP": "torch.nn.parallel.DistributedDataParallel(net)",
}
# Or a copy would go into the pages of the last one, which the allocator has kept.
GIVE_BACK = "import ctypes, gc; gc.collect(); ctypes.CDLL(None).malloc_trim(0);"
BUILD = """
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

torch.manual_seed(0)
net = torch.nn.Sequential(*(torch.nn.Linear({width}, {width}) for _ in range({layers}))).to(device)
model = {wrapper}
opt = torch.optim.AdamW(model.parameters())
for _ in range({steps}):
    model(torch.randn(2, {width}, device=device)).square().mean().backward()
    opt.step(), opt.zero_grad()

def tensors():
    found = [e for p in model.parameters() for e in (p.detach(), *opt.state.get(p, {{}}).values())]
    return [each.to_local() if hasattr(each, "to_local") else each for each in found]

def state():
    return dict(zip(("model", "opt"), get_state_dict(model, opt)))

def bare_load(folder):
    dcp.load(loaded := state(), checkpoint_id=folder)
    set_state_dict(model, opt, model_state_dict=loaded["model"], optim_state_dict=loaded["opt"])

import warnings; warnings.filterwarnings("ignore", "Detected an existing checkpoint")
held = sum(each.nbytes for each in tensors())
"""


def timed(action):
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        action()
    return time.perf_counter() - began


def growth(cluster, action):
    """In a run of its own, since watching takes time."""
    cluster.run(GIVE_BACK)
    ranks = [psutil.Process(rank.pid) for rank in cluster.status().ranks]

    def held():
        own = sum(info.rss - info.shared for info in (each.memory_info() for each in ranks))
        return own + psutil.virtual_memory().shared

    samples, done = [held()], threading.Event()

    def sample():
        while not done.wait(0.005):
            samples.append(held())

    (sampler := threading.Thread(target=sample)).start()
    try:
        timed(action)
    finally:
        done.set()
        sampler.join()
    return max(*samples, held()) - samples[0]


def compare(cluster, label, ours, bare, rounds, prepare=lambda action: None):
    seconds = {ours: [], bare: []}
    for turn in range(rounds + 1):
        for action in (ours, bare)[:: 1 if turn % 2 else -1]:
            prepare(action)
            seconds[action].append(timed(action))
    own, other = (statistics.median(seconds[each][1:]) for each in (ours, bare))
    prepare(ours)
    copies = growth(cluster, ours) / sum(cluster.pull("held"))
    print(f"{label:<40}{own:>8.2f} s{other:>8.2f} s{own / other:>8.2f}×{copies:>8.2f}", flush=True)


def measure(cluster, name, asked, folder):
    width = int((asked.mib * 2**20 / (3 * 4 * LAYERS)) ** 0.5)
    build, unstepped = (
        BUILD.format(width=width, layers=LAYERS, wrapper=WRAPPERS[name], steps=each)
        for each in (2, 0)
    )
    ours, bare = folder / name, str(folder / f"{name}-bare")
    cluster.restart(nproc=asked.nproc)
    cluster.run(build)

    def tidy(_):
        cluster.snapshot(drop=True)
        cluster.run(f"copies = None; {GIVE_BACK}")

    def copy():
        cluster.run("copies = [each.to('cpu', copy=True) for each in tensors()]")

    def bare_save():
        cluster.run(f"dcp.save(state(), checkpoint_id={bare!r});")

    def load():
        cluster.load(ours)

    def bare_load():
        cluster.run(f"bare_load({bare!r})")

    def empty(action):
        """torch can only load into a model, and the time to build that is not counted."""
        cluster.restart()
        if action is bare_load:
            cluster.run(unstepped)

    compare(cluster, f"{name}: snapshot", cluster.snapshot, copy, asked.rounds, tidy)
    tidy(None)
    compare(cluster, f"{name}: save", lambda: cluster.save(ours), bare_save, asked.rounds)
    compare(cluster, f"{name}: load", load, bare_load, asked.rounds)
    compare(cluster, f"{name}: load into new ranks", load, bare_load, asked.rounds, empty)
    cluster.restart(nproc=asked.nproc + 1)
    cluster.run(build)
    compare(cluster, f"{name}: load into {asked.nproc + 1} ranks", load, bare_load, asked.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", help="where to write; by default, among the temporary files")
    asked = parser.parse_args()
    where = {"device": asked.device, "share_gpus": asked.device != "cpu"}
    with (
        tempfile.TemporaryDirectory(dir=asked.folder) as folder,
        nbdist.start(nproc=asked.nproc, preload=PRELOAD, **where) as cluster,
    ):
        print(
            f"{f'{asked.mib} MiB on {asked.nproc} ranks':<40}    nbdist      bare    ratio  memory"
        )
        for name in WRAPPERS:
            measure(cluster, name, asked, Path(folder))


if __name__ == "__main__":
    main()
