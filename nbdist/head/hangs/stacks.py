"""Asks the ranks where they are."""

from collections.abc import Sequence

from nbdist.head.hangs import messages
from nbdist.head.head import Head
from nbdist.head.ranks import Rank
from nbdist.head.waiting import outcomes_of, wait_for_ranks
from nbdist.rank.api import on_rank
from nbdist.text.ranges import label


async def of_all(head: Head) -> str:
    """A request from the kernel, answered during a cell too."""
    if release := head.vigil.release:
        return release.describe()
    head.require_no_fault()
    ranks = head.ranks.all
    lines = [await gather(head, [rank for rank in ranks if rank.in_reach], 2.0)]
    silent = [rank.number for rank in ranks if rank.alive and not rank.in_reach]
    dead = [rank.number for rank in ranks if not rank.alive]
    lines += [f"{label(silent)} on a silent node"] * bool(silent)
    lines += [f"{label(dead)} dead"] * bool(dead)
    return "\n".join(filter(None, lines))


async def gather(head: Head, ranks: Sequence[Rank], seconds: float) -> str:
    asked = head.ranks.ask(ranks, on_rank.hangs.stacks.of_threads)
    await wait_for_ranks(asked, seconds, None)
    answered = outcomes_of(asked)
    return messages.describe_stacks({rank.number: answered.get(rank) for rank in ranks})
