"""The commands that copy variables between ranks after a failure: refill and sync.

Each first asks the ranks what they hold, and changes nothing until its whole plan is safe.
"""

from collections.abc import Iterable, Mapping, Sequence

from nbdist.errors import OptionError, RankError
from nbdist.head import cell, mending
from nbdist.head.hangs.messages import fold
from nbdist.head.head import Head
from nbdist.head.lineage import Legacy
from nbdist.head.operation import Operation
from nbdist.head.recovery import advice, kinship, settling, sync_plan
from nbdist.head.recovery.drift import listed
from nbdist.head.recovery.refill_plan import Planner, RefillPlan, Wish
from nbdist.options.cell import check_ranks
from nbdist.protocol.replicas import PICKLED, Delivery
from nbdist.protocol.rpc import bind
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks
from nbdist.text.table import group_by


async def refill(
    head: Head,
    operation: Operation,
    names: Sequence[str],
    source: int | None,
    into: Sequence[int] | None,
    force: bool = False,
    dry_run: bool = False,
) -> str:
    await mending.make_ready(head, operation)
    ranks, legacies = head.ranks.all, head.lineage.legacies
    check_ranks(tuple(into or ()), len(ranks), "--into")
    check_ranks(() if source is None else (source,), len(ranks), "--rank")
    variables = await cell.call_all(head, operation, bind(on_rank.recovery.refill.inventory, names))
    targets = sorted(set(into or _emptied(head, source)))
    wish = Wish(names, source, bool(names or into), force)
    # Where nothing is overwritten, one replaced rank may give to another.
    spared = (rank for rank in ranks if rank.number not in targets or not wish.overwrite)
    donors = [rank.number for rank in sorted(spared, key=lambda rank: rank.replaced)]
    has_donor = len(ranks) > 1 and any(variables[r] or r not in targets for r in donors)
    if source in targets or not has_donor:
        raise OptionError(
            f"There is no rank to copy from: {name_ranks(targets)} would be overwritten.\n"
            "Choose the source with --rank, and other ranks with --into."
        )
    asked = donors if source is None else [source]
    for name in names:
        if not any(name in variables[rank] for rank in asked):
            others = ", and nor has any other to copy from" * (len(asked) > 1)
            raise RankError(f"Rank {asked[0]} has no variable {name}{others}.")

    planner = Planner(wish, variables, await advice.survey(head, operation), donors)
    plans = {n: planner.plan(n, legacies.get(ranks[n], Legacy())) for n in targets}
    if not force:
        await _spare_finite_values(head, operation, plans)
    if dry_run:
        return "\n".join(_describe_refill(plans, "Would copy", "Would overwrite"))
    operation.say(" ".join(_describe_overwritten(plans, "Overwriting")))
    if deliveries := _deliveries(plans):
        await cell.call_all(head, operation, bind(on_rank.recovery.refill.refill, deliveries))
    for rank in (ranks[number] for number in targets):
        if rank.replaced or rank in legacies:
            legacy = legacies.setdefault(rank, Legacy())
            legacy.by_name = bool(names) and (rank.replaced or legacy.by_name)
            rank.replaced = False
    lines = list(_describe_refill(plans, "Copied", "Overwritten"))
    if deliveries:
        lines.append((await settling.after_failure(head, operation, newcomers=True)).text)
    return "\n".join(filter(None, [*lines, await advice.on_drift(head, operation)]))


def _emptied(head: Head, source: int | None) -> list[int]:
    """The ranks that still wait for their variables, or else all that were ever replaced."""
    legacies = head.lineage.legacies
    ever = [rank for rank in head.ranks.all if rank.replaced or rank in legacies]
    waiting = [rank for rank in ever if rank.replaced or legacies[rank].by_name]
    if not ever:
        raise OptionError("No rank is empty.\nName the ranks to copy into with --into.")
    numbers = [rank.number for rank in waiting or ever]
    return [number for number in numbers if number != source] or numbers


async def _spare_finite_values(
    head: Head, operation: Operation, plans: Mapping[int, RefillPlan]
) -> None:
    if names := sorted({name for plan in plans.values() for name in plan.overwritten}):
        counts = await cell.call_all(
            head, operation, bind(on_rank.recovery.sync.count_nonfinite, names)
        )
        for target, plan in plans.items():
            for name in plan.overwritten:
                if counts[plan.sources[name]][name] > counts[target][name]:
                    raise sync_plan.refuse_nonfinite(name, plan.sources[name], target)


def _deliveries(plans: Mapping[int, RefillPlan]) -> list[Delivery]:
    parcels = (
        (target, (source, tuple(names)))
        for target, plan in plans.items()
        for source, names in group_by(plan.sources, plan.sources.__getitem__).items()
    )
    return [Delivery(source, tuple(to), names) for (source, names), to in fold(parcels).items()]


def _describe_refill(
    plans: Mapping[int, RefillPlan], copied: str, overwritten: str
) -> Iterable[str]:
    deliveries = _deliveries(plans)
    for source, targets, names in deliveries:
        yield f"{copied} from rank {source} into {name_ranks(targets)}: {', '.join(names)}."
    if idle := [target for target, plan in plans.items() if not plan.sources]:
        yield f"{copied} into {name_ranks(idle)}: nothing."
    yield from _describe_overwritten(plans, overwritten)
    for kept, ranks in fold((r, tuple(p.kept)) for r, p in plans.items() if p.kept).items():
        yield f"Left as they are on {name_ranks(ranks)}: {listed(kept)}. Name one to overwrite it."
    refusals = ((rank, each) for rank, plan in plans.items() for each in plan.refused.items())
    for (name, reason), ranks in fold(refusals).items():
        where = f" into {name_ranks(ranks)}" * (len(ranks) < len(plans))
        yield f"Not copied{where}: {name} ({reason})."
    for doubtful in dict.fromkeys(tuple(plan.doubtful) for plan in plans.values() if plan.doubtful):
        yield (
            f"Not known to be a replica, and taken only because of --rank: {listed(doubtful)}. "
            "A shard or a stage must be built again instead."
        )
    if sources := {each.source for each in deliveries}:
        yield (
            "Whatever else depends on the rank, such as a shard of the data, arrives as it is on "
            f"{name_ranks(sources)}."
        )


def _describe_overwritten(plans: Mapping[int, RefillPlan], verb: str) -> Iterable[str]:
    pairs = ((rank, tuple(plan.overwritten)) for rank, plan in plans.items() if plan.overwritten)
    return (f"{verb} on {name_ranks(on)}: {', '.join(names)}." for names, on in fold(pairs).items())


async def sync(
    head: Head,
    operation: Operation,
    names: Sequence[str],
    source: int,
    into: Sequence[int] | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> str:
    await mending.make_ready(head, operation)
    check_ranks((source,), len(head.ranks.all), "--rank")
    check_ranks(tuple(into or ()), len(head.ranks.all), "--into")
    if into and source in into:
        raise OptionError(f"Rank {source} is the source.\nLeave it out of --into.")
    described = await cell.call_all(
        head, operation, bind(on_rank.recovery.sync.describe, names, source)
    )
    plans = sync_plan.plan(described, source, into, force)
    if any(plan.plain for plan in plans.values()):
        histories = await cell.call_all(head, operation, bind(on_rank.recovery.history.histories))
        for plan in plans.values():
            plan.plain = {
                model
                for model in plan.plain
                if not plan.changed
                <= set(kinship.kin(kinship.of(model, histories)).get(source, ()))
            }
    if dry_run:
        return "\n".join(_describe_sync(plans, source, "Would overwrite"))
    operation.say(next(iter(_describe_sync(plans, source, "Overwriting"))))
    routes = {name: plan.routes for name, plan in plans.items() if plan.routes}
    await cell.call_all(head, operation, bind(on_rank.recovery.sync.sync, routes, source))
    done = f"The replicas now equal rank {source}'s: {', '.join(names)}."
    lines = [done, *_describe_sync(plans, source, "Overwritten")]
    parts = (part for each in described[source].values() for part in each)
    if any(part.layout == PICKLED and part.members for part in parts):
        # A copy of a DDP model has a new reducer, which the source's must match.
        lines.append((await settling.after_failure(head, operation, newcomers=True)).text)
    return "\n".join(filter(None, lines))


def _describe_sync(
    plans: Mapping[str, sync_plan.SyncPlan], source: int, verb: str
) -> Iterable[str]:
    changing = (name for name, plan in plans.items() if plan.changed)
    by_ranks = group_by(changing, lambda name: name_ranks(plans[name].changed))
    for ranks, names in by_ranks.items():
        yield f"{verb} on {ranks}: {', '.join(names)}."
    if not by_ranks:
        yield f"{verb}: nothing but any buffers, as the rest equals rank {source}'s already."
    if unproven := [name for name, plan in plans.items() if plan.plain]:
        yield (
            f"Nothing shows that the ranks hold replicas of {listed(unproven)}. "
            "If each has its own shard or stage, a sync loses those."
        )
    for name, plan in plans.items():
        if plan.skipped and plan.routes:
            yield f"Left as each rank's own, in {name}: {listed(plan.skipped)}."
        if plan.lacking:
            yield f"Not on {name_ranks(plan.lacking)}, which a refill can give it to: {name}."
