"""What a kernel can ask of the head. Each function takes the head first, and answers soon."""

from __future__ import annotations

import asyncio
import itertools
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

from nbdist.errors import ClusterError, Error, Interrupted
from nbdist.head import logs, ownership
from nbdist.head.operation import Operation
from nbdist.head.state import Head
from nbdist.protocol.rpc import resolve
from nbdist.protocol.status import Progress

_numbers = itertools.count(1)
_performing: set[asyncio.Task[None]] = set()


async def begin(head: Head, function: str, kwargs: Mapping[str, Any], seconds: float) -> Progress:
    """Queue `await function(head, operation, **kwargs)`, and take a first look at it."""
    operation = Operation(next(_numbers))
    head.operations[operation.number] = operation
    task = asyncio.create_task(_perform(head, operation, function, kwargs))
    _performing.add(task)
    task.add_done_callback(_performing.discard)
    return await watch(head, operation.number, 0, seconds)


async def _perform(
    head: Head, operation: Operation, function: str, kwargs: Mapping[str, Any]
) -> None:
    try:
        if head.turn.locked():
            operation.say("Waiting for the cell that the ranks are running")
            await operation.unless_interrupted(head.turn.acquire(), "Interrupted. Nothing was run.")
            operation.say("")
        else:
            await head.turn.acquire()
        try:
            value = await resolve(function)(head, operation, **kwargs)
        finally:
            head.turn.release()
            if trouble := logs.take_trouble():
                operation.note(trouble, warning=True)
        operation.finish(value)
    except (Error, Interrupted) as error:
        operation.finish(error=error)
    except Exception as error:
        operation.finish(error=internal_error(error))


def internal_error(error: Exception) -> ClusterError:
    details = "".join(traceback.format_exception(error))
    return ClusterError(f"nbdist has a bug. Please report it, with this:\n{details}")


async def watch(head: Head, operation: int, seen: int, seconds: float) -> Progress:
    """An operation is forgotten once a live kernel has seen it end."""
    progress = await head.operations[operation].watch(seen, seconds)
    if progress.done and ownership.is_driven():
        head.operations.pop(operation, None)
    return progress


async def interrupt(head: Head, operation: int | None = None) -> bool:
    """Interrupt one operation, or whichever runs. False if it has ended."""
    for each in head.operations.values():
        if not each.done and operation in (None, each.number):
            each.interrupt()
            return True
    return False


async def has_ended(head: Head, operation: int) -> bool:
    return operation not in head.operations or head.operations[operation].done


async def ask_ranks(
    head: Head, function: str, kwargs: Mapping[str, Any], ranks: Sequence[int] | None
) -> list[Any]:
    """Call a function on the ranks' side threads, which answer during a cell too."""
    head.require_sound()
    chosen = head.ranks.all if ranks is None else [head.ranks.all[number] for number in ranks]
    return await head.ranks.gather(chosen, function, kwargs, side=True)
