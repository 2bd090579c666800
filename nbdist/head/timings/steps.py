"""Runs one step on some ranks while the others sleep, and ends it if the user asks."""

from __future__ import annotations

import asyncio
import contextlib
import math
import secrets
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nbdist.errors import ClusterError, Interrupted, RankError
from nbdist.head.operation import Operation
from nbdist.head.ranks import Rank
from nbdist.head.recovery import deaths, heal
from nbdist.head.state import Head
from nbdist.text.ranges import name_ranks
from nbdist.timings.step_spec import StepSpec, Stopped, WrongData

_MEASURING = "nbdist.rank.timings"
_LEAST_SHARE = 0.3  # of an even one: NCCL can spend a whole budget on connecting
_GRACE_S = 3.0  # for a step to end by itself, before its connections are cut


async def step(
    head: Head,
    operation: Operation,
    members: Sequence[int],
    backend: str,
    function: str,
    device: str = "",
    **kwargs: Any,
) -> list[Any]:
    """Call a function of `measuring` with a venue, and give its values by member."""
    if operation.interrupts:
        raise Interrupted("Interrupted. Your variables and process groups are intact.")
    key = f"nbdist/timings/{secrets.token_hex(8)}"
    venue = StepSpec(head.store, key, tuple(members), backend, device)
    ranks = [head.ranks.all[number] for number in members]
    answers = head.ranks.call(ranks, f"{_MEASURING}.{function}", {"venue": venue, **kwargs})
    ended = asyncio.create_task(asyncio.wait(answers.values(), return_when=asyncio.FIRST_EXCEPTION))
    interrupted = asyncio.create_task(operation.next_interrupt())
    await asyncio.wait([ended, interrupted], return_when=asyncio.FIRST_COMPLETED)
    ended.cancel()
    interrupted.cancel()
    if all(answer.done() and not answer.exception() for answer in answers.values()):
        return [answer.result() for answer in answers.values()]
    raise await _call_off(head, operation, venue, answers)


async def _call_off(
    head: Head, operation: Operation, venue: StepSpec, answers: Mapping[Rank, asyncio.Future[Any]]
) -> BaseException:
    by_user = operation.interrupts > 0
    head.require_sound()
    head.ranks.call(answers, f"{_MEASURING}.benchmark_group:stop", {"key": venue.key}, side=True)
    await asyncio.wait(answers.values(), timeout=_GRACE_S)
    errors = {
        rank.number: error
        for rank, answer in answers.items()
        if answer.done() and (error := answer.exception()) and not isinstance(error, Stopped)
    }
    dead = [rank for rank in head.ranks.all if not rank.alive]
    if stuck := [rank for rank, answer in answers.items() if not answer.done()]:
        head.ranks.call(stuck, f"{_MEASURING}.benchmark_group:abort", side=True)
        await heal.bring_back(head, operation, answers)
    aftermath = "Your variables and process groups are intact."
    if stuck or dead:
        aftermath = await heal.heal(head, operation)

    if dead:
        return RankError(f"{deaths.describe(dead)}\n{aftermath}", deaths.failures(dead))
    if by_user:
        return Interrupted(f"Interrupted. {aftermath}")
    doing = f"Timing {name_ranks(venue.members)} over {venue.backend}"
    # A peer's lost connection is only the echo of the first failure.
    rank, error = min(errors.items(), key=lambda each: "gloo/transport" in str(each[1]))
    if isinstance(error, WrongData):
        return ClusterError(
            f"{doing} failed its check on rank {rank}: {error}.\nThe link, its driver or the "
            "memory at one end is faulty, so no figures are given. Show this to whoever runs it."
        )
    return ClusterError(f"{doing} failed on rank {rank}:\n{error}\n{aftermath}")


class Budget:
    """Shares time among steps, and learns what each costs beyond the time that it is given."""

    def __init__(self, seconds: float, steps: int) -> None:
        self._left = seconds
        self._steps = steps
        self._least = _LEAST_SHARE * seconds / steps
        self._overruns: list[float] = []

    @contextlib.contextmanager
    def share(self, most: float = math.inf) -> Iterator[float]:
        overrun = statistics.mean(self._overruns[-8:] or [0.0])
        given = min(most, max(self._least, self._left / self._steps - overrun))
        began = time.monotonic()
        yield given
        spent = time.monotonic() - began
        self._overruns.append(spent - given)
        self._left -= spent
        self._steps -= 1
