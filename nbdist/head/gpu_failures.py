"""Deals with ranks whose GPU has a sticky error: CUDA works again only in a new process."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from nbdist.errors import Failure
from nbdist.head.ranks import Rank
from nbdist.head.state import Head
from nbdist.head.watch import outcomes_of
from nbdist.head.wording import agree, fold, subject
from nbdist.holdings import Rescued


def describe(rescued: Mapping[int, Rescued], failures: Mapping[int, Failure]) -> str:
    def account(rank: int) -> tuple[str, str]:
        error, failure = rescued[rank].error, failures.get(rank)
        if failure and failure.line and error in failure.message:
            return error, f"at line {failure.line}"
        return error, "in work that was still queued"

    lines = [
        f"{subject(ranks)} {agree(ranks, 'has', 'have')} lost the GPU {when} ({error.rstrip('.')})."
        for (error, when), ranks in fold((rank, account(rank)) for rank in sorted(rescued)).items()
    ]
    cause = "CUDA cannot go on in a process after that. It reports late: the cause may be earlier."
    return "\n".join([*lines, cause]) if lines else ""


async def restore(head: Head, rescued: Mapping[int, Rescued]) -> dict[int, Rescued]:
    """Load what was saved into the ranks that have taken these numbers. Gives what they have."""
    files = {number: each.file for number, each in rescued.items() if each.file}
    ranks: list[Rank] = [head.ranks.all[number] for number in files]
    answers = head.ranks.call(ranks, "nbdist.rank.rescue:load", {"files": files})
    if answers:
        await asyncio.wait(answers.values())
    loaded = {rank.number for rank in outcomes_of(answers)}
    return {
        number: each if number in loaded else Rescued(each.error, lost=(*each.kept, *each.lost))
        for number, each in rescued.items()
    }
