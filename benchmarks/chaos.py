"""Injects seeded faults into DDP training on four ranks, and checks what is left after each.

    python benchmarks/chaos.py [--faults 500] [--seed 0]

After a fault it does only what the error's message says to do. Then every survivor must be the
same process with the same variables, sums must be right, and a DDP step must give the gradient
that one process computes alone. The exit status is 1 if anything else happens.
"""

import argparse
import contextlib
import io
import os
import random
import re
import signal
import statistics
import sys
import threading
import time
from collections import defaultdict

import nbdist

RANKS = 4
HUNG_AFTER_S = 60

SETUP = """
import copy, ctypes, os, signal, sys, time

class Trap(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        reach("forward")
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        reach("backward")
        return gradient

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(32, 512), torch.nn.Linear(512, 512)
        self.last = torch.nn.Linear(512, 1)
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        hidden = Trap.apply(self.first(x).tanh())
        return self.last(self.second(hidden).tanh()) * self.scale

def reach(point):
    if (point, step) == planned:
        if rank == victim:
            with open(clock_file, "w") as clock:
                clock.write(repr(time.time()))
        exec(fault, globals())

def batch(number, of_rank):
    return torch.randn(8, 32, generator=torch.Generator().manual_seed(number * 64 + of_rank))

def train(steps):
    global step
    for step in range(steps):
        reach("start")
        optimizer.zero_grad()
        model(batch(step, rank)).square().mean().backward()
        reach("reduced")
        optimizer.step()

def verify(number):
    global planned
    planned = None
    assert keepsakes[rank] == f"kept by {rank}"
    for group, members in ((None, range(world_size)), (everyone, range(world_size))):
        total = torch.full((3000,), number * 1000 + 2**rank)
        dist.all_reduce(total, group=group)
        assert (total == sum(number * 1000 + 2**member for member in members)).all(), total
    got, sent = torch.zeros(5), torch.full((5,), float(number + rank))
    sending = dist.isend(sent, (rank + 1) % world_size)
    dist.recv(got, (rank - 1) % world_size)
    sending.wait()
    assert (got == number + (rank - 1) % world_size).all(), got

    weights = torch.cat([each.detach().flatten() for each in model.parameters()])
    copies = [torch.empty_like(weights) for _ in range(world_size)]
    dist.all_gather(copies, weights)
    assert all(map(weights.equal, copies)), "the replicas differ, and nothing said so"
    optimizer.zero_grad()
    alone = copy.deepcopy(model.module)
    alone(torch.cat([batch(number, each) for each in range(world_size)])).square().mean().backward()
    model(batch(number, rank)).square().mean().backward()
    for ours, expected in zip(model.parameters(), alone.parameters()):
        torch.testing.assert_close(ours.grad, expected.grad, rtol=1e-3, atol=1e-5)
    optimizer.step()

planned = step = None
model = torch.nn.parallel.DistributedDataParallel(Net(), bucket_cap_mb=0.05)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
everyone = dist.new_group()
keepsakes = {rank: f"kept by {rank}"}
"""

# What every rank runs at the planned point, and words that the cell's error must have.
IN_THE_CODE = {
    "error": ("if rank == victim: 1 / 0", "ZeroDivisionError"),
    "early end": ("if rank == victim: sys.exit()", "never"),
    "lone barrier": ("if rank == victim: dist.barrier()", "barrier"),
    "recv, no send": ("if rank == victim: dist.recv(torch.ones(4), (rank + 1) % 4)", "recv"),
    "recv from any": ("if rank == victim: dist.recv(torch.ones(4))", "recv"),
    "ring of recvs": ("dist.recv(torch.ones(4), (rank + 1) % 4)", "recv"),
    "other collective": (
        "dist.broadcast(torch.ones(4), 0) if rank == victim else dist.all_reduce(torch.ones(4))",
        "broadcast",
    ),
    "subgroup": ("if rank == victim: dist.all_reduce(torch.ones(4), group=everyone)", "never"),
    "lone new_group": ("if rank == victim: dist.new_group()", "new_group"),
    "lone async": (
        "if rank == victim: dist.all_reduce(torch.ones(4), group=everyone, async_op=True)",
        "began all_reduce",
    ),
    "sizes": ("dist.all_reduce(torch.ones(64 if rank == victim else 6400))", "differ in size"),
    "segfault": ("if rank == victim: ctypes.string_at(0)", "SIGSEGV"),
    "os._exit": ("if rank == victim: os._exit(7)", "status 7"),
}
FROM_OUTSIDE = {
    "uneven batches": "never",
    "--ranks": "--ranks",
    "--check": "differs",
    "--timeout": "Timed out",
    "interrupt": "Interrupted",
    "SIGKILL": "SIGKILL",
    "SIGKILL when idle": "SIGKILL",
    "two SIGKILLs": "SIGKILL",
}
KINDS = [*IN_THE_CODE, *FROM_OUTSIDE]


class Chaos:
    def __init__(self, cluster, seed):
        self.cluster = cluster
        self.random = random.Random(seed)
        self.clock_file = os.path.join(cluster.status().logs, "fault-time")
        self.seconds = defaultdict(list)  # from each fault to the cell's failure, heal included
        self.syncs = 0
        cluster.run(SETUP)

    def round(self, number, kind):
        victim = self.random.randrange(RANKS)
        before = self._pids()
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.clock_file)
        with _deadline(f"fault {number} ({kind})"):
            message, killed = self._inject(kind, victim, before)
            expected = IN_THE_CODE[kind][1] if kind in IN_THE_CODE else FROM_OUTSIDE[kind]
            assert expected in message, f"expected {expected!r} in:\n{message}"
            if kind == "two SIGKILLs":
                message += self._collect_late_death()
            replaced = [rank for rank, pid in enumerate(self._pids()) if pid != before[rank]]
            assert replaced == sorted(killed), f"ranks {replaced} were replaced:\n{message}"
            self._follow_advice(message, replaced)
            self.cluster.run(f"verify({number})")

    def _inject(self, kind, victim, pids):
        steps = self.random.randint(1, 5)
        point = self.random.choice(["start", "forward", "backward", "reduced"])
        names = {"victim": victim, "planned": None, "fault": "", "clock_file": self.clock_file}
        code, options, timers, killed = "train(10**6)", {}, [], []
        if kind in IN_THE_CODE or kind == "--check":
            fault = IN_THE_CODE["sizes" if kind == "--check" else kind][0]
            names.update(planned=(point, self.random.randrange(steps)), fault=fault)
            code, options = f"train({steps + 1})", {"check": kind == "--check"}
            killed = [victim] if kind in ("segfault", "os._exit") else []
        elif kind == "uneven batches":
            code = f"train({steps} + (rank == victim) * {self.random.choice([-1, 1])})"
        elif kind == "--ranks":
            code, options = "train(1)", {"ranks": set(range(RANKS)) - {victim}}
        elif kind == "--timeout":
            options = {"timeout": self.random.uniform(0.01, 0.3)}
        elif kind == "interrupt":
            timers = [self._later(0.05, 0.3, os.getpid(), signal.SIGINT)]
        else:
            killed = [victim, (victim + 1) % RANKS][: 2 if kind == "two SIGKILLs" else 1]
            timers = [self._later(0.05, 0.3, pids[rank], signal.SIGKILL) for rank in killed]

        self.cluster.push(names)
        began = time.time()
        for timer in timers:
            timer.start()
        if kind == "SIGKILL when idle":
            timers[0].join()
        try:
            self.cluster.run(code, **options)
        except (nbdist.RankError, nbdist.Interrupted) as error:
            self.seconds[kind].append(time.time() - self._fault_time(began, options))
            for timer in timers:
                timer.join()
            return str(error), killed
        raise AssertionError("the cell did not fail")

    def _collect_late_death(self):
        """The second rank may have died before the heal, during it or after it."""
        try:
            self.cluster.run("dist.barrier()")
        except nbdist.RankError as error:
            return f"\n{error}"
        return ""

    def _follow_advice(self, message, replaced):
        if replaced:
            assert "%nbdist refill" in message, message
            message += "\n" + self.cluster.refill()
            self.cluster.run("keepsakes = {rank: f'kept by {rank}'}", ranks=replaced)
        if advice := re.findall(r"%nbdist sync (.*) --rank (\d+)", message):
            self.cluster.sync(*advice[-1][0].split(), rank=int(advice[-1][1]))
            self.syncs += 1

    def _later(self, earliest, latest, pid, number):
        def send():
            if not os.path.exists(self.clock_file):
                with open(self.clock_file, "w") as clock:
                    clock.write(repr(time.time()))
            os.kill(pid, number)

        return threading.Timer(self.random.uniform(earliest, latest), send)

    def _fault_time(self, began, options):
        with contextlib.suppress(FileNotFoundError), open(self.clock_file) as clock:
            return float(clock.read())
        return began + options.get("timeout", 0)

    def _pids(self):
        return [rank.pid for rank in self.cluster.status().ranks]


@contextlib.contextmanager
def _deadline(what):
    def give_up():
        print(f"{what} ended in a hang.", file=sys.__stderr__, flush=True)
        os._exit(1)

    timer = threading.Timer(HUNG_AFTER_S, give_up)
    timer.start()
    try:
        yield
    except BaseException:
        print(f"{what} went wrong.", file=sys.__stderr__)
        raise
    finally:
        timer.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", action="append", choices=KINDS, help="only these")
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    kinds = ((arguments.kind or KINDS) * arguments.faults)[: arguments.faults]
    random.Random(arguments.seed).shuffle(kinds)
    with (
        contextlib.redirect_stdout(io.StringIO()),
        nbdist.start(nproc=RANKS, device="cpu", preload="torch._dynamo") as ranks,
    ):
        chaos = Chaos(ranks, arguments.seed)
        for number, kind in enumerate(kinds):
            chaos.round(number, kind)

    print(
        f"{'fault':20}{'count':>6}{'median s':>10}{'worst s':>9}   (from the fault to the prompt)"
    )
    for kind, seconds in sorted(chaos.seconds.items()):
        print(f"{kind:20}{len(seconds):6}{statistics.median(seconds):10.2f}{max(seconds):9.2f}")
    print(f"{len(kinds)} faults: no hang, no wrong sum, no variable lost by a survivor.")
    print(f"After {chaos.syncs} of them the replicas differed, and the message said so.")


if __name__ == "__main__":
    main()
