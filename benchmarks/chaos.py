"""Injects seeded faults into training on four ranks, and checks what is left after each.

    python benchmarks/chaos.py [--faults 500] [--seed 0] [--device cuda] [--way ddp] [--slurm]

After a fault, each survivor must be the same process with the same variables. Then it does only
what the error's message says to do, and the gradients of the next two steps must be a clean run's.
A model that the message calls unusable must raise. The exit status is 1 if anything else happens.

--slurm runs on two nodes of tests/slurm-testbed, and also cuts their links. With --atomic each
cell must have been undone instead, and the weights must be bit for bit those from before it.
"""

import argparse
import contextlib
import io
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell

import nbdist

RANKS = 4
HUNG_AFTER_S = 300
TRAINING = Path(__file__).with_name("ways_of_training.py").read_text()
TEST_BED = Path(__file__).parents[1] / "tests" / "slurm-testbed"
WAYS = re.findall(r'^    "(.+?)": ', TRAINING, re.M)
REPLICATED = ("ddp", "closure", "lightning", "trainer")  # a dead rank takes nothing with it
FRAMEWORKS = {"lightning": "lightning", "trainer": "transformers.trainer"}
PRELOAD = ["torch._dynamo", *(f"torch.distributed.{e}" for e in ("fsdp", "pipelining", "optim"))]

CHECKS = """
import ctypes, signal, sys, threading, traceback

def ones(size):
    return torch.ones(size, device=device)

def note_time():
    if rank == victim:
        with open(clock_file, "w") as clock:
            clock.write(repr(time.time()))

def raise_alarm(number, frame):
    # Lightning catches every error in the function named here, so the signal is sent again.
    if any(e.f_code.co_name == "_broadcast_sigterm_tensor" for e, _ in traceback.walk_stack(frame)):
        return threading.Timer(0.01, os.kill, (os.getpid(), number)).start()
    raise TimeoutError("from a signal handler")

def of_all_ranks(value):
    values = [None] * world_size
    dist.all_gather_object(values, value)
    return values

def weights():
    held = (each.detach() for group in optimizer.param_groups for each in group["params"])
    return [(each.to_local() if hasattr(each, "to_local") else each).clone() for each in held]

def verify(number):
    global planned, pause
    planned, pause = None, 0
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

    places = of_all_ranks((steps_taken(), scheduler.last_epoch))
    assert len(set(places)) == 1, f"the ranks differ, and nothing said so: {places}"
    if scheduler.last_epoch < steps_taken():  # every rank has stopped just before this line
        scheduler.step()
    before = steps_taken()
    train(2)
    assert steps_taken() == before + 2
"""

# What every rank runs at the planned point, and words that the cell's error must have.
IN_THE_CODE = {
    "error": ("if rank == victim: 1 / 0", "ZeroDivisionError"),
    "error on all": ("1 / 0", "ZeroDivisionError"),
    "early end": ("if rank == victim: sys.exit()", "never"),
    "lone barrier": ("if rank == victim: dist.barrier(everyone)", "barrier"),
    "lone new_group": ("if rank == victim: dist.new_group()", "new_group"),
    "lone async": (
        "if rank == victim: dist.all_reduce(ones(4), group=everyone, async_op=True)",
        "all_reduce",
    ),
    "alarm": (
        "signal.signal(signal.SIGALRM, raise_alarm)\n"
        "if rank == victim: signal.alarm(1); time.sleep(9)",
        "TimeoutError",
    ),
    "other MASTER_PORT": (
        "os.environ.update(MASTER_ADDR='localhost', MASTER_PORT='12355')\n"
        "if rank == victim: dist.barrier(everyone)",
        "barrier",
    ),
    "other interface": (
        "os.environ.update(GLOO_SOCKET_IFNAME='eth9', NCCL_SOCKET_IFNAME='eth9')\n"
        "if rank == victim: 1 / 0",
        "ZeroDivisionError",
    ),
    "no environment": ("os.environ.clear()\nif rank == victim: 1 / 0", "ZeroDivisionError"),
    "segfault": ("if rank == victim: ctypes.string_at(0)", "SIGSEGV"),
    "os._exit": ("if rank == victim: os._exit(7)", "status 7"),
    "CUDA assert": ("if rank == victim: ones(4)[ones(1).long() * 9].item()", "lost the GPU"),
}
# Only between steps are the ranks of a pipeline at the same place.
BETWEEN_STEPS = {
    "recv, no send": ("if rank == victim: dist.recv(ones(4), (rank + 1) % 4, everyone)", "recv"),
    "recv from any": ("if rank == victim: dist.recv(torch.ones(4), group=everyone)", "recv"),
    "ring of recvs": ("dist.recv(ones(4), (rank + 1) % 4, everyone)", "recv"),
    "other collective": (
        "dist.broadcast(ones(4), 0) if rank == victim else dist.all_reduce(ones(4))",
        "broadcast",
    ),
    "sizes": ("dist.all_reduce(ones(64 if rank == victim else 6400))", "passed float32[64"),
    "--check": ("dist.all_reduce(ones(64 if rank == victim else 6400))", "differs"),
}
BETWEEN = "between optimizer steps"
FROM_OUTSIDE = {
    "uneven batches": "never",
    "--ranks": "--ranks",
    "--timeout": BETWEEN,
    "interrupt": BETWEEN,
    "interrupt, SIGINT ignored": BETWEEN,
    "two interrupts": "Interrupted",
    "SIGUSR1": "TimeoutError",
    "SIGKILL": "SIGKILL",
    "SIGKILL when idle": "SIGKILL",
    "two SIGKILLs": "SIGKILL",
    "cut link": "node",
}
PLANNED = IN_THE_CODE | BETWEEN_STEPS
KINDS = [*PLANNED, *FROM_OUTSIDE]


class Chaos:
    def __init__(self, cluster, seed, folder, longest_cut, atomic=False):
        self.cluster, self.folder, self.longest_cut = cluster, folder, longest_cut
        self.atomic = atomic
        self.random = random.Random(seed)
        self.clock_file = os.path.join(folder, "fault-time")
        self.seconds = defaultdict(list)  # from each fault to the cell's failure, heal included
        self.advice = Counter()
        self.way = ""
        self.shell = InteractiveShell.instance()
        self.shell.run_line_magic("load_ext", "nbdist")

    def turn_to(self, way):
        self.way = way
        self._build(f"record_clean_run({way!r})")

    def _build(self, first=""):
        names = f"clean_runs, clock_file = {self.folder!r}, {self.clock_file!r}"
        own = "keepsakes, environment = {rank: f'kept by {rank}'}, dict(os.environ)"
        self.cluster.run("\n".join([TRAINING, CHECKS, names, own, first, f"build({self.way!r})"]))

    def round(self, number, kind):
        victim, before = self.random.randrange(RANKS), self._pids()
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.clock_file)
        with _deadline(f"fault {number} ({kind}, {self.way})") as story:
            # Some faults come in a model's very first step.
            if self.cluster.pull("step", rank=0) > 10 or self.random.random() < 0.1:
                self._build()
            if self.atomic:
                self.cluster.run("weights_before = weights()")
                self.cluster.snapshot()  # for a death that comes before the cell
            message, killed, point = self._inject(kind, victim, before, story)
            story.append(message)
            expected = PLANNED[kind][1] if kind in PLANNED else FROM_OUTSIDE[kind]
            assert expected in message, f"expected {expected!r}"
            if expected == BETWEEN and not self.atomic:
                assert "are intact" in message
                self.cluster.run("assert step == steps_taken() == scheduler.last_epoch")
            if kind in ("two SIGKILLs", "cut link"):
                message += self._next_cell_says(story)
            replaced = [rank for rank, pid in enumerate(self._pids()) if pid != before[rank]]
            assert replaced == sorted(killed), f"ranks {replaced} were replaced"
            if survivors := set(range(RANKS)) - set(replaced):
                code = "planned = None; os.environ.update(environment)\n"
                code += "[os.environ.pop(name) for name in set(os.environ) - set(environment)]\n"
                self.cluster.run(code + "assert keepsakes[rank]", ranks=survivors)
            if self.atomic:
                self._require_undone(message)
            else:
                self._follow_advice(message, replaced, point, story)
            self.cluster.run(f"verify({number})")

    def _inject(self, kind, victim, pids, story):
        steps = self.random.randint(1, 3)
        points = ["start", "forward", "backward", "reduced", "stepped"]
        point = self.random.choice(points[:4] if self.way in FRAMEWORKS else points)
        point = "start" if kind in BETWEEN_STEPS else point
        names = {"victim": victim, "planned": None, "pause": 0}
        code, options, actions, killed = "train(10)", {}, [], []
        if kind in PLANNED:
            # No way comes by these two less than three times in a step.
            visits = self.random.randint(1, steps * (3 if point in ("forward", "backward") else 1))
            names.update(planned=point, visits=visits, fault=f"note_time()\n{PLANNED[kind][0]}")
            code, options = f"train({steps + 2})", {"check": kind == "--check"}
            killed = [victim] if kind in ("segfault", "os._exit", "CUDA assert") else []
        elif kind == "uneven batches":
            code = f"train({steps + 1} + (rank == victim) * {self.random.choice([-2, 2])} + 2)"
        elif kind == "--ranks":
            code, options = "train(2)", {"ranks": set(range(RANKS)) - {victim}}
        else:
            # It trains slowly and then waits, so a late fault still finds the cell running.
            names.update(planned="start", visits=1, pause=0.05, fault="note_time()")
            code = "train(10); time.sleep(99)"
            code, options, actions, killed = self._from_outside(kind, code, victim, pids, names)
        story.append(f"{code!r} {options} {names}")

        self.cluster.push(names)
        began, idle = time.time(), kind == "SIGKILL when idle"
        acting = threading.Thread(target=self._act, args=(actions, not idle), daemon=True)
        acting.start()
        if idle:
            acting.join()
        try:
            self.cluster.run(code, **options, atomic=self.atomic)
        except (nbdist.Error, nbdist.Interrupted) as error:
            self.seconds[kind].append(time.time() - self._fault_time(began, options))
            acting.join()
            return str(error), killed, point if kind in PLANNED else None
        raise AssertionError("the cell did not fail")

    def _from_outside(self, kind, code, victim, pids, names):
        """Gives the cell, its options, what to do after what delays, and who will die."""
        soon = self.random.uniform(0, 0.2)
        interrupt = (os.kill, os.getpid(), signal.SIGINT)
        if kind == "--timeout":  # it cannot wait for the first step to begin
            names["pause"] = 0.5
            return code, {"timeout": 1.5 + soon}, [], []
        if kind.startswith("interrupt"):
            names["pause"] = 0.2
            if "ignored" in kind:
                names["fault"] += "; signal.signal(signal.SIGINT, signal.SIG_IGN)"
            return code, {}, [(soon, *interrupt)], []
        if kind == "two interrupts":  # in a step that would not end
            point = self.random.choice(["forward", "reduced"])  # a GPU's backward is on a thread
            names.update(planned=point, fault="note_time()\nif rank == victim: time.sleep(99)")
            return code, {}, [(soon, *interrupt), (0.7, *interrupt)], []
        if kind == "SIGUSR1":
            names["fault"] = "signal.signal(signal.SIGUSR1, raise_alarm); note_time()"
            code = "train(10)\nif rank == victim: time.sleep(99)"
            return code, {}, [(soon, os.kill, pids[victim], signal.SIGUSR1)], []
        if kind == "cut link":
            node = self.cluster.status().ranks[victim].host.removeprefix("node")
            seconds = self.random.uniform(5, self.longest_cut)
            cut, join = (
                (subprocess.check_call, [TEST_BED, e, node]) for e in ("cut-node", "join-node")
            )
            # A short cut may go unnoticed, and then the cell must fail in some other way.
            code = "train(10); dist.barrier(everyone); raise OSError('the node was missed or not')"
            return code, {}, [(soon, *cut), (seconds, *join)], []
        killed = [victim, (victim + 1) % RANKS][: 2 if kind == "two SIGKILLs" else 1]
        delays = (self.random.uniform(0, 0.2) for _ in killed)
        return code, {}, [(next(delays), os.kill, pids[r], signal.SIGKILL) for r in killed], killed

    def _act(self, actions, once_training):
        while actions and once_training and not os.path.exists(self.clock_file):
            time.sleep(0.005)
        for index, (delay, function, *arguments) in enumerate(actions):
            time.sleep(delay)
            if not index:
                Path(self.clock_file).write_text(repr(time.time()))
            function(*arguments)

    def _next_cell_says(self, story):
        """A second death, or a node's return, comes before the heal, during it or after it."""
        said = io.StringIO()
        while True:
            try:
                with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
                    self.cluster.run("dist.barrier()")
                break
            except nbdist.Error as error:
                print(error, file=said)
                time.sleep(0.5)
        story.append(said.getvalue())
        return f"\n{said.getvalue()}"

    def _follow_advice(self, message, replaced, point, story):
        is_torn = "cannot be used" in message
        if is_torn and not replaced and "schedulers on different" not in message:
            self._require_refusal()
        behind = re.search(r"rest of the step in a cell with --ranks (\S+)\.", message)
        if behind and point == "reduced" and not replaced:
            self.advice["finishing the step"] += 1
            rest = "optimizer.step(); scheduler.step(); optimizer.zero_grad()"
            return self.shell.run_cell_magic("distributed", f"--ranks {behind[1]}", rest)
        commands = _commands(message)
        if "schedulers on different steps" in message and not commands:
            self.advice["a scheduler's step"] += 1
            return self.cluster.run("if scheduler.last_epoch < steps_taken(): scheduler.step()")
        assert not replaced or any(each.startswith("refill") for each in commands)
        if replaced and re.search(r"No refill can give .*\b(model|optimizer)\b.* again", message):
            assert not self.way.startswith(REPLICATED)
            self.advice["a checkpoint, as a dead rank had a part of the model"] += 1
            return self._build()
        if is_torn and not commands:
            self.advice["building the model again"] += 1
            return self._build()
        while commands:
            self.advice[f"%nbdist {commands[0].split()[0]}"] += 1
            with contextlib.redirect_stdout(said := io.StringIO()):
                self.shell.run_line_magic("nbdist", commands.pop(0))
            story.append(said.getvalue())
            commands += [each for each in _commands(said.getvalue()) if each not in commands]
        if replaced:
            own = "keepsakes, environment = {rank: f'kept by {rank}'}, dict(os.environ)"
            self.cluster.run(own, ranks=replaced)

    def _require_undone(self, message):
        if "%nbdist rollback takes" in message:  # a rank has died outside the cell
            self.advice["%nbdist rollback"] += 1
            self.cluster.rollback()
        else:
            assert re.search("was rolled back on all ranks\\.|A rollback was due", message)
        self.cluster.run("assert all(map(torch.equal, weights(), weights_before))")

    def _require_refusal(self):
        try:
            self.cluster.run(
                "next(e for e in model.modules() if type(e).__name__.endswith('Block'))(None)"
            )
        except nbdist.RankError as error:
            assert "cannot be used" in str(error), error
        else:
            raise AssertionError("the model did not raise")

    def _fault_time(self, began, options):
        if "timeout" not in options:
            with contextlib.suppress(FileNotFoundError, ValueError):
                return float(Path(self.clock_file).read_text())
        return began + options.get("timeout", 0)

    def _pids(self):
        return [rank.pid for rank in self.cluster.status().ranks]


def _commands(message):
    return list(dict.fromkeys(re.findall(r"^\s*%nbdist ((?:sync|refill).*)$", message, re.M)))


@contextlib.contextmanager
def _deadline(what):
    """Yields a list, whose lines are printed if something goes wrong."""
    story = []

    def give_up():
        print(f"{what} ended in a hang.", *story, sep="\n", file=sys.__stderr__, flush=True)
        os._exit(1)

    timer = threading.Timer(HUNG_AFTER_S, give_up)
    timer.start()
    try:
        yield story
    except BaseException:
        print(f"{what} went wrong.", *story, sep="\n", file=sys.__stderr__)
        raise
    finally:
        timer.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kind", action="append", choices=KINDS, help="only these")
    parser.add_argument("--way", action="append", choices=WAYS, help="only these")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--atomic", action="store_true")
    parser.add_argument("--longest-cut", type=float, default=60, metavar="SECONDS")
    parser.add_argument("--safe-steps", choices=["on", "off"], default="on")
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    on_gpus, ways = arguments.device == "cuda", arguments.way or WAYS
    impossible = {"CUDA assert": not on_gpus, "cut link": not arguments.slurm}
    kinds = arguments.kind or [kind for kind in KINDS if not impossible.get(kind)]
    kinds = (kinds * arguments.faults)[: arguments.faults]
    random.Random(arguments.seed).shuffle(kinds)
    options = {"device": arguments.device, "safe_steps": arguments.safe_steps}
    options["preload"] = [*PRELOAD, *(FRAMEWORKS[way] for way in ways if way in FRAMEWORKS)]
    options |= {"nnodes": 2, "nproc": 2, "launcher": "slurm"} if arguments.slurm else {"nproc": 4}
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        nbdist.start(share_gpus=on_gpus, **options) as cluster,
    ):
        chaos = Chaos(cluster, arguments.seed, folder, arguments.longest_cut, arguments.atomic)
        wrong = 0
        for index, way in enumerate(ways[: len(kinds)]):
            chaos.turn_to(way)
            for number in range(index, len(kinds), len(ways)):
                try:
                    chaos.round(number, kinds[number])
                except (Exception, nbdist.Interrupted):  # the other faults may show more
                    traceback.print_exc()
                    wrong += 1
                    cluster.restart()
                    chaos.turn_to(way)
    if wrong:
        sys.exit(f"{wrong} of {len(kinds)} faults went wrong.")

    print(f"{'fault':26}{'count':>6}{'median s':>10}{'worst s':>9}  (from the fault to the prompt)")
    for kind, each in sorted(chaos.seconds.items()):
        print(f"{kind:26}{len(each):6}{statistics.median(each):10.2f}{max(each):9.2f}")
    print(
        f"{len(kinds)} faults of {len(chaos.seconds)} kinds in {len(ways[: len(kinds)])} ways of "
        "training: no hang, no wrong gradient, no variable lost by a survivor."
    )
    for what, count in chaos.advice.most_common():
        print(f"After {count} of them the message called for {what}.")


if __name__ == "__main__":
    main()
