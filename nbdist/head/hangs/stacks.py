"""Asks the ranks where they are."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from nbdist.head.hangs import messages
from nbdist.head.hangs.monitor import outcomes_of
from nbdist.head.ranks import Rank
from nbdist.head.state import Head
from nbdist.text.ranges import label


async def of_all(head: Head) -> str:
    """A request from the kernel, answered during a cell too."""
    head.require_sound()
    dead = [rank.number for rank in head.ranks.all if not rank.alive]
    text = await gather(head, [rank for rank in head.ranks.all if rank.alive], 2.0)
    return f"{text}\n{label(dead)} dead".strip() if dead else text


async def gather(head: Head, ranks: Sequence[Rank], seconds: float) -> str:
    asked = head.ranks.call(ranks, "nbdist.rank.hangs.stacks:main_stack", side=True)
    if asked:
        await asyncio.wait(asked.values(), timeout=seconds)
    answered = outcomes_of(asked)
    return messages.describe_stacks({rank.number: answered.get(rank) for rank in ranks})
