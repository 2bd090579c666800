"""Small programs of collectives and transfers, and a model of what hosts and GPUs do with them.

The model knows nothing of nbdist's rules. It plays a program out, and so is the oracle for them.
"""

from dataclasses import dataclass, field, replace

from nbdist.protocol.hang_state import CommOp, Launch, Phase, RankState

GROUPS = {"world": (0, 1, 2), "other": (0, 1, 2), "pair": (0, 1), "ends": (0, 2)}
RANKS = range(3)


@dataclass(frozen=True)
class Step:
    """all_reduce, all_gather, send, recv; or wait (for open ones), item, compute, raise."""

    name: str
    group: str = ""
    peer: int | None = None
    size: int = 4
    asynchronous: bool = False

    def code(self):
        x = f"torch.ones({self.size}, device=device)"
        flag = f"group={self.group}, async_op={self.asynchronous}"
        gathered = f"{x}.repeat({self.group}.size())"
        call = {
            "all_reduce": f"dist.all_reduce({x}, {flag})",
            "all_gather": f"dist.all_gather_into_tensor({gathered}, {x}, {flag})",
            "wait": "while works: works.pop().wait()",
            "item": "x.sum().item()",
            "compute": "torch.cuda._sleep(10**8)",
            "raise": "1 / 0",
        }.get(
            self.name, f"dist.{'i' * self.asynchronous}{self.name}({x}, {self.peer}, {self.group})"
        )
        return f"works.append({call})" if self.asynchronous else call


def random_programs(random, faults):
    """One for each rank. They match, but for steps dropped, moved, changed or made to raise."""
    programs = [[] for _ in RANKS]
    for _ in range(random.randint(2, 7)):
        group, name = (
            random.choice(list(GROUPS)),
            random.choice(["all_reduce", "all_gather", "send"]),
        )
        steps = dict.fromkeys(GROUPS[group], Step(name, group))
        if name == "send":
            source, target = random.sample(GROUPS[group], 2)
            steps = {source: Step("send", group, target), target: Step("recv", group, source)}
        for rank, step in steps.items():
            programs[rank].append(replace(step, asynchronous=random.random() < 0.3))
            if random.random() < 0.4:
                programs[rank].append(Step(random.choice(["wait", "item", "compute"])))
    for _ in range(faults):
        if program := random.choice(programs):
            index, fault = random.randrange(len(program)), random.randrange(6)
            if fault == 0:
                program[index] = Step("raise")
            elif fault == 1:
                del program[index]
            elif fault == 2:
                program[index] = replace(program[index], size=6)
            else:
                program.insert(random.randrange(len(program)), program.pop(index))
    return [[*program, Step("wait")] for program in programs]


def code_of(programs):
    lines = ["works = []"]
    for rank, program in enumerate(programs):
        lines += [f"if rank == {rank}:", *(f"    {step.code()}" for step in program)]
    return "\n".join(lines)


@dataclass(eq=False)
class Kernel:
    number: int
    after: list  # the kernels that its stream holds it behind
    communicator: str = ""  # none for a computation
    operation: CommOp | None = None
    detached: bool = False
    started: bool = False
    done: bool = False


@dataclass
class Rank:
    program: list
    at: int = 0
    kernels: list = field(default_factory=list)
    stream: list = field(default_factory=list)
    begun: dict = field(default_factory=dict)

    @property
    def step(self):
        return self.program[self.at] if self.at < len(self.program) else Step("end")


class World:
    """`buffered`: a send finishes without its receiver, as a small one can on real GPUs."""

    def __init__(self, programs, pairs_apart, buffered=False):
        self.ranks = [Rank(program) for program in programs]
        self.pairs_apart, self.buffered = pairs_apart, buffered

    def moves(self):
        for number, rank in enumerate(self.ranks):
            name = rank.step.name
            if name not in ("end", "raise") and (
                name != "item" or all(k.done for k in rank.stream)
            ):
                yield number, None
            for kernel in rank.kernels:
                if self._can_finish(number, kernel) or self._can_start(rank, kernel):
                    yield number, kernel

    def move(self, number, kernel):
        if kernel is None:
            self._run_step(number, self.ranks[number])
        else:
            is_buffered = self.buffered and kernel.operation and kernel.operation.name == "send"
            kernel.done, kernel.started = kernel.started or bool(is_buffered), True

    def hangs(self):
        """Whether something that the cell waits for is left, when nothing can move any more."""
        while move := next(self.moves(), None):
            self.move(*move)
        return any(
            not kernel.done and not (kernel.detached and kernel.operation.pairwise)
            for rank in self.ranks
            for kernel in rank.kernels
        )

    def has_raised(self):
        return any(rank.step.name == "raise" for rank in self.ranks)

    def probe(self, number):
        rank = self.ranks[number]
        firsts = {}
        for kernel in rank.kernels:
            if kernel.operation and not kernel.done:
                firsts.setdefault(kernel.operation.channel, kernel)
        queue = tuple(
            Launch(
                kernel.number,
                kernel.communicator,
                (kernel.operation,),
                kernel.started,
                tuple(k.number for k in firsts.values() if self._is_behind(rank, kernel, k)),
                kernel.detached,
                kernel.detached and kernel.operation.pairwise,
            )
            for kernel in firsts.values()
        )
        phase = {"end": Phase.ENDED, "raise": Phase.RAISED, "item": Phase.WAITING}
        held_by = tuple(k.number for k in firsts.values() if self._is_behind(rank, None, k))
        state = RankState(number, queue=queue, begun=dict(rank.begun), activity=rank.at)
        if rank.step.name == "item":
            return replace(state, phase=Phase.WAITING, held_by=held_by) if held_by else state
        return replace(state, phase=phase.get(rank.step.name, Phase.RUNNING))

    def _is_behind(self, rank, kernel, other):
        """With no kernel, whether the rank's stream is."""
        if kernel and other.number >= kernel.number:
            return False
        ahead = [*kernel.after, kernel] if kernel else rank.stream
        return any(k.communicator == other.communicator and k.number >= other.number for k in ahead)

    def _can_start(self, rank, kernel):
        same = (k for k in rank.kernels[: kernel.number] if k.communicator == kernel.communicator)
        return not kernel.started and all(k.done for k in (*kernel.after, *same))

    def _can_finish(self, number, kernel):
        if not kernel.started or kernel.done:
            return False
        mine = kernel.operation
        return mine is None or all(
            any(
                k.started
                and k.operation
                and (k.operation.channel, k.operation.number) == (mine.channel, mine.number)
                and k.operation.size == mine.size
                and (mine.pairwise or k.operation.name == mine.name)
                for k in self.ranks[peer].kernels
            )
            for peer in mine.members
        )

    def _run_step(self, number, rank):
        step = rank.step
        rank.at += 1
        if step.name == "wait":
            for kernel in (each for each in rank.kernels if each.detached):
                kernel.detached = False
                rank.stream.append(kernel)
        elif step.name != "item":
            kernel = Kernel(len(rank.kernels), list(rank.stream))
            if step.group:
                kernel.communicator = channel = step.group
                members = GROUPS[step.group]
                if step.peer is not None:
                    members = (number, step.peer)
                    channel += str(members if step.name == "send" else members[::-1])
                    kernel.communicator += str(sorted(members)) * self.pairs_apart
                count = rank.begun[channel] = rank.begun.get(channel, 0) + 1
                kernel.operation = CommOp(step.name, members, channel, count, size=step.size)
                kernel.detached = step.asynchronous
            rank.kernels.append(kernel)
            rank.stream += [kernel] * (not kernel.detached)
