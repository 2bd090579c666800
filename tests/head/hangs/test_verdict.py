"""The verdict, against a model that plays out small programs of collectives, sends and receives."""

from dataclasses import dataclass, replace

from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.head.hangs.live_line import LiveLine
from nbdist.head.hangs.messages import describe_verdict
from nbdist.head.hangs.verdict import judge
from nbdist.protocol.hang_state import CommOp, Phase, RankState


@dataclass(frozen=True)
class Step:
    name: str
    members: tuple[int, ...] = ()  # of a send or receive: the sender, then the receiver

    @property
    def channel(self):
        return f"{'pair' if self.name in ('send', 'recv') else 'group'}{self.members}"


class World:
    """Ranks that run their programs one event at a time, in any order."""

    def __init__(self, programs, over_sockets):
        self.programs = programs
        self.over_sockets = over_sockets
        self.ranks = range(len(programs))
        self.at = [0 for _ in self.ranks]
        self.inside = [None for _ in self.ranks]
        self.history = [{} for _ in self.ranks]  # the names begun, by channel
        self.events = [0 for _ in self.ranks]

    def step(self, rank):
        return self.programs[rank][self.at[rank]]

    def can_move(self, rank):
        step = self.step(rank)
        if self.inside[rank] is None:
            return step.name not in ("end", "raise")
        index = self.inside[rank] - 1
        begun = [self.history[each].get(step.channel, [])[index:][:1] for each in step.members]
        if step.name in ("send", "recv"):
            return all(begun)
        if step.name == "broadcast" and rank != step.members[0]:
            return begun[0] == ["broadcast"]  # it needs the root alone
        return all(names == [step.name] for names in begun)

    def move(self, rank):
        if not self.can_move(rank):
            return
        self.events[rank] += 1
        step = self.step(rank)
        if step.members and self.inside[rank] is None:
            names = self.history[rank].setdefault(step.channel, [])
            names.append(step.name)
            self.inside[rank] = len(names)
        else:
            self.inside[rank] = None
            self.at[rank] += 1

    def run_out(self):
        while movers := [rank for rank in self.ranks if self.can_move(rank)]:
            self.move(movers[0])

    def ends_well(self):
        self.run_out()
        return all(self.step(rank).name in ("end", "raise") for rank in self.ranks)

    def probe(self, rank):
        step, number = self.step(rank), self.inside[rank]
        begun = {channel: len(names) for channel, names in self.history[rank].items()}
        # Bytes are on their way to a rank that could finish its operation.
        moving = number is not None and self.can_move(rank)
        traffic = None if moving else self.events[rank]
        state = RankState(rank, begun=begun, activity=self.events[rank], traffic=traffic)
        if step.name in ("end", "raise"):
            return replace(state, phase=Phase.ENDED if step.name == "end" else Phase.RAISED)
        if number is None:
            return state
        wait = CommOp(step.name, step.members, step.channel, number)
        if self.over_sockets:
            wait = replace(wait, over_sockets=True, number=None if wait.pairwise else number)
        latest = () if wait.pairwise else (wait,)
        return replace(state, phase=Phase.WAITING, waits=(wait,), latest=latest)


@st.composite
def worlds(draw, most_faults=3):
    """Programs that match, and then a few steps dropped, swapped, changed or made to raise."""
    size = draw(st.integers(2, 5))
    some_ranks = st.lists(st.integers(0, size - 1), min_size=2, unique=True)
    programs = [[] for _ in range(size)]
    for _ in range(draw(st.integers(1, 8))):
        name = draw(st.sampled_from(["all_reduce", "barrier", "broadcast", "send", "compute"]))
        ranks = draw(some_ranks | st.just(list(range(size))))
        if name == "send":
            programs[ranks[0]].append(Step("send", tuple(ranks[:2])))
            programs[ranks[1]].append(Step("recv", tuple(ranks[:2])))
        else:
            for rank in ranks:
                programs[rank].append(Step(name, () if name == "compute" else tuple(sorted(ranks))))
    for _ in range(draw(st.integers(0, most_faults))):
        if program := draw(st.sampled_from(programs)):
            index = draw(st.integers(0, len(program) - 1))
            fault = draw(st.sampled_from(["drop", "swap", "change", "raise"]))
            if fault == "drop":
                del program[index]
            elif fault == "swap":
                program.insert(0, program.pop(index))
            elif fault == "raise":
                program[index] = Step("raise")
            elif program[index].name == "all_reduce":
                program[index] = replace(program[index], name="barrier")
    return World([[*program, Step("end")] for program in programs], draw(st.booleans()))


def probe_while_running(world, random):
    """One round, in which each rank answers at a moment of its own, or not at all."""
    states = {}
    for rank in random.sample(world.ranks, len(world.ranks)):
        for _ in range(random.choice([0, 0, 0, 1, 4])):
            world.move(random.choice(world.ranks))
        states[rank] = world.probe(rank) if random.random() < 0.9 else RankState(rank)
    return states


def probe_at_rest(world):
    return {rank: world.probe(rank) for rank in world.ranks}


@settings(max_examples=400, deadline=None)
@given(worlds(), st.randoms(use_true_random=True))
def test_a_verdict_means_that_the_cell_could_never_end_well(world, random):
    before = {}
    for _ in range(25):
        after = probe_while_running(world, random)
        if verdict := judge(before, after):
            assert "never" in describe_verdict(verdict)
            assert not world.ends_well()
            return
        before = after


@settings(max_examples=200, deadline=None)
@given(worlds(most_faults=0), st.randoms(use_true_random=True))
def test_programs_that_match_never_get_a_verdict(world, random):
    rounds = [probe_while_running(world, random) for _ in range(25)]
    assert not any(map(judge, rounds, rounds[1:]))


@settings(max_examples=400, deadline=None)
@given(worlds())
def test_every_deadlock_over_sockets_names_every_waiting_rank(world):
    world.over_sockets = True
    hung = not world.ends_well()
    states = probe_at_rest(world)
    verdict = judge(states, states)
    waiting = {rank for rank, state in states.items() if state.phase is Phase.WAITING}
    assert {stuck.rank for stuck in (verdict.stuck if verdict else ())} == waiting
    assert bool(verdict) == hung


@settings(deadline=None)
@given(worlds())
def test_one_round_of_probes_is_never_enough(world):
    world.run_out()
    assert judge({}, probe_at_rest(world)) is None


ALL_REDUCE = CommOp("all_reduce", (0, 1, 2), "world", 1, over_sockets=True)
RECV = CommOp("recv", (0, 1), over_sockets=True)


def waiting(rank, *waits, **more):
    begun = {each.channel: each.number for each in waits if each.number}
    fields = {"phase": Phase.WAITING, "begun": begun, "where": "line 3", "traffic": 0, **more}
    return RankState(rank, waits=waits, **fields)


def verdict_on(*states):
    by_rank = {state.rank: state for state in states}
    verdict = judge(by_rank, by_rank)
    return verdict and describe_verdict(verdict)


def test_the_verdict_names_the_ranks_the_operation_and_the_lines():
    raised = RankState(1, Phase.RAISED, error="ZeroDivisionError", where="line 2")
    assert verdict_on(waiting(0, ALL_REDUCE), raised, waiting(2, ALL_REDUCE)) == (
        "Ranks 0,2 wait in all_reduce (line 3), which rank 1 will never join: "
        "it raised ZeroDivisionError (line 2)."
    )


def test_a_third_rank_that_computes_does_not_delay_the_verdict():
    assert verdict_on(waiting(0, ALL_REDUCE), RankState(1, Phase.ENDED), RankState(2))


def test_a_thread_that_outlives_the_cell_may_still_join():
    ended = RankState(1, Phase.ENDED, threads=("saver",), traffic=0)
    assert not verdict_on(waiting(0, ALL_REDUCE), ended, waiting(2, ALL_REDUCE))


def test_a_receive_is_not_stuck_while_an_open_send_is_on_its_way():
    assert not verdict_on(waiting(0, RECV), RankState(1, Phase.ENDED, traffic=None))
    assert verdict_on(waiting(0, RECV), RankState(1, Phase.ENDED, traffic=0))


def test_a_rank_that_may_be_computing_breaks_a_cycle():
    first, second = (CommOp("all_reduce", (0, 1), name, 1) for name in "ab")
    assert verdict_on(waiting(0, first), waiting(1, second))
    assert not verdict_on(waiting(0, first), waiting(1, second, phase=Phase.RUNNING))


def test_a_collective_left_over_at_the_end_gets_a_verdict_unless_threads_will_finish_it():
    def left_over(operation):
        began = RankState(0, Phase.ENDED, latest=(operation,), begun={"world": 1})
        return verdict_on(began, *(RankState(r, Phase.ENDED, threads=("saver",)) for r in (1, 2)))

    assert "Rank 0 began all_reduce" in left_over(ALL_REDUCE)
    assert not left_over(replace(ALL_REDUCE, background=True))


def test_a_collective_left_over_is_found_while_other_threads_keep_the_ranks_busy():
    def states(count):
        began = RankState(0, Phase.ENDED, latest=(ALL_REDUCE,), begun={"world": 1, "logs": count})
        return {0: began, **{r: RankState(r, Phase.ENDED, begun={"logs": count}) for r in (1, 2)}}

    assert judge(states(5), states(6))


def test_waits_on_a_slow_rank_say_who_for_whom_and_how_long():
    states = {0: waiting(0, ALL_REDUCE), 1: RankState(1, where="line 2"), 2: waiting(2, ALL_REDUCE)}
    line = LiveLine(0)
    assert line.update(states, 0.2) == ""
    assert line.update(states, 12.4) == (
        "Ranks 0,2 have waited 12 s in all_reduce (line 3) for rank 1 (line 2). "
        "No verdict: rank 1 is still running."
    )


def test_an_overflow_is_put_down_to_the_open_collective_whose_sizes_differ():
    def state(rank, size):
        bucket = CommOp("all_reduce", (0, 1), "world", 1, "float32[9]")
        both = (bucket, replace(bucket, number=2, tensors=f"float32[{size}]"))
        return RankState(rank, phase=Phase.WAITING, waits=both, latest=both, overflowed=not rank)

    states = {0: state(0, 4), 1: state(1, 40)}
    said = describe_verdict(judge(states, states))
    assert "Rank 0 passed float32[4] to all_reduce.\nRank 1 passed float32[40] to" in said
