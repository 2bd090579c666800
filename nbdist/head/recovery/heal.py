"""A heal from its beginning to its report."""

from collections.abc import Mapping

from nbdist.errors import Failure
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery import advice, deaths, groups, messages, outages, settling, stopping
from nbdist.head.state import log
from nbdist.protocol.recovery import Rescued, StepFate
from nbdist.rank.api import on_rank


async def heal_on_demand(head: Head, operation: Operation) -> str:
    async with outages.healing(head, operation) as failures:
        dead = deaths.describe([rank for rank in head.ranks.all if not rank.alive])
        return "\n".join(filter(None, [dead, await heal(head, operation, failures)]))


async def heal(
    head: Head, operation: Operation, failures: Mapping[int, Failure] | None = None
) -> str:
    """Replace dead ranks and give every group new connections. Says what the user is left with.

    `failures` are those of the cell that has led to this.
    """
    log.info("Healing")
    before, failures = [rank for rank in head.ranks.all if not rank.fresh], failures or {}
    await stopping.halt_gpus(head, before)
    rescued: dict[int, Rescued] = {}
    stale, released = await groups.renew(head, operation, rescued)
    head.ranks.call(head.ranks.all, on_rank.recovery.heal.drop_handles)
    rescued = await _restore(head, operation, rescued)

    survivors = [rank.number for rank in head.ranks.all if rank in before]
    suspects = {r: each.suspect for r, each in released.items() if each.suspect and r in survivors}
    damage = [messages.describe_suspects(suspects)]
    if late := [rank for rank, each in released.items() if each.aborting]:
        damage.append(messages.describe_late_aborts(late))

    new = [rank.number for rank in head.ranks.all if rank not in before]
    distrusted = [rank for rank, each in suspects.items() if each.step is not StepFate.NONE_RAN]
    settled = await settling.after_failure(
        head, operation, healed=True, newcomers=bool(new), suspects=suspects.keys()
    )
    refill = await advice.on_refill(head, operation, new, rescued)
    drift = await advice.on_drift(head, operation, {*distrusted, *settled.cut}, failures=failures)
    intact = settled.intact and not (suspects or late or drift)
    report = messages.describe_heal(new, survivors, stale, rescued, intact)
    lost_gpus = messages.describe_lost_gpus(rescued, failures)
    aftermath = operation.aftermath(report, refill, *damage, settled.text, drift)
    return "\n".join(filter(None, [lost_gpus, aftermath or messages.describe_replaced(new)]))


async def _restore(
    head: Head, operation: Operation, rescued: Mapping[int, Rescued]
) -> dict[int, Rescued]:
    """Load what was saved into the ranks that have taken these numbers. Gives what they have."""
    files = {number: each.file for number, each in rescued.items() if each.file}
    ranks = [head.ranks.all[number] for number in files]
    answers = head.ranks.call(ranks, on_rank.recovery.refill.load_rescued, files)
    loaded = await stopping.values_of(head, operation, answers)
    return {
        number: each if number in loaded else Rescued(each.error, lost=(*each.kept, *each.lost))
        for number, each in rescued.items()
    }
