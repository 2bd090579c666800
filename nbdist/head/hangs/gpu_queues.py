"""Which NCCL kernels can never finish. Pure.

The host runs ahead of its GPU, so every rank may have begun everything while the GPUs wait for each
other. A kernel is jammed if it is queued behind a jammed one, or if the GPU has reached it and a
peer's never will.
"""

from collections.abc import Collection, Mapping

from nbdist.protocol.hang_state import CommOp, Launch, RankState

States = Mapping[int, RankState]
Jammed = Collection[tuple[int, int]]  # each a rank, and the number of one of its launches


def jammed(states: States, inert: Collection[int]) -> set[tuple[int, int]]:
    """The largest such set, given that the inert ranks will launch nothing more."""
    launches = {(rank, each.number): each for rank in states for each in states[rank].queue}
    found = set(launches)
    while free := {
        (rank, number)
        for rank, number in found
        if not is_behind(rank, launches[rank, number], found)
        and not unmatched(rank, launches[rank, number], states, inert, found)
    }:
        found -= free
    return found


def can_advance(states: States) -> bool:
    """Whether some kernel would still finish if no rank launched another."""
    return len(jammed(states, states.keys())) < sum(len(each.queue) for each in states.values())


def is_behind(rank: int, launch: Launch, found: Jammed) -> bool:
    return any((rank, number) in found for number in launch.behind)


def unmatched(
    rank: int, launch: Launch, states: States, inert: Collection[int], found: Jammed
) -> tuple[CommOp, tuple[int, ...]] | None:
    """An operation of a running kernel, and the peers that will never do their part in it."""
    for operation in launch.operations if launch.started else ():
        peers = [states[each] for each in operation.members if each != rank and each in states]
        gone = [each for each in peers if each.rank in inert and is_absent(each, operation)]
        culprits = (
            gone
            or [each for each in peers if differs(rank, operation, each)]
            or [each for each in peers if _never_reaches(each, operation, found)]
        )
        if culprits:
            return operation, tuple(each.rank for each in culprits)
    return None


def is_absent(state: RankState, operation: CommOp) -> bool:
    return state.begun.get(operation.channel, 0) < (operation.number or 0)


def rival(operation: CommOp, state: RankState) -> CommOp | None:
    """What another rank began in this operation's place."""
    queued = (each for launch in state.queue for each in launch.operations)
    place = (operation.channel, operation.number)
    return next((o for o in (*queued, *state.latest) if (o.channel, o.number) == place), None)


def differs(rank: int, operation: CommOp, peer: RankState) -> bool:
    """Whether a peer began something in this operation's place that does not match it."""
    other = rival(operation, peer)
    if other is None or peer.rank == rank:
        return False
    if operation.splits and other.splits:
        me, it = operation.members.index(rank), operation.members.index(peer.rank)
        return any(operation.splits[side][it] != other.splits[1 - side][me] for side in (0, 1))
    same_kind = operation.pairwise or other.name == operation.name
    return not same_kind or (other.size, other.root) != (operation.size, operation.root)


def _never_reaches(state: RankState, operation: CommOp, found: Jammed) -> bool:
    """A rank tells only of its first launch on each channel, and the others come after that."""
    for launch in state.queue:
        numbers = [
            each.number or 0 for each in launch.operations if each.channel == operation.channel
        ]
        if operation.number in numbers:
            return is_behind(state.rank, launch, found)
        is_earlier = numbers and numbers[-1] < (operation.number or 0)
        if is_earlier and (state.rank, launch.number) in found:
            return True
    return False
