"""Asks the agents what their ranks use."""

from __future__ import annotations

import asyncio
import contextlib

from nbdist.errors import Error
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.state import Head
from nbdist.protocol.status import Usage

_PATIENCE_SECONDS = 2.0  # one silent node must not hold up the others' figures


async def sample(head: Head) -> dict[int, Usage]:
    """By rank. A request from the kernel, answered during a cell too."""
    found: dict[int, Usage] = {}

    async def ask(node: AgentHandle) -> None:
        ranks = {r.pid: r for r in head.ranks.all if r.node is node and r.pid and r.alive}
        gpus = dict(enumerate(node.machine.visible_gpus)) if node.machine else {}
        processes = {
            pid: None if rank.placement.gpu is None else gpus.get(rank.placement.gpu)
            for pid, rank in ranks.items()
        }
        answer = head.nodes.call(
            node, "call", function="nbdist.node.usage:read", kwargs={"processes": processes}
        )
        with contextlib.suppress(Error, asyncio.TimeoutError):
            used = await asyncio.wait_for(answer, _PATIENCE_SECONDS)
            found.update({ranks[each.pid].number: each for each in used})

    await asyncio.gather(*map(ask, head.nodes.all))
    return found
