"""Asks the ranks' side threads for an expression, whatever their main threads are doing."""

import asyncio
import secrets
from collections.abc import Sequence

from nbdist.errors import ClusterError
from nbdist.head.head import Head
from nbdist.head.waiting import wait_for_ranks
from nbdist.options.cell import check_ranks
from nbdist.rank.api import on_rank
from nbdist.values.look import Look
from nbdist.values.show import Overview, present

_ANSWER_S = 4.0
_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.25
_SILENT = "There was no answer: the process is stopped, or in C code that holds the GIL."


async def peek(head: Head, expression: str, ranks: Sequence[int] | None = None) -> Overview:
    if release := head.vigil.release:
        raise ClusterError(release.describe())
    head.require_no_fault()
    head.vigil.note_use()
    if not head.ranks.all:
        raise ClusterError("The ranks have not started yet.\nSee %nbdist status.")
    check_ranks(tuple(ranks or ()), len(head.ranks.all), "--ranks")
    waiting = [head.ranks.all[number] for number in ranks or range(len(head.ranks.all))]
    key, pause, looks = secrets.token_hex(8), _PAUSE_S, {}
    while waiting:
        asked = head.ranks.ask(waiting, on_rank.values.peek.look, key, expression)
        late = await wait_for_ranks(asked, _ANSWER_S, None)
        head.ranks.ask(late, on_rank.values.peek.forget, key)
        for rank, answer in asked.items():
            if not answer.done():
                looks[rank.number] = Look(error=_SILENT)
            elif error := answer.exception():
                looks[rank.number] = Look(error=str(error))
            elif (look := answer.result()) is not None:
                looks[rank.number] = look
        if waiting := [rank for rank in waiting if rank.number not in looks]:
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE_S))
    return present(expression, looks)
