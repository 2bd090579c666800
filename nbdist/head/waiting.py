"""The one way in which the head waits for ranks: with a deadline, and hearing interrupts."""

import asyncio
import math
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

from nbdist.errors import ClusterError
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.text.ranges import name_ranks

T = TypeVar("T")
Answers = Mapping[Rank, asyncio.Future[T]]

_AGENTS_PATIENCE_S = 5.0


class GivenUp(ClusterError):
    """The user has interrupted a wait inside a heal or a resize."""


async def wait_for_ranks(
    answers: Answers[Any],
    seconds: float,
    operation: Operation | None,
    fail_fast: bool = False,
    unless: asyncio.Future[Any] | None = None,
) -> list[Rank]:
    """Wait for all answers, the deadline or the operation's next interrupt. Gives those still late.

    Without an operation, the wait is so short that it is finished first, or is part of a task that
    an interrupt cancels. `fail_fast` also ends it at the first error, and `unless` when done.
    """
    if late := [answer for answer in answers.values() if not answer.done()]:
        until = asyncio.FIRST_EXCEPTION if fail_fast else asyncio.ALL_COMPLETED
        answered = asyncio.create_task(
            asyncio.wait(answers.values() if fail_fast else late, return_when=until)
        )
        interrupted = operation.next_interrupt() if operation else None
        ends: list[asyncio.Future[Any]] = [end for end in (answered, interrupted, unless) if end]
        timeout = None if seconds == math.inf else seconds
        try:
            await asyncio.wait(ends, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            answered.cancel()
    return [rank for rank, answer in answers.items() if not answer.done()]


async def gather_ranks(
    answers: Answers[T],
    seconds: float,
    operation: Operation | None,
    status: str = "",
    patience: float = 0.0,
) -> list[T]:
    """Every rank's value. Raises the first error, GivenUp, or ClusterError at the deadline.

    An interrupt counts only once `status` is shown, after `patience`: one before that is meant for
    the cell, and must cost nothing.
    """
    late, seen = list(answers), 0
    if operation and patience:
        late = await wait_for_ranks(answers, patience, None, fail_fast=True)
    if late and not first_error(answers):
        if operation:
            seen = operation.interrupts
            operation.say(status)
        late = await wait_for_ranks(answers, seconds, operation, fail_fast=True)
        if operation:
            operation.say("")
    if error := first_error(answers):
        raise error
    if late and operation and operation.interrupts > seen:
        raise GivenUp("It was interrupted.")
    if late:
        who = name_ranks(rank.number for rank in late)
        raise ClusterError(f"There was no answer from {who} in {seconds:g} s.")
    return [answer.result() for answer in answers.values()]


async def wait_for_agents(job: Awaitable[T], operation: Operation, status: str) -> T:
    """For calls to agents inside a heal or a resize. Raises GivenUp at an interrupt that comes once
    `status` is shown."""
    working = asyncio.ensure_future(job)
    try:
        if not (await asyncio.wait([working], timeout=_AGENTS_PATIENCE_S))[0]:
            operation.say(f"{status}. Interrupt to give that up")
            either: list[asyncio.Future[Any]] = [working, operation.next_interrupt()]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            operation.say("")
        if not working.done():
            raise GivenUp("It was interrupted.")
        return working.result()
    finally:
        working.cancel()


def outcomes_of(answers: Answers[T]) -> dict[Rank, T]:
    """The values that have come."""
    done = ((rank, answer) for rank, answer in answers.items() if answer.done())
    return {rank: answer.result() for rank, answer in done if not answer.exception()}


def first_error(answers: Answers[Any]) -> BaseException | None:
    return next(filter(None, (each.exception() for each in answers.values() if each.done())), None)
