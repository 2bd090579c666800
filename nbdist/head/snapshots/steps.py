"""The steps that snapshots and saves share, before and after the ranks' own work."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from nbdist.errors import ClusterError
from nbdist.head import cell, mending
from nbdist.head.head import Head
from nbdist.head.lineage import Lineage
from nbdist.head.operation import Operation
from nbdist.head.recovery import advice, deaths, heal, stopping
from nbdist.head.waiting import T, first_error
from nbdist.protocol.recovery import GroupPlan
from nbdist.protocol.rpc import Call, bind
from nbdist.rank.api import on_rank


async def before_capture(head: Head, operation: Operation) -> None:
    """A DDP model is kept with the buckets that its next step will have."""
    namespace = on_rank.recovery.namespace
    found = await cell.call_all(head, operation, bind(namespace.unsettled_ddp_models))
    holders = Counter(model for each in found.values() for model in each.items())
    if agreed := sorted(model for model, count in holders.items() if count == len(model[1])):
        await cell.call_all(head, operation, bind(namespace.settle_ddp_models, agreed))


async def before_restore(head: Head, operation: Operation) -> str:
    """Replace dead ranks, and end the calls that might write into what is restored."""
    await mending.make_ready(head, operation)
    dead = deaths.describe([rank for rank in head.ranks.all if not rank.alive])
    if not dead:
        asked = head.ranks.call(head.ranks.all, on_rank.recovery.namespace.has_open_calls)
        if not any((await stopping.values_of(head, operation, asked)).values()):
            return ""
    with operation.undoing():
        healed = await heal.heal(head, operation)
    return "\n".join([dead or "The sends and receives that were open are cancelled.", healed])


async def provide_groups(
    head: Head, operation: Operation, plans: Mapping[int, Sequence[GroupPlan]]
) -> None:
    """Make those that any member lacks, under their old names where no other group has these."""
    wanted = {(plan.name, plan.members): plan for each in plans.values() for plan in each}
    if not wanted:
        return
    found = await commit(head, operation, bind(on_rank.image.groups.look_for, [*wanted.values()]))
    missing = {plan for each in found.values() for plan in each.missing}
    if not missing:
        return
    taken = {name for each in found.values() for name in each.names}
    numbered = [
        int(plan.name) + 1 for plan in missing if plan.name.isdigit() and len(plan.name) < 9
    ]
    unused = itertools.count(max(*(each.count for each in found.values()), *numbered, 1))
    ordered = sorted(missing, key=lambda plan: (not plan.default, plan))
    renamed = [(plan, str(next(unused)) if plan.name in taken else plan.name) for plan in ordered]
    head.generation += 1
    making = bind(on_rank.image.groups.make, renamed, next(unused), head.generation)
    await cell.call_all(head, operation, making)


async def commit(head: Head, operation: Operation, call: Call[T]) -> dict[int, T]:
    """A step without collectives, which no interrupt cuts, so that all ranks take it."""
    answers = head.ranks.send(head.ranks.all, call)
    await stopping.see_through(head, operation, answers, is_slow=True)
    if dead := [rank for rank in answers if not rank.alive]:
        raise ClusterError(deaths.describe(dead))
    if error := first_error(answers):
        raise error
    return {rank.number: answer.result() for rank, answer in answers.items()}


async def after_restore(head: Head, operation: Operation, cells: int, whole: bool) -> None:
    """`cells` had run when the variables were kept. `whole` says that all have come back."""
    head.cells = max(head.cells, cells)  # so that no new cell gets the name of one that came back
    if whole and not await _has_gaps(head, operation):
        head.lineage = Lineage()
        for rank in head.ranks.all:
            rank.replaced = rank.fresh = False
    head.lineage.marked = []
    await advice.after_cell(head)


async def _has_gaps(head: Head, operation: Operation) -> bool:
    """Whether a replaced rank lacks what all others have, or what the snapshot has for it."""
    snapshot, ranks = head.backups.snapshot, head.ranks.all
    emptied = [r for r in ranks if r.replaced and not (snapshot and r.slot in snapshot.filled)]
    if not emptied:
        return False
    names = await commit(head, operation, bind(on_rank.recovery.namespace.names))
    others = [names[rank.number] for rank in ranks if not rank.replaced]
    common = frozenset.intersection(*others) if others else frozenset()
    kept = snapshot.parts if snapshot and snapshot.fits(ranks) else {}
    return any(
        common.union(kept[rank.number].names if kept else ()) - names[rank.number]
        for rank in emptied
    )
