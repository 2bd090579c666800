"""Runs one step on some ranks while the others sleep, and ends it if the user asks."""

from __future__ import annotations

import contextlib
import math
import secrets
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate

from nbdist.errors import ClusterError, Interrupted, RankError
from nbdist.head.head import Head
from nbdist.head.operation import Operation
from nbdist.head.recovery import deaths, heal
from nbdist.head.waiting import Answers, first_error, wait_for_ranks
from nbdist.protocol.rpc import P, R
from nbdist.rank.api import on_rank
from nbdist.text.ranges import name_ranks
from nbdist.timings.step_spec import StepSpec, Stopped, WrongData

_WORTH_SAYING_S = 60.0
_LEAST_SHARE = 0.3  # of an even one: NCCL can spend a whole budget on connecting
_GRACE_S = 3.0  # for a step to end by itself, before its connections are cut


async def run_step(
    head: Head,
    operation: Operation,
    members: Sequence[int],
    backend: str,
    device: str,
    function: Callable[Concatenate[StepSpec, P], R],
    /,
    *args: P.args,
    **kwargs: P.kwargs,
) -> list[R]:
    """Call a function of `rank.timings` on a fresh group, and give its values by member.

    An empty `device` means each rank's own.
    """
    if operation.interrupts:
        raise Interrupted("Interrupted. Your variables and process groups are intact.")
    key = f"nbdist/timings/{secrets.token_hex(8)}"
    spec = StepSpec(head.store, key, tuple(members), backend, device)
    ranks = [head.ranks.all[number] for number in members]
    answers = head.ranks.call(ranks, function, spec, *args, **kwargs)
    # A step takes as long as --budget and the link make it, so the user decides when it is enough.
    while late := await wait_for_ranks(answers, _WORTH_SAYING_S, operation, fail_fast=True):
        if operation.interrupts or first_error(answers):
            break
        operation.say(f"Still timing {name_ranks(rank.number for rank in late)} over {backend}")
    if late or first_error(answers):
        raise await _call_off(head, operation, spec, answers)
    return [answer.result() for answer in answers.values()]


async def _call_off(
    head: Head, operation: Operation, spec: StepSpec, answers: Answers[Any]
) -> BaseException:
    by_user = operation.interrupts > 0
    head.require_healthy()
    head.ranks.ask(answers, on_rank.timings.benchmark_group.stop, spec.key)
    stuck = await wait_for_ranks(answers, _GRACE_S, None)
    errors = {
        rank.number: error
        for rank, answer in answers.items()
        if answer.done() and (error := answer.exception()) and not isinstance(error, Stopped)
    }
    dead = [rank for rank in head.ranks.all if not rank.alive]
    if stuck:
        head.ranks.ask(stuck, on_rank.timings.benchmark_group.abort)
        await heal.bring_back(head, operation, answers)
    aftermath = "Your variables and process groups are intact."
    if stuck or dead:
        aftermath = await heal.heal(head, operation)

    if dead:
        return RankError(f"{deaths.describe(dead)}\n{aftermath}", deaths.failures(dead))
    if by_user:
        return Interrupted(f"Interrupted. {aftermath}")
    doing = f"Timing {name_ranks(spec.members)} over {spec.backend}"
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
