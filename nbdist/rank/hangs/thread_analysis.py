"""The threads that could still begin a collective. While one could, its rank may yet join."""

import concurrent.futures.thread
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from types import FrameType
from typing import Any

import torch.distributed as dist

from nbdist.rank import call_stack
from nbdist.rank.hangs import event_loops, reach
from nbdist.rank.native import cuda_threads, gloo, memory
from nbdist.rank.native.symbols import AUTOGRAD_WORKER

_POOLS = concurrent.futures.thread.__file__


@dataclass(frozen=True)
class ThreadInfo:
    ident: int
    tid: int
    name: str
    frames: list[FrameType]

    def may_communicate(self) -> bool:
        awaiting = (each for task in self.tasks for each in task.frames)
        return _is_about_to_work(self) or any(map(_may_communicate, (*self.frames, *awaiting)))

    @property
    def is_main(self) -> bool:
        return self.ident == threading.main_thread().ident

    @cached_property
    def tasks(self) -> list[event_loops.Suspended]:
        return event_loops.tasks_of(self.frames)

    @property
    def shown_frames(self) -> Sequence[FrameType]:
        """If it runs an event loop for the user, the task that awaits takes the loop's place."""
        users = [i for i, frame in enumerate(self.frames) if call_stack.is_users(frame)]
        if not self.tasks or (self.is_main and not users and not self.tasks[0].is_a_cell):
            return self.frames
        if self.frames[-1].f_code.co_name != "select":  # another task is running
            return self.frames if users else self.tasks[0].frames
        return [*self.frames[: max(users, default=-1) + 1], *self.tasks[0].frames]

    @property
    def is_autograds(self) -> bool:
        return memory.thread_name(self.tid).startswith(AUTOGRAD_WORKER)


def main_and_others() -> tuple[ThreadInfo, list[ThreadInfo]]:
    """The main thread, and the others that could communicate."""
    tops = call_stack.top_frames()
    threads = [
        ThreadInfo(
            each.ident, memory.tid_of(each), each.name, call_stack.frames_of(tops[each.ident])
        )
        for each in threading.enumerate()
        if each.ident in tops and each.name != cuda_threads.HELPER
    ]
    main = next(each for each in threads if each.is_main)
    others = [t for t in threads if t is not main and t.may_communicate()]
    # torch's own threads run callbacks, as of DDP's hooks, and the collective ends after those.
    made = (t for t in threading.enumerate() if not t.name.startswith("Dummy-"))
    for ident in tops.keys() - {t.ident for t in made} - {t.ident for t in others}:
        frames = call_stack.frames_of(tops[ident])
        if frames[0].f_code.co_filename not in (gloo.__file__, threading.__file__):
            others.append(ThreadInfo(ident, memory.tid_of_ident(ident), "in a callback", frames))
    return main, others


def joined_by(main: ThreadInfo, others: list[ThreadInfo]) -> ThreadInfo | None:
    """The thread that the main one waits for without a deadline, if any."""
    if call_stack.is_in_backward(main.frames[-1]):  # on a GPU, that runs on a thread of torch's
        workers = (replace(t, frames=main.frames + t.frames) for t in others if t.is_autograds)
        return next(workers, None)
    for frame in main.frames[-2:]:
        if frame.f_code is threading.Thread.join.__code__ and frame.f_locals["timeout"] is None:
            return next((t for t in others if t.ident == frame.f_locals["self"].ident), None)
        if frame.f_code is Future.result.__code__ and frame.f_locals["timeout"] is None:
            return next((t for t in others if _job_of(t) is frame.f_locals["self"]), None)
    if len(main.tasks) == 1 and event_loops.sleeps_for_good(main.frames):
        return next((t for t in others if (job := _job_of(t)) and main.tasks[0].awaits(job)), None)
    return None


def _job_of(thread: ThreadInfo) -> Future[Any] | None:
    """The future of the job that a pool's thread is running."""
    runs = (each for each in thread.frames[:5] if each.f_code.co_filename == _POOLS)
    futures = (getattr(each.f_locals.get("self"), "future", None) for each in runs)
    return next((each for each in futures if isinstance(each, Future)), None)


def _is_about_to_work(thread: ThreadInfo) -> bool:
    """A thread's `run` is on top if its target is in C, as a method of a group or a Work is."""
    top = thread.frames[-1].f_code
    if top.co_filename in (threading.__file__, _POOLS) and not memory.is_asleep(thread.tid):
        return True
    return top is threading.Thread.run.__code__


def _may_communicate(frame: FrameType) -> bool:
    """No for progress bars, loggers, idle pool workers, and the user's simple monitors."""
    code = frame.f_code
    if call_stack.is_users(frame):
        return reach.from_frame(frame)
    if call_stack.is_ours(frame):  # what the user has called, as `work.wait`, or our own loops
        return "/c10d/" in code.co_filename
    if code is threading.Timer.run.__code__:
        timer = frame.f_locals["self"]
        return reach.from_values([timer.function, timer.args, timer.kwargs])
    if code.co_filename == _POOLS:  # a job may be queued behind a harmless one, or be in C
        names = frame.f_locals
        is_queued = "work_queue" in names and not names["work_queue"].empty()
        job = getattr(names.get("self"), "fn", None)
        return is_queued or (frame.f_code.co_name == "run" and _is_torchs_method(job))
    return "/torch/distributed/" in code.co_filename or frame.f_globals.get("dist") is dist


def _is_torchs_method(job: Any) -> bool:
    # `to_thread` wraps its function twice.
    owners = [job, *getattr(job, "args", ())[:1]]
    owners += [getattr(each, "func", None) for each in owners]
    return any(
        type(getattr(each, "__self__", None)).__module__.startswith("torch") for each in owners
    )
