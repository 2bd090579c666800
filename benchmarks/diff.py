"""`diff` of a large model, beside one pass over its bytes on each rank.

python benchmarks/diff.py [--nproc 8] [--mib 1024] [--device cpu]

The pass sums every parameter. It and `diff` take turns, and each figure is a median.
"""

import argparse
import statistics
import time

import nbdist

BUILD = """
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, device="meta") for _ in range({layers})))
model.to_empty(device=device).requires_grad_(False)
torch.manual_seed(0)
noise = torch.randn(1024 * 1024).to(device)

def fill(drift=0.0):
    for i, each in enumerate(model.parameters()):
        torch.add(noise[: each.numel()].view_as(each), i + drift, out=each)
"""
ONE_PASS = "torch.stack([each.sum() for each in model.parameters()]).sum().item()"
CASES = {
    "equal": "fill()",
    "one value differs on one rank": "fill()\nif rank == 1: model[-1].weight[500, 500] += 1",
    "all values differ on all ranks": "fill(rank / 100)",
}


def seconds(function, *args):
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=8)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=9)
    asked = parser.parse_args()
    with nbdist.start(nproc=asked.nproc, device=asked.device) as cluster:
        cluster.run(BUILD.format(layers=asked.mib // 4))
        print(f"A model of {asked.mib} MiB on {asked.nproc} ranks")
        for name, code in CASES.items():
            cluster.run(code)
            assert cluster.diff("model").equal == (name == "equal")
            # As an expression, so that neither has the work that follows a cell.
            rounds = [
                (seconds(cluster.eval, ONE_PASS), seconds(cluster.diff, "model"))
                for _ in range(asked.repeats)
            ]
            one_pass, diff = map(statistics.median, zip(*rounds, strict=True))
            times = f"diff {diff * 1e3:5.0f} ms, one pass {one_pass * 1e3:5.0f} ms"
            print(f"{name:31} {times}: {diff / one_pass:.2f} times")


if __name__ == "__main__":
    main()
