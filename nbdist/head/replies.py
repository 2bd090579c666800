"""Ends the futures with which the head waits for its agents and ranks."""

from __future__ import annotations

import asyncio
from typing import Any

from nbdist.errors import ClusterError
from nbdist.protocol.rpc import Reply


def deliver(waiting: dict[int, asyncio.Future[Any]], reply: Reply) -> None:
    answer = waiting.pop(reply.id, None)
    if answer is None or answer.done():
        return
    if reply.error is None:
        answer.set_result(reply.value)
    else:
        answer.set_exception(reply.error)


def fail_all(waiting: dict[int, asyncio.Future[Any]], error: ClusterError) -> None:
    for answer in waiting.values():
        if not answer.done():
            answer.set_exception(error)
            answer.exception()  # its caller may have stopped waiting, which is no cause for a log
    waiting.clear()
