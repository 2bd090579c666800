"""Decides which ranks' modules are replicas, where no wrapper of torch says so. Pure.

Equal before the cell is the evidence. But shards and stages that were built with one seed are
equal too, until they train. So it does not count against gradients that differ.
"""

from collections.abc import Mapping, Sequence
from itertools import permutations

from nbdist.head.hangs.messages import fold
from nbdist.protocol.replicas import History, Mark, Members

_MOST_VIEWS = 32  # the work grows with the square


def unsteady_names(aliases: Mapping[int, Sequence[Sequence[str]]]) -> set[str]:
    """Variables by which different ranks would name different models, or not all would name one.

    Ranks that stop in different turns of `for model in models` each have another `model`.
    """
    distinct = {frozenset(map(frozenset, each)) for each in aliases.values()}
    views = [{name: same for same in view for name in same} for view in distinct]
    return {
        name
        for here, there in permutations(views[:_MOST_VIEWS], 2)
        for name, same in here.items()
        if name.isidentifier()
        and (same - there.get(name, frozenset())) & there.keys()
        and (name not in there or (there[name] - same) & here.keys())
    }


def of(model: str, histories: Mapping[int, Mapping[str, History]]) -> dict[int, History]:
    return {rank: each[model] for rank, each in sorted(histories.items()) if model in each}


def kin(histories: Mapping[int, History]) -> dict[int, Members]:
    """For one model: each rank's replicas, itself included."""
    found: dict[int, Members] = {rank: (rank,) for rank in histories}
    for ranks in fold((rank, _origin(rank, each)) for rank, each in histories.items()).values():
        for members in _split({rank: histories[rank] for rank in ranks}):
            found.update(dict.fromkeys(members, tuple(sorted(members))))
    return found


def _origin(rank: int, history: History) -> object:
    if history.before:
        return "before", history.before.sample
    if history.first_step is not None and history.gradients is not None:  # built in this cell
        return "after a step", history.first_step, history.gradients
    return rank


def _split(alike: Mapping[int, History]) -> list[list[int]]:
    """The replicas among ranks that began alike."""
    before = next(iter(alike.values())).before
    if before is None:
        return [list(alike)]
    by_gradients = fold(
        (rank, each.gradients) for rank, each in alike.items() if each.gradients is not None
    )
    if before.trained:
        # Gradients that no step has used may not have been reduced yet.
        used = fold(
            (rank, each.gradients)
            for rank, each in alike.items()
            if each.steps_in_cell and each.gradients is not None
            if not (each.distrusted or each.uneven)
        )
        return [list(alike)] if len(used) < 2 else list(by_gradients.values())
    if len(by_gradients) > 1 or any(
        each.optimized and each.steps_in_cell for each in alike.values()
    ):
        return list(by_gradients.values())
    # Ranks that have each set other values, as from a checkpoint, have told us that they differ.
    all_apart = len({each.sample for each in alike.values()}) == len(alike)
    each_set_its_own = all_apart and not any(each.unchanged for each in alike.values())
    if before.varied and not each_set_its_own:
        return [list(alike)]
    return list(by_gradients.values())


def in_doubt(histories: Mapping[int, History]) -> list[int]:
    """Ranks that were equal and are so no more, with too little evidence either way."""
    members = kin(histories)
    marked = ((rank, each.before) for rank, each in histories.items())
    return [
        rank
        for before, ranks in fold(marked).items()
        if before
        and len({members[rank] for rank in ranks}) > 1
        and len({histories[rank].sample for rank in ranks}) > 1
        and (before.trained or any(histories[rank].gradients is None for rank in ranks))
        for rank in ranks
    ]


def heirs(dead: Mark, histories: Mapping[int, History]) -> Members:
    """The survivors whose model is a replica of a dead rank's."""
    members = kin(histories)
    alike = [
        r for r, each in histories.items() if each.before and each.before.sample == dead.sample
    ]
    if all(histories[rank].unchanged for rank in alike):
        return tuple(alike)
    if len({members[rank] for rank in alike}) == 1 and (dead.trained or len(alike) > 1):
        return tuple(alike)
    return ()
