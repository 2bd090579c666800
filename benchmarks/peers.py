"""nbdist beside ipyparallel's %%px, jupyter-distributed and torchrun, on eight CPU ranks.

    python benchmarks/peers.py [--rounds N]

The contestants take turns in each round, and the table gives medians over the rounds.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path

import contestants
import psutil
from contestants import ALL_REDUCE, Running, pss_mib, timed

RANKS = 8
PRINTING = "import os; pid = os.getpid()\nfor i in range(20_000): print(pid, i)"
START, MEMORY, EMPTY, FLOOD, IDLE = (
    "start to first all_reduce (s)",
    "memory, PSS of the tree (MiB)",
    "empty cell (ms)",
    "8 x 20,000 printed lines (s)",
    "idle (% of a core)",
)
STEP = "DDP training step (ms)"
TRAINING = """\
import statistics, time
layers = [layer for _ in range(3) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch, times = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(256, 256), []
for _ in range(210):
    began = time.perf_counter()
    optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()
    times.append(time.perf_counter() - began)
if not rank: print(1000 * statistics.median(times[10:]), flush=True)
"""
RESTART, MANY = "restart to an all_reduce (s)", "start of 64 ranks (s)"
PUSH, PULL = "push of 256 MiB to every rank (s)", "pull of 256 MiB from every rank (s)"
# An array, because ipyparallel sends one without a copy, where it would pickle a tensor.
ARRAY = "import numpy; sent = array = numpy.random.default_rng(0).random(256 * 2**17)"
ARRIVED = f"assert [numpy.array_equal(each, sent) for each in array] == [True] * {RANKS}"


def transfers(running: Running, push: str, pull: str) -> dict[str, float]:
    running.kernel.run(ARRAY)
    figures = {PUSH: timed(running.kernel, push), PULL: timed(running.kernel, pull)}
    running.kernel.run(ARRIVED)
    return figures


def idle_percent(processes: list[psutil.Process], seconds: float = 5) -> float:
    def used() -> float:
        # The scheduler's own count, because clock ticks are too coarse for this.
        threads = (f"/proc/{p.pid}/task/{t.id}/schedstat" for p in processes for t in p.threads())
        return sum(int(Path(path).read_text().split()[0]) for path in threads) / 1e9

    before = used()
    time.sleep(seconds)
    return 100 * (used() - before) / seconds


def in_a_kernel(running: Running) -> dict[str, float]:
    return {
        START: running.start_s,
        MEMORY: pss_mib(running.processes()),
        EMPTY: 1000 * statistics.median(running.time("pass") for _ in range(40)),
        IDLE: idle_percent(running.processes()),
        FLOOD: statistics.median(running.time(PRINTING) for _ in range(3)),
    }


def one_round() -> dict[str, dict[str, float]]:
    results = {}
    with contestants.nbdist(RANKS) as running:
        results["nbdist"] = in_a_kernel(running)
        again = ("%nbdist restart", running.header + ALL_REDUCE.format(ranks=RANKS))
        restarts = [timed(running.kernel, *again) for _ in range(3)]
        results["nbdist"][RESTART] = statistics.median(restarts)
        results["nbdist"][STEP] = float(
            running.kernel.run(running.header + TRAINING).stdout.split()[-1]
        )
        results["nbdist"] |= transfers(running, "%nbdist push array", "%nbdist pull array")
    with contestants.nbdist(64) as running:
        results["nbdist"][MANY] = running.start_s
    with contestants.ipyparallel(RANKS) as running:
        results["ipyparallel"] = in_a_kernel(running)
        moves = ("client[:].push({'array': array}, block=True)", "array = client[:]['array']")
        results["ipyparallel"] |= transfers(running, *moves)
    with contestants.jupyter_distributed(RANKS) as running:
        results["jupyter-distributed"] = in_a_kernel(running)
    with contestants.torchrun(RANKS, TRAINING) as (start_s, process):
        launcher = psutil.Process(process.pid)
        memory = pss_mib([launcher, *launcher.children(recursive=True)])
        results["torchrun"] = {START: start_s, MEMORY: memory, STEP: contestants.go_on(process)}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    samples = defaultdict(lambda: defaultdict(list))
    for _ in range(parser.parse_args().rounds):
        for name, figures in one_round().items():
            for measure, value in figures.items():
                samples[measure][name].append(value)
    medians = {
        measure: {name: statistics.median(values) for name, values in by_name.items()}
        for measure, by_name in samples.items()
    }
    names = list(medians[START])
    print(f"| | {' | '.join(names)} | best peer / nbdist |\n{'| --- ' * (len(names) + 2)}|")
    for measure, row in medians.items():
        # A peer has no quick restart and no run at 64 ranks: both stand against its start of 8.
        rivals = medians[START] if measure in (RESTART, MANY) else row
        best = min(value for name, value in rivals.items() if name != "nbdist")
        cells = [
            f"{row[name]:.{0 if row[name] > 99 else 2}f}" if name in row else "" for name in names
        ]
        print(f"| {measure} | {' | '.join(cells)} | {best / row['nbdist']:.1f} |")


if __name__ == "__main__":
    main()
