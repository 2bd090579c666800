"""Injects seeded faults into training on four ranks, and checks what is left after each.

    python benchmarks/chaos.py [--faults 500] [--seed 0] [--device cuda] [--model ddp fsdp2]

After a fault, each survivor must be the same process with the same variables, and its weights must
be those of some number of whole steps, as one process computes them alone. Then it does only what
the error's message says to do, and sums and the next gradient must be right. The exit status is 1
if anything else happens, as it should with --device cuda --safe-steps off.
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
from collections import Counter, defaultdict

import nbdist

RANKS = 4
HUNG_AFTER_S = 60

SETUP = """
import ctypes, os, signal, sys, time
from nbdist.rank.c10d import torch_private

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
        self.first, self.second = torch.nn.Linear(32, 128), torch.nn.Linear(128, 128)
        self.last = torch.nn.Linear(128, 1)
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

def ones(size):
    return torch.ones(size, device=device)

def build():
    global model, optimizer, everyone, keepsakes
    for group in torch_private.groups()[::-1]:  # or each heal would have more to rebuild
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    torch.manual_seed(0)
    model = Net().to(device)
    if sharded:
        from torch.distributed.fsdp import fully_shard
        mesh = dist.device_mesh.init_device_mesh(device.type, (world_size,))
        for part in (model.first, model.second, model):
            fully_shard(part, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    optimizer = adam(model)
    everyone = dist.new_group()
    keepsakes = {rank: f"kept by {rank}"}

def adam(model):
    # With the usual eps, rounding would decide which way a weight with no gradient goes.
    return torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-3)

def train(steps):
    global step
    for step in range(steps):
        reach("start")
        optimizer.zero_grad()
        model(batch(step, rank).to(device)).square().mean().backward()
        reach("reduced")
        optimizer.step()

def whole(tensor):
    tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return tensor.detach().to("cpu", copy=True)

def backward_alone(number):
    global planned
    planned = None
    alone.zero_grad()
    alone(torch.cat([batch(number, each) for each in range(world_size)])).square().mean().backward()

def copy_to_cpu():
    global alone, its_optimizer
    its_optimizer = adam(alone := Net())
    for ours, its in zip(model.parameters(), alone.parameters()):
        its.data = whole(ours)
        its_optimizer.state[its] = {k: whole(v) for k, v in optimizer.state.get(ours, {}).items()}

def steps_of(optimizer):
    return int(next(iter(optimizer.state.values()), {}).get("step", 0))

def verify_weights():
    for number in range(steps_of(optimizer) - steps_of(its_optimizer)):
        backward_alone(number)
        its_optimizer.step()
    for ours, expected in zip(model.parameters(), alone.parameters()):
        if sharded:
            shards = (*expected.chunk(world_size), *[expected[:0]] * world_size)
            ours, expected = ours.to_local(), shards[rank]
        message = lambda text: f"a failed step has changed a weight: {text}"
        torch.testing.assert_close(ours.cpu(), expected, rtol=0, atol=1e-5, msg=message)

def verify(number):
    assert keepsakes[rank] == f"kept by {rank}"
    for group in (None, everyone):
        total = torch.full((3000,), number * 1000 + 2**rank, device=device)
        dist.all_reduce(total, group=group)
        assert (total == number * 1000 * world_size + 2**world_size - 1).all(), total
    got, sent = ones(5), ones(5) * (number + rank)
    sending = dist.P2POp(dist.isend, sent, (rank + 1) % world_size)
    receiving = dist.P2POp(dist.irecv, got, (rank - 1) % world_size)
    for work in dist.batch_isend_irecv([sending, receiving]):
        work.wait()
    assert (got == number + (rank - 1) % world_size).all(), got

    copy_to_cpu()
    state = torch.cat([each.detach().flatten() for each in alone.parameters()])
    state = torch.cat([state, torch.tensor([steps_of(optimizer)])])
    copies = [torch.empty_like(state) for _ in range(world_size)]
    dist.all_gather(copies, state)
    assert all(map(state.equal, copies)), "the ranks differ, and nothing said so"
    backward_alone(number)
    optimizer.zero_grad()
    model(batch(number, rank).to(device)).square().mean().backward()
    for ours, expected in zip(model.parameters(), alone.parameters()):
        torch.testing.assert_close(whole(ours.grad), expected.grad, rtol=1e-3, atol=1e-5)
    optimizer.step()
    copy_to_cpu()

planned = step = None
"""

# What every rank runs at the planned point, and words that the cell's error must have.
IN_THE_CODE = {
    "error": ("if rank == victim: 1 / 0", "ZeroDivisionError"),
    "early end": ("if rank == victim: sys.exit()", "never"),
    "lone barrier": ("if rank == victim: dist.barrier()", "barrier"),
    "recv, no send": ("if rank == victim: dist.recv(ones(4), (rank + 1) % 4)", "recv"),
    "recv from any": ("if rank == victim: dist.recv(torch.ones(4))", "recv"),
    "ring of recvs": ("dist.recv(ones(4), (rank + 1) % 4)", "recv"),
    "other collective": (
        "dist.broadcast(ones(4), 0) if rank == victim else dist.all_reduce(ones(4))",
        "broadcast",
    ),
    "subgroup": ("if rank == victim: dist.all_reduce(ones(4), group=everyone)", "never"),
    "lone new_group": ("if rank == victim: dist.new_group()", "new_group"),
    "lone async": (
        "if rank == victim: dist.all_reduce(ones(4), group=everyone, async_op=True)",
        "all_reduce",
    ),
    "sizes": ("dist.all_reduce(ones(64 if rank == victim else 6400))", "passed float32[64"),
    "segfault": ("if rank == victim: ctypes.string_at(0)", "SIGSEGV"),
    "os._exit": ("if rank == victim: os._exit(7)", "status 7"),
    "CUDA assert": ("if rank == victim: ones(4)[ones(1).long() * 9].item()", "lost the GPU"),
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
    def __init__(self, cluster, seed, sharded):
        self.cluster = cluster
        self.random = random.Random(seed)
        self.clock_file = os.path.join(cluster.status().logs, "fault-time")
        self.seconds = defaultdict(list)  # from each fault to the cell's failure, heal included
        self.advice = Counter()
        self.sharded = sharded
        self._build()

    def _build(self):
        self.cluster.run(f"sharded = {self.sharded}\n{SETUP}\nbuild(); copy_to_cpu()")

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
            if survivors := set(range(RANKS)) - set(replaced):
                self.cluster.run("verify_weights()", ranks=survivors)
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
            killed = [victim] if kind in ("segfault", "os._exit", "CUDA assert") else []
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
        if self.sharded and (replaced or "only a checkpoint" in message):
            self.advice["a checkpoint"] += 1
            return self._build()
        if replaced:
            assert "%nbdist refill" in message, message
            message = self.cluster.refill()
            self.cluster.run("keepsakes = {rank: f'kept by {rank}'}", ranks=replaced)
        advice = re.findall(r"%nbdist sync (.*) --rank (\d+)", message)
        for names, source in advice:
            self.cluster.sync(*names.split(), rank=int(source))
        self.advice["%nbdist sync"] += bool(advice)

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
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", nargs="+", choices=["ddp", "fsdp2"], default=["ddp"])
    parser.add_argument("--safe-steps", choices=["on", "off"], default="on")
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    on_gpus = arguments.device == "cuda"
    kinds = arguments.kind or [kind for kind in KINDS if on_gpus or kind != "CUDA assert"]
    kinds = (kinds * arguments.faults)[: arguments.faults]
    random.Random(arguments.seed).shuffle(kinds)
    options = {"device": arguments.device, "safe_steps": arguments.safe_steps}
    options |= {"preload": ["torch._dynamo", "torch.distributed.fsdp"], "share_gpus": on_gpus}
    seconds, advice = defaultdict(list), Counter()
    with contextlib.redirect_stdout(io.StringIO()), nbdist.start(nproc=RANKS, **options) as ranks:
        for index, model in enumerate(arguments.model):
            if index:
                ranks.restart()
            chaos = Chaos(ranks, arguments.seed, sharded=model == "fsdp2")
            for number in range(index, len(kinds), len(arguments.model)):
                chaos.round(number, kinds[number])
            advice += chaos.advice
            for kind, each in chaos.seconds.items():
                seconds[kind] += each

    print(
        f"{'fault':20}{'count':>6}{'median s':>10}{'worst s':>9}   (from the fault to the prompt)"
    )
    for kind, each in sorted(seconds.items()):
        print(f"{kind:20}{len(each):6}{statistics.median(each):10.2f}{max(each):9.2f}")
    print(f"{len(kinds)} faults: no hang, no wrong sum, no variable lost by a survivor.")
    print("No weight was changed by a failed step.")
    for what, count in advice.items():
        print(f"After {count} of them the message called for {what}.")


if __name__ == "__main__":
    main()
