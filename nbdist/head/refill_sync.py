"""The commands that copy variables between ranks after a failure: refill and sync."""

from collections.abc import Sequence

from nbdist.errors import OptionError
from nbdist.head import cell
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery import heal
from nbdist.options.cell import CellOptions, check_ranks
from nbdist.protocol.rpc import bind
from nbdist.protocol.run import RunRequest
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks


async def refill(
    head: Head,
    operation: Operation,
    names: Sequence[str],
    source: int | None,
    targets: Sequence[int] | None,
) -> str:
    ranks = head.ranks.all
    check_ranks(tuple(targets or ()), len(ranks), "--into")
    check_ranks(() if source is None else (source,), len(ranks), "--rank")
    targets = targets or [rank.number for rank in ranks if rank.replaced]
    if not targets:
        raise OptionError("No rank is empty.\nName the ranks to copy into with --into.")
    if source is None:
        others = (rank for rank in ranks if not rank.replaced)
        source = next((rank.number for rank in others if rank.number not in targets), None)
    if source is None or source in targets:
        raise OptionError(
            f"There is no rank to copy from: {name_ranks(targets)} would be overwritten.\n"
            "Choose the source with --rank, and other ranks with --into."
        )
    request = RunRequest(call=bind(on_rank.recovery.refill.refill, names, source, targets))
    outcomes = await cell.run(head, operation, request, CellOptions(ranks=(source, *targets)))
    if not names:
        for number in targets:
            ranks[number].replaced = False
    copied, refused = outcomes[source].value
    lines = [
        f"Copied from rank {source} into {name_ranks(targets)}: {', '.join(copied) or 'nothing'}.",
        *(f"Not copied: {name} ({reason})." for name, reason in refused.items()),
        f"Whatever depends on the rank, such as a shard of the data, is now rank {source}'s.",
        await heal.settle(head, operation, mid_step=False, newcomers=True),
    ]
    return "\n".join(filter(None, lines))


async def sync(head: Head, operation: Operation, names: Sequence[str], source: int) -> str:
    check_ranks((source,), len(head.ranks.all), "--rank")
    request = RunRequest(call=bind(on_rank.recovery.sync.sync, names, source))
    await cell.run(head, operation, request, CellOptions())
    return f"The replicas now equal rank {source}'s: {', '.join(names)}."
