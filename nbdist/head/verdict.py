"""Decides whether ranks are hung. Pure: no clock, no process.

The evidence is two rounds of probes, the second begun after the first has ended. A rank whose
state is the same in both held that state at the moment between them, so those ranks form a
consistent picture. Every other rank counts as running, and a running rank may yet do anything.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from nbdist.waits import Exchange, Phase, RankState

States = Mapping[int, RankState]

FINISHED = (Phase.ENDED, Phase.RAISED, Phase.EXCLUDED)
BLOCKED = (Phase.WAITING, Phase.STALLED)


@dataclass(frozen=True)
class Stuck:
    """An operation that can never finish on this rank, and the ranks that are the reason."""

    rank: int
    operation: Exchange
    culprits: tuple[int, ...]


@dataclass(frozen=True)
class Verdict:
    stuck: tuple[Stuck, ...]
    states: States


def judge(before: States, after: States) -> Verdict | None:
    """Return a verdict only if no course of events lets the cell end well."""
    states = _steady(before, after)
    if any(state.overflowed for state in after.values()):
        return Verdict((), after)  # that rank's connections are dead
    inert = _inert(states)
    stuck = [
        found
        for state in states.values()
        if (found := _stuck(state, states, inert) or _doomed(state, states))
    ]
    if stuck:
        return Verdict(tuple(stuck), states)
    if before.keys() == after.keys() and all(
        state.phase in FINISHED for state in (*before.values(), *after.values())
    ):
        stuck = [found for state in after.values() if (found := _abandoned(state, after, states))]
    return Verdict(tuple(stuck), after) if stuck else None


def awaited(state: RankState, states: States) -> tuple[int, ...]:
    """The ranks that a waiting rank waits for, hung or not."""
    peers: set[int] = set()
    for operation in state.waits:
        if operation.number is None:
            peers.update(operation.members)
        else:
            peers.update(_absent(operation, states))
    return tuple(sorted(peers - {state.rank}))


def rival(operation: Exchange, state: RankState) -> Exchange | None:
    """What another rank began in this operation's place."""
    for other in state.latest:
        if (other.channel, other.number) == (operation.channel, operation.number):
            return other
    return None


def _steady(before: States, after: States) -> dict[int, RankState]:
    states = {}
    for rank, state in after.items():
        earlier = before.get(rank)
        if earlier == state:
            states[rank] = state
        elif earlier and replace(earlier, traffic=state.traffic) == state:
            states[rank] = replace(state, traffic=None)
        else:
            states[rank] = RankState(rank, where=state.where)
    return states


def _is_done(state: RankState) -> bool:
    # After an error the cell has failed whatever the rank's other threads go on to do.
    return state.phase is Phase.RAISED or (state.phase in FINISHED and not state.threads)


def _inert(states: States) -> set[int]:
    """The largest set of ranks that will never begin anything, given that the others won't."""
    waiting = {
        rank for rank, state in states.items() if state.phase is Phase.WAITING and not state.threads
    }
    done = {rank for rank, state in states.items() if _is_done(state)}
    while True:
        inert = waiting | done
        free = {rank for rank in waiting if not _stuck(states[rank], states, inert)}
        if not free:
            return inert
        waiting -= free


def _stuck(state: RankState, states: States, inert: Collection[int]) -> Stuck | None:
    if state.phase not in BLOCKED or not state.waits:
        return None
    reasons = [_culprits(state, operation, states, inert) for operation in state.waits]
    for operation, culprits in zip(state.waits, reasons, strict=True):
        if culprits and (all(reasons) or operation.binding):
            return Stuck(state.rank, operation, culprits)
    return None


def _doomed(state: RankState, states: States) -> Stuck | None:
    """Of several waits, one that fails the cell even if another lets the rank go on."""
    for operation in state.waits if state.phase in BLOCKED else ():
        gone = tuple(rank for rank in _absent(operation, states) if _is_done(states[rank]))
        if gone and not operation.background:
            return Stuck(state.rank, operation, gone)
    return None


def _culprits(
    state: RankState, operation: Exchange, states: States, inert: Collection[int]
) -> tuple[int, ...]:
    absent = _absent(operation, states)
    # A rooted operation can finish here without a member, but then it is left over there.
    never = [
        rank
        for rank in absent
        if rank in inert and (operation.needs_every_member or _is_done(states[rank]))
    ]
    if done := [rank for rank in never if _is_done(states[rank])]:
        return tuple(done)
    if found := _clashing(operation, states) or never:
        return tuple(found)
    # Whatever was posted: if no member will act again and no byte moves, nothing will arrive.
    if operation.over_sockets and all(
        rank in inert and states[rank].traffic is not None for rank in operation.members
    ):
        others = [rank for rank in operation.members if rank != state.rank]
        return tuple(absent or others or operation.members)
    return ()


def _absent(operation: Exchange, states: States) -> list[int]:
    if operation.number is None:
        return []
    return [
        rank
        for rank in operation.members
        if rank in states and states[rank].begun.get(operation.channel, 0) < operation.number
    ]


def _clashing(operation: Exchange, states: States) -> list[int]:
    if operation.pairwise:
        return []
    rivals = ((rank, rival(operation, states[rank])) for rank in _present(operation, states))
    return [rank for rank, other in rivals if other and other.name != operation.name]


def _present(operation: Exchange, states: States) -> Iterable[int]:
    return (rank for rank in operation.members if rank in states)


def _abandoned(state: RankState, states: States, steady: States) -> Stuck | None:
    """A collective left over when the cell has ended. It would pair with one of the next cell."""
    for operation in state.latest:
        absent = [
            rank
            for rank in _absent(operation, states)
            if not operation.background or _is_done(steady[rank])
        ]
        if culprits := absent or _clashing(operation, states):
            return Stuck(state.rank, operation, tuple(culprits))
    return None
