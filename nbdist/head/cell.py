"""Runs one Work on the ranks, and sees it to its end."""

from __future__ import annotations

import asyncio
import dataclasses
from typing import Any

from nbdist.errors import Interrupted
from nbdist.head.failures import rank_error
from nbdist.head.operation import Operation
from nbdist.head.state import Head
from nbdist.messages import Outcome, Work
from nbdist.options.cell import CellOptions
from nbdist.ranges import name_ranks


async def run(
    head: Head, operation: Operation, work: Work, options: CellOptions
) -> dict[int, Outcome]:
    """Gives each rank's outcome, or raises the cell's error."""
    head.require_sound()
    options.check_against(len(head.ranks.all))
    for rank in head.ranks.all:
        if not rank.alive:
            head.report_fault(str(rank.death()))
            head.require_sound()
    ranks = [head.ranks.all[number] for number in sorted(options.ranks or ())] or head.ranks.all
    if not work.function:
        head.cells += 1
        work = dataclasses.replace(work, number=head.cells)
        earlier = head.ranks.take_output_between_cells()
        operation.earlier = {rank: said for rank, said in earlier.items() if options.shows(rank)}
    operation.record(rank.number for rank in ranks if options.shows(rank.number))

    answers = head.ranks.start_work(ranks, work, operation)
    finished = asyncio.gather(*answers.values())
    interrupts = 0
    while not finished.done():
        interrupted = asyncio.ensure_future(operation.next_interrupt(interrupts))
        waiting: list[asyncio.Future[Any]] = [finished, interrupted]
        await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        interrupted.cancel()
        if operation.interrupts > interrupts:
            interrupts = operation.interrupts
            head.ranks.interrupt(ranks)
    outcomes = dict(zip((rank.number for rank in ranks), finished.result(), strict=True))

    if interrupts:
        raise Interrupted(f"Interrupted {name_ranks(outcomes)}. Your variables are intact.")
    if failures := {rank: each.failure for rank, each in outcomes.items() if each.failure}:
        raise rank_error(failures)
    return outcomes
