"""Measures how far arrays differ between two ranks, for `diff` and for the check after a heal."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from nbdist.head.head import Head
from nbdist.head.ranks import Rank
from nbdist.head.waiting import Answers
from nbdist.rank.api import on_rank
from nbdist.values.outline import Block, Mismatch, Tolerance

Waiter = Callable[[Answers[Any]], Awaitable[dict[int, Any]]]  # gives the values by rank

_ENOUGH = 4  # blocks of an array that is known to differ
_MOST_AT_ONCE = 16


async def measure(
    head: Head, wait: Waiter, reference: Rank, odd: Rank, keys: Sequence[str], tolerance: Tolerance
) -> dict[str, Mismatch]:
    """For those of the entries that both ranks hold as arrays, which must have one layout.

    For none, if `wait` leaves out a rank that has died.
    """
    call, there = head.ranks.call, on_rank.summaries.blocks

    async def values(answers: Answers[Any]) -> list[Any]:
        found = await wait(answers)
        return [found.get(rank.number, {}) for rank in answers]

    theirs, ours = await values(call([reference, odd], there.of_entries, keys))
    waiting = {
        key: deque(i for i, each in enumerate(ours[key]) if each != theirs[key][i])
        for key in keys
        if key in ours and key in theirs and len(ours[key]) == len(theirs[key])
    }
    found, taken = dict.fromkeys(waiting, Mismatch()), dict.fromkeys(waiting, 0)
    while True:
        blocks: list[Block] = []
        for key, left in waiting.items():
            # Only when the first blocks are within the tolerance must all the others be read.
            wanted = _ENOUGH - taken[key]
            if wanted <= 0 and not found[key].beyond:
                wanted = len(left)
            for _ in range(min(wanted, len(left), _MOST_AT_ONCE - len(blocks))):
                blocks.append((key, left.popleft()))
                taken[key] += 1
        if not blocks:
            return {key: each._replace(complete=not waiting[key]) for key, each in found.items()}
        (contents,) = await values(call([reference], there.read, blocks))
        if not contents:
            return {}
        (measured,) = await values(call([odd], there.measure, blocks, contents, tolerance))
        if not measured:
            return {}
        for (key, _), each in zip(blocks, measured, strict=True):
            found[key] = found[key].followed_by(each)
