"""Decides whether ranks are hung. Pure: no clock, no process.

The evidence is two rounds of probes, the second begun after the first has ended. A rank whose
state is the same in both held that state at the moment between them, so those ranks form a
consistent picture. Every other rank counts as running, and a running rank may yet do anything.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from nbdist.head.hangs import gpu_queues
from nbdist.head.hangs.gpu_queues import Jammed, States, differs, is_absent
from nbdist.protocol.hang_state import CommOp, Launch, Phase, RankState

FINISHED = (Phase.ENDED, Phase.RAISED, Phase.EXCLUDED)


@dataclass(frozen=True)
class Stuck:
    """An operation that can never finish on this rank, and the ranks that are the reason."""

    rank: int
    operation: CommOp
    culprits: tuple[int, ...]
    launch: Launch | None = None  # if it is the GPU that waits


@dataclass(frozen=True)
class Verdict:
    stuck: tuple[Stuck, ...]
    states: States


def judge(before: States, after: States) -> Verdict | None:
    """Return a verdict only if no course of events lets the cell end well."""
    states = _steady(before, after)
    if any(state.overflowed for state in after.values()):
        return Verdict((), after)  # that rank's connections are dead
    inert, jammed = _inert(states)
    stuck = [
        found
        for state in states.values()
        if (
            found := _stuck_on_gpu(state, states, inert, jammed)
            or _stuck(state, states, inert)
            or _doomed(state, states)
        )
    ]
    if stuck:
        return Verdict(tuple(stuck), states)
    if before.keys() == after.keys() and all(
        state.phase in FINISHED for state in (*before.values(), *after.values())
    ):
        stuck = [found for state in after.values() if (found := _abandoned(state, after, states))]
    return Verdict(tuple(stuck), after) if stuck else None


def waits_of(state: RankState) -> tuple[tuple[CommOp, ...], Launch | None]:
    """What a rank waits for, hung or not. A rank that has ended the cell waits for its GPU."""
    if state.waits:
        return state.waits, None
    if state.held_by or state.phase in FINISHED:
        for launch in state.queue:
            if launch.started and (launch.number in state.held_by or not launch.may_stay_open):
                return launch.operations, launch
    return (), None


def awaited(rank: int, operations: Iterable[CommOp], states: States) -> tuple[int, ...]:
    """The ranks that a rank waits for in these operations, hung or not."""
    peers: set[int] = set()
    for operation in operations:
        if operation.number is None:
            peers.update(operation.members)
        else:
            peers.update(_absent(operation, states))
            peers.update(r for r in _present(operation, states) if _lags(states[r], operation))
    return tuple(sorted(peers - {rank}))


def _lags(state: RankState, operation: CommOp) -> bool:
    """Whether a rank's GPU has yet to reach this operation."""
    waiting = (each for launch in state.queue if not launch.started for each in launch.operations)
    return any(each.channel == operation.channel for each in waiting)


def _steady(before: States, after: States) -> dict[int, RankState]:
    states = {}
    for rank, state in after.items():
        earlier = before.get(rank)
        if earlier == state:
            states[rank] = state
        elif earlier and replace(earlier, traffic=state.traffic) == state:
            states[rank] = replace(state, traffic=None)
        else:  # its GPU may stand still all the same
            queue = tuple(each for each in state.queue if earlier and each in earlier.queue)
            states[rank] = RankState(
                rank, queue=queue, where=state.where, pending_error=state.pending_error
            )
    return states


def _is_done(state: RankState) -> bool:
    # After an error the cell has failed whatever the rank's other threads go on to do.
    return state.phase is Phase.RAISED or (state.phase in FINISHED and not state.threads)


def _inert(states: States) -> tuple[set[int], Jammed]:
    """The largest set of ranks that will never begin anything, given that the others won't."""
    waiting = {
        rank for rank, state in states.items() if state.phase is Phase.WAITING and not state.threads
    }
    done = {rank for rank, state in states.items() if _is_done(state)}
    while True:
        inert = waiting | done
        jammed = gpu_queues.jammed(states, inert)
        free = {
            rank
            for rank in waiting
            if not _is_held(states[rank], jammed) and not _stuck(states[rank], states, inert)
        }
        if not free:
            return inert, jammed
        waiting -= free


def _is_held(state: RankState, jammed: Jammed) -> bool:
    return any((state.rank, number) in jammed for number in state.held_by)


def _stuck_on_gpu(
    state: RankState, states: States, inert: Collection[int], jammed: Jammed
) -> Stuck | None:
    """The first kernel that will never finish, unless the cell can end well with all such open."""
    own = [each for each in state.queue if (state.rank, each.number) in jammed]
    matters = _is_held(state, jammed) or not all(each.may_stay_open for each in own)
    for launch in own:
        if found := gpu_queues.unmatched(state.rank, launch, states, inert, jammed):
            operation, culprits = found
            if matters or differs(state.rank, operation, states[culprits[0]]):
                gone = tuple(r for r in _absent(operation, states) if _is_done(states[r]))
                return Stuck(state.rank, operation, gone or culprits, launch)
    return None


def _stuck(state: RankState, states: States, inert: Collection[int]) -> Stuck | None:
    if state.phase is not Phase.WAITING or not state.waits:
        return None
    reasons = [_culprits(state, operation, states, inert) for operation in state.waits]
    for operation, culprits in zip(state.waits, reasons, strict=True):
        if culprits and (all(reasons) or operation.binding):
            return Stuck(state.rank, operation, culprits)
    return None


def _doomed(state: RankState, states: States) -> Stuck | None:
    """Of several waits, one that fails the cell even if another lets the rank go on."""
    for operation in state.waits if state.phase is Phase.WAITING else ():
        gone = tuple(rank for rank in _absent(operation, states) if _is_done(states[rank]))
        if gone and not operation.background:
            return Stuck(state.rank, operation, gone)
    return None


def _culprits(
    state: RankState, operation: CommOp, states: States, inert: Collection[int]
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
    if found := _clashing(state, operation, states) or never:
        return tuple(found)
    # Whatever was posted: if no member will act again and no byte moves, nothing will arrive.
    if operation.over_sockets and all(
        rank in inert and states[rank].traffic is not None for rank in operation.members
    ):
        others = [rank for rank in operation.members if rank != state.rank]
        return tuple(absent or others or operation.members)
    return ()


def _absent(operation: CommOp, states: States) -> list[int]:
    return [rank for rank in _present(operation, states) if is_absent(states[rank], operation)]


def _clashing(state: RankState, operation: CommOp, states: States) -> list[int]:
    return [r for r in _present(operation, states) if differs(state.rank, operation, states[r])]


def _present(operation: CommOp, states: States) -> Iterable[int]:
    return (rank for rank in operation.members if rank in states)


def _abandoned(state: RankState, states: States, steady: States) -> Stuck | None:
    """A collective left over when the cell has ended. It would pair with one of the next cell."""
    awaited = (each for each in state.queue if each.started and not each.may_stay_open)
    left: list[tuple[CommOp, Launch | None]] = [(o, k) for k in awaited for o in k.operations]
    for operation, launch in [*left, *((each, None) for each in state.latest)]:
        absent = [
            rank
            for rank in _absent(operation, states)
            if not operation.background or _is_done(steady[rank])
        ]
        if culprits := absent or _clashing(state, operation, states):
            return Stuck(state.rank, operation, tuple(culprits), launch)
    return None
