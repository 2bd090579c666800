"""Verdicts on NCCL against the true outcome: in a model of the GPUs, and on NCCL itself."""

from random import Random

import pytest
from gpu_programs import GROUPS, RANKS, World, code_of, random_programs
from hanging import CONNECT, assert_sums_are_right
from hypothesis import given, settings
from hypothesis import strategies as st

import nbdist
from nbdist.head.hangs.messages import describe_verdict
from nbdist.head.hangs.verdict import judge
from nbdist.protocol.hang_state import RankState

randoms = st.randoms(use_true_random=True)


@settings(max_examples=500)
@given(randoms, st.integers(0, 3), st.booleans(), st.booleans())
def test_a_verdict_at_any_moment_means_that_the_cell_could_never_end_well(
    random, faults, pairs_apart, buffered
):
    world, before = World(random_programs(random, faults), pairs_apart, buffered), {}
    for _ in range(40):
        after = {}
        for rank in random.sample(RANKS, len(RANKS)):  # each answers at its own moment, or never
            for _ in range(random.choice([0, 0, 0, 1, 4])):
                if moves := list(world.moves()):
                    world.move(*random.choice(moves))
            after[rank] = world.probe(rank) if random.random() < 0.9 else RankState(rank)
        if verdict := judge(before, after):
            assert faults and "never" in describe_verdict(verdict)
            # Transfers of different sizes are refused even if nothing waits for them.
            assert world.hangs() or world.has_raised()
            return
        before = after


@settings(max_examples=1000)
@given(randoms, st.integers(0, 3), st.booleans())
def test_every_hang_gets_a_verdict_once_the_ranks_stand_still(random, faults, pairs_apart):
    world = World(random_programs(random, faults), pairs_apart)
    hangs = world.hangs()
    states = {rank: world.probe(rank) for rank in RANKS}
    if hangs or not world.has_raised():
        assert bool(judge(states, states)) == hangs


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
def test_on_nccl_a_program_gets_a_verdict_exactly_if_it_hangs(nccl, seed):
    made = "; ".join(f"{name} = dist.new_group({list(ranks)})" for name, ranks in GROUPS.items())
    nccl.run(f"{CONNECT}{made}\nis_old = world._get_backend(device).name() == 'nccl'")
    apart, random, outcomes = nccl.pull("is_old", rank=0), Random(seed), []
    while outcomes.count(True) < 6 or outcomes.count(False) < 6:
        programs = random_programs(random, random.randint(1, 2))
        world = World(programs, apart)
        hangs = world.hangs()
        is_clear = hangs == World(programs, apart, buffered=True).hangs() and not world.has_raised()
        if not is_clear or outcomes.count(hangs) == 6:
            continue
        if not outcomes or outcomes[-1]:
            nccl.run(f"connect({', '.join(GROUPS)})")
        outcomes.append(hangs)
        try:
            nccl.run(code := code_of(programs), timeout=60)
            assert not hangs, code
        except nbdist.RankError as error:
            assert hangs and "will never" in str(error), f"{code}\n{error}"
    assert_sums_are_right(nccl)
