"""Walks Python's stacks, and tells the user's frames from a library's and from ours."""

import gc
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from operator import methodcaller
from types import CodeType, FrameType
from typing import Any, NamedTuple

from nbdist.rank import sources

_call = methodcaller("__call__")


class Position(NamedTuple):
    """Where a frame was. Unlike the frame, it keeps no tensor alive."""

    f_code: CodeType
    f_lineno: int


def at_once(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a C function with the garbage collector off, since a finalizer lets other threads run.

    Python 3.11 makes a frame's object on demand, and writes into whatever is by then in its place.
    """
    if not gc.isenabled():
        return function(*arguments)
    try:  # all from C, so that no other thread finds the collector off
        return list(map(_call, (gc.disable, partial(function, *arguments), gc.enable)))[1]
    except BaseException:
        gc.enable()
        raise


def top_frames() -> dict[int, FrameType]:
    """By thread. Our own frame would hold itself, and in that cycle the user's tensors."""
    tops: dict[int, FrameType] = at_once(sys._current_frames)
    del tops[threading.get_ident()]
    return tops


def main_frame() -> FrameType | None:
    """The main thread's top frame, as another thread sees it."""
    return top_frames().get(threading.main_thread().ident or 0)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = at_once(getattr, frame, "f_back")


def frames_of(top: FrameType | None) -> list[FrameType]:
    """A thread's frames, outermost first."""
    return list(outwards(top))[::-1]


def lines_of(top: FrameType | None) -> list[Position]:
    """Equal for a thread that has stood still, or has come round."""
    return [Position(frame.f_code, frame.f_lineno) for frame in outwards(top)]


def positions() -> list[Position]:
    """Of the calling thread. One of torch's, as for the backward pass, works for the main one."""
    found = _positions_from(sys._getframe(1))
    is_main = threading.get_ident() == threading.main_thread().ident
    if not is_main and found[0].f_code.co_filename != threading.__file__:
        return _positions_from(main_frame()) + found
    return found


def _positions_from(frame: FrameType | None) -> list[Position]:
    """Every NCCL call pays for this, so it stops at the cell."""
    found = []
    while frame is not None:
        code = frame.f_code
        found.append(Position(code, frame.f_lineno))
        is_top = code.co_name == "<module>" and re.fullmatch(r"<cell \d+>", code.co_filename)
        frame = None if is_top else frame.f_back
    return found[::-1]


def is_ours(frame: FrameType | Position) -> bool:
    return sources.is_machinery(frame.f_code.co_filename)


def is_users(frame: FrameType | Position) -> bool:
    return sources.is_users(frame.f_code.co_filename)


def is_in_backward(frame: FrameType | Position) -> bool:
    """Whether this frame runs a backward pass. Much else in torch.autograd serves the forward."""
    code = frame.f_code
    if not (file := code.co_filename.partition("/torch/autograd/")[2]):
        return False
    if file == "function.py":  # on a GPU, the outermost frame of autograd's thread
        methods = vars(sys.modules["torch"].autograd.function.BackwardCFunction).values()
        return any(getattr(each, "__code__", None) is code for each in methods)
    return code.co_name in ("backward", "grad") or code.co_name.endswith("run_backward")


def called_from(innermost_first: Iterable[FrameType | Position]) -> str:
    """The file of the first frame that is not ours. Empty on a thread that has none."""
    return next((each.f_code.co_filename for each in innermost_first if not is_ours(each)), "")
