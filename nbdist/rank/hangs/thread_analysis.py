"""The threads that could still begin a collective. While one could, its rank may yet join."""

import concurrent.futures.thread
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType

import torch.distributed as dist

from nbdist.rank import call_stack
from nbdist.rank.native import cuda_threads, gloo, memory
from nbdist.rank.native.symbols import AUTOGRAD_WORKER

_PLAIN = (type(None), bool, int, float, str, bytes, threading.Event, type(threading.Lock()))
_HARMLESS_MODULES = {"datetime", "logging", "math", "os", "psutil", "random", "subprocess", "time"}
_WAYS_OUT = {"eval", "exec", "globals", "get_ipython", "__import__"}
_MOST_VALUES = 1000


@dataclass(frozen=True)
class ThreadInfo:
    ident: int
    tid: int
    name: str
    frames: list[FrameType]

    def may_communicate(self) -> bool:
        return may_communicate(self.frames, memory.is_asleep(self.tid))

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
    main = next(each for each in threads if each.ident == threading.main_thread().ident)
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
            return next((t for t in others if _works_on(t, frame.f_locals["self"])), None)
    return None


def _works_on(thread: ThreadInfo, future: object) -> bool:
    """Whether a pool's thread is running the job behind this future."""
    runs = (each for each in thread.frames[:5] if each.f_code.co_name == "run")
    return any(getattr(each.f_locals.get("self"), "future", None) is future for each in runs)


def may_communicate(frames: Sequence[FrameType], asleep: bool) -> bool:
    """No for progress bars, loggers, idle pool workers, and the user's simple monitors."""
    top = frames[-1].f_code
    about_to_work = top.co_filename in (threading.__file__, concurrent.futures.thread.__file__)
    if (about_to_work and not asleep) or top is threading.Thread.run.__code__:
        return True
    for frame in frames:
        is_timer = frame.f_code is threading.Timer.run.__code__
        if is_timer or "/torch/distributed/" in frame.f_code.co_filename:
            return True
        if not call_stack.is_users(frame):
            if frame.f_globals.get("dist") is dist and not call_stack.is_ours(frame):
                return True
        elif not _is_harmless([*frame.f_locals.values()], frame.f_code, frame.f_globals):
            return True
    return False


def _is_harmless(values: list[object], code: CodeType, names: Mapping[str, object]) -> bool:
    """Whether all that this code can reach is plain data, or modules that never communicate."""
    values += _reached(code, names)
    seen: set[int] = set()
    while values:
        value = values.pop()
        if id(value) in seen or type(value) in _PLAIN:
            continue
        seen.add(id(value))
        if len(seen) > _MOST_VALUES:
            return False
        if type(value) is ModuleType:
            if value.__name__ not in _HARMLESS_MODULES:
                return False
        elif type(value) is BuiltinFunctionType:
            if value.__module__ not in _HARMLESS_MODULES:
                return False
        elif type(value) is FunctionType and not value.__closure__:
            values += [value.__defaults__, *_reached(value.__code__, value.__globals__)]
        elif type(value) is tuple:
            values += value
        elif type(value) is not list or not value or any(type(v) not in _PLAIN for v in value):
            return False  # it may be, or be handed, a job that communicates
    return True


def _reached(code: CodeType, names: Mapping[str, object]) -> Iterator[object]:
    for name in code.co_names:
        if name in _WAYS_OUT or name.startswith("torch"):
            yield dist
        elif name in names:
            yield names[name]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _reached(constant, names)
