"""Membership, over every order of arrivals, deaths, resizes and passing time."""

from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from nbdist.head.nodes.membership import Membership, Stage

NAMES = st.sampled_from("abcdefgh")
SIZES = st.tuples(st.integers(1, 3), st.integers(0, 3)).map(lambda two: (two[0], sum(two)))


class Life(RuleBasedStateMachine):
    """Keeps its own plain account of who is there and since when there have been enough."""

    @initialize(size=SIZES, last_call=st.sampled_from([0, 5, 30]))
    def begin(self, size, last_call):
        self.least, self.most = size
        self.state = Membership(*size, last_call)
        self.now, self.there, self.dead = 0, [], set()
        self.enough_since, self.started = None, False

    def step(self, state):
        before, self.state = self.state, state
        if self.started:
            assert state.members == tuple(n for n in before.members if n in self.there)
            return
        if len(self.there) < self.least:
            self.enough_since = None
            return
        self.enough_since = self.now if self.enough_since is None else self.enough_since
        over = self.now - self.enough_since >= state.last_call
        if over or len(self.there) == self.most:
            self.started = True
            assert state.members == tuple(self.there)

    @rule(node=NAMES)
    def arrive(self, node):
        if node not in (*self.there, *self.dead) and len(self.there) < self.most:
            self.there.append(node)
            self.step(self.state.arrive(node, self.now))
        else:
            assert self.state.arrive(node, self.now) == self.state

    @rule(node=NAMES)
    def die(self, node):
        if node in self.there:
            self.there.remove(node)
            self.dead.add(node)
        self.step(self.state.lose(node, self.now))

    @rule(seconds=st.integers(0, 20))
    def wait(self, seconds):
        self.now += seconds
        self.step(self.state.tick(self.now))

    @precondition(lambda self: self.started)
    @rule()
    def resize(self):
        before, self.state = self.state, self.state.resize()
        enough = len(self.there) >= self.least
        assert self.state.members == (tuple(self.there) if enough else before.members)

    @invariant()
    def it_starts_exactly_when_it_should(self):
        assert self.state.started == self.started

    @invariant()
    def it_knows_who_is_there_in_the_order_that_they_came(self):
        assert list(self.state.present) == self.there

    @invariant()
    def it_runs_exactly_while_it_has_enough_members(self):
        enough = self.least <= len(self.state.members) <= self.most
        assert (self.state.phase is Stage.RUNNING) == enough


TestLife = Life.TestCase


@given(st.permutations("abc"))
def test_the_last_call_ends_early_when_all_have_come(order):
    state = Membership(1, 3, 30)
    for node in order:
        assert not state.started
        state = state.arrive(node, 0)
    assert state.members == tuple(order)
