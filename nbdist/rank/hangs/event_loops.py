"""Where the user's coroutines are. While they await, they are on no thread's stack."""

import asyncio
import gc
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from types import CoroutineType, FrameType
from typing import Any

from nbdist.rank import call_stack


@dataclass(frozen=True)
class Suspended:
    """A task that runs code of the user's."""

    coroutines: Sequence[Any]  # the outermost first
    frames: Sequence[FrameType]

    @property
    def is_a_cell(self) -> bool:
        return any(f.f_code.co_name == "<module>" and call_stack.is_users(f) for f in self.frames)

    def awaits(self, job: Future[Any]) -> bool:
        """Whether it goes on when a pool's job ends, as in `to_thread` and `run_in_executor`."""
        awaited = [id(each) for each in gc.get_referents(self.coroutines[-1].cr_await)]
        callbacks = list(vars(job).get("_done_callbacks", ()))
        cells = (cell for each in callbacks for cell in getattr(each, "__closure__", None) or ())
        return any(
            id(each) in awaited for each in gc.get_referents(*cells) if asyncio.isfuture(each)
        )

    def errors_being_handled(self) -> Iterator[BaseException]:
        """A suspended coroutine keeps that to itself, as the last thing that it refers to."""
        for each in reversed(self.coroutines):
            if isinstance(last := gc.get_referents(each)[-1], BaseException):
                yield last


def tasks_of(frames: Sequence[FrameType]) -> list[Suspended]:
    """Of the loop that a thread runs, if it runs one. A cell that awaits comes first."""
    turn = next(filter(_is_a_turn, reversed(frames)), None)
    tasks = map(_follow, asyncio.all_tasks(turn.f_locals["self"])) if turn else ()
    users = (each for each in tasks if any(map(call_stack.is_users, each.frames)))
    return sorted(users, key=lambda each: not each.is_a_cell)


def sleeps_for_good(frames: Sequence[FrameType]) -> bool:
    """Whether a thread's loop has nothing to do, and no timer."""
    turn = frames[-2] if frames[-1].f_code.co_name == "select" else None
    return bool(turn and _is_a_turn(turn) and turn.f_locals.get("timeout", 0) is None)


def _is_a_turn(frame: FrameType) -> bool:
    is_named_so = frame.f_code.co_name == "_run_once"
    return is_named_so and isinstance(frame.f_locals.get("self"), asyncio.AbstractEventLoop)


def _follow(task: asyncio.Task[Any]) -> Suspended:
    coroutines, frames = [], []
    each: object = task.get_coro()
    while isinstance(each, CoroutineType) and not each.cr_running and (frame := each.cr_frame):
        coroutines.append(each)
        frames.append(frame)
        each = each.cr_await
    return Suspended(coroutines, frames)
