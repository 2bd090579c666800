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
    head.require_healthy()
    dead = [rank.number for rank in head.ranks.all if not rank.alive]
    text = await gather(head, [rank for rank in head.ranks.all if rank.alive], 2.0)
    return f"{text}\n{label(dead)} dead".strip() if dead else text


async def gather(head: Head, ranks: Sequence[Rank], seconds: float) -> str:
    asked = head.ranks.ask(ranks, on_rank.hangs.stacks.main_stack)
    await wait_for_ranks(asked, seconds, None)
    answered = outcomes_of(asked)
    return messages.describe_stacks({rank.number: answered.get(rank) for rank in ranks})
