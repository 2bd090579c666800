"""Evaluates an expression beside a running cell, on a thread that may be abandoned.

The side thread only begins a peek and asks how it stands, so it is never held up.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import Any

from nbdist.identity import context
from nbdist.rank import call_stack
from nbdist.rank.hangs import stacks
from nbdist.rank.native import cuda_threads
from nbdist.rank.values import show
from nbdist.rank.values.alone import Refused
from nbdist.rank.values.bystander import Bystander, GpuBusy, describe
from nbdist.rank.values.evaluate import value_of
from nbdist.rank.values.failure import describe_error
from nbdist.rank.values.running_locals import variables_for
from nbdist.values.look import Look
from nbdist.values.summary import Summary

_STANDSTILL_S = 5.0  # with no operator finished
_LONGEST_S = 30.0
_MOMENT_S = 0.01
_MOST_THREADS = 4
_TRIES = 5
_GPU_IS_BUSY = (
    "The GPU has not finished its queued work, so values on it were not read. "
    "It is far behind, or stuck. %nbdist stacks says where the ranks are."
)


class _WithoutValues(show.Looker):
    """What can be told while the GPU is stuck."""

    def __init__(self, bystander: Bystander) -> None:
        self._bystander = bystander

    def care(self) -> AbstractContextManager[Any]:
        return self._bystander.care()

    def guard(self) -> AbstractContextManager[None]:
        return self._bystander.guard()

    def summarise(self, values: Sequence[Any], statistics: bool = False) -> list[Summary]:
        described = map(describe, values)
        return [own if array is None else own._replace(unread="busy") for own, array in described]


class _Peek:
    def __init__(self, expression: str) -> None:
        self._expression = expression
        self._began = time.monotonic()
        self._bystander = Bystander()
        self._known = Look()  # without the values
        self.outcome: Future[Look] = cuda_threads.start(self._run)

    def _run(self) -> Look:
        try:
            return self._try_again_and_again()
        except GpuBusy:
            return self._unfinished(_GPU_IS_BUSY)
        except Refused as refusal:
            return self._unfinished(str(refusal))
        except (Exception, SystemExit) as error:
            return Look(error=describe_error(error))

    def _try_again_and_again(self) -> Look:
        for _ in range(_TRIES - 1):
            try:
                return self._look()
            except RuntimeError as error:  # the cell has changed a container during the walk
                if "during iteration" not in str(error):
                    raise
        return self._look()

    def _look(self) -> Look:
        names, owners = variables_for(self._expression)
        where = stacks.place(call_stack.frames_of(call_stack.main_frame()))
        notes = [
            f"{name} is a local variable of {owner}." for name, owner in sorted(owners.items())
        ]
        notes += ["Read while a cell runs: the ranks may be at different steps."] * bool(where)
        with self._bystander.guard():
            value = value_of(self._expression, names)
        del names
        if context().device.type == "cuda":
            known = show.look_at(value, _WithoutValues(self._bystander))
            self._known = known._replace(notes=(*known.notes, *notes))
        look = show.look_at(value, self._bystander)
        if where and look.value and look.holdings:  # replicas that are in mid-step do differ
            look = look._replace(value=look.value._replace(checksum=None))
        return look._replace(notes=(*look.notes, *notes))

    def _unfinished(self, why: str) -> Look:
        return self._known._replace(error=why)

    def answer(self) -> Look | None:
        if self.outcome.done():
            return self.outcome.result()
        now = time.monotonic()
        if now - self._bystander.moved_at < _STANDSTILL_S and now - self._began < _LONGEST_S:
            return None
        late = f"There was no value after {now - self._began:.0f} s. Peek at something quicker."
        look = self._unfinished(_GPU_IS_BUSY if self._bystander.on_gpu else late)
        self.abandon()
        return look

    def abandon(self) -> None:
        self._bystander.is_abandoned = True


_peeks: dict[str, _Peek] = {}
_abandoned: list[_Peek] = []


def look(key: str, expression: str) -> Look | None:
    """On the side thread, again and again until there is an answer."""
    if key not in _peeks:
        _abandoned[:] = [each for each in _abandoned if not each.outcome.done()]
        if len(_abandoned) + sum(not e.outcome.done() for e in _peeks.values()) >= _MOST_THREADS:
            return Look(error=f"{_MOST_THREADS} earlier peeks have not returned. Try again later.")
        _peeks[key] = _Peek(expression)
        wait([_peeks[key].outcome], _MOMENT_S)
    if (answer := _peeks[key].answer()) is not None:
        _abandoned.append(_peeks.pop(key))
    return answer


def forget(key: str) -> None:
    """For a rank that has answered too late."""
    if peek := _peeks.pop(key, None):
        peek.abandon()
        _abandoned.append(peek)
