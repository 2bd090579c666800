"""Has all ranks take one step of a save or a load, and shows how far they are."""

import asyncio
from pathlib import Path

from nbdist.head.cell import call_all
from nbdist.head.hangs.messages import fold
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.waiting import T, outcomes_of, wait_for_ranks
from nbdist.protocol.rpc import Call, bind
from nbdist.protocol.saves import Refusal
from nbdist.rank.api import on_rank
from nbdist.saves.files import SaveError
from nbdist.text import units
from nbdist.text.ranges import name_ranks

_POLL_S = 0.25


async def take(
    head: Head, operation: Operation, status: str, call: Call[T | Refusal]
) -> dict[int, T]:
    """Gives the ranks' answers, and raises what any has refused with."""
    operation.say(status)
    showing = asyncio.create_task(_show_progress(head, operation, status))
    try:
        answers = await call_all(head, operation, call)
    finally:
        showing.cancel()
    refusals = fold((rank, e.message) for rank, e in answers.items() if isinstance(e, Refusal))
    for message, ranks in refusals.items():
        fact, newline, fix = message.partition("\n")
        where = f" (On {name_ranks(ranks)}.)" * (len(ranks) < len(answers))
        raise SaveError(f"{fact}{where}{newline}{fix}")
    return {rank: each for rank, each in answers.items() if not isinstance(each, Refusal)}


async def _show_progress(head: Head, operation: Operation, status: str) -> None:
    interrupts, latest = operation.interrupts, dict[int, tuple[int, int]]()
    while True:
        await asyncio.sleep(_POLL_S)
        asked = head.ranks.ask(head.ranks.all, on_rank.saves.progress.read)
        await wait_for_ranks(asked, 1.0, None)
        if operation.interrupts > interrupts:
            return
        for rank, (done, total) in outcomes_of(asked).items():
            before = latest.get(rank.number, (0, 0))[1]
            latest[rank.number] = (done, total) if total else (before, before)  # it has finished
        if total := sum(total for _, total in latest.values()):
            share = sum(done for done, _ in latest.values()) / total
            operation.say(f"{status}: {share:.0%} of {units.size(total)}")


async def require_shared(head: Head, operation: Operation, folder: Path, file: str) -> None:
    seen = await call_all(head, operation, bind(on_rank.saves.steps.sees, folder / file))
    if hosts := list(dict.fromkeys(r.node.host for r in head.ranks.all if not seen[r.number])):
        raise SaveError(
            f"{folder} is not the same folder on {', '.join(hosts)} as on the machine that started "
            "the cluster.\nEach rank writes and reads its own part of a save, so name one on a "
            "file system that all nodes share under that path, such as your home or scratch "
            "folder, and not /tmp or a node's own disk."
        )
