"""Where a rank's threads are, in the user's terms."""

from __future__ import annotations

import linecache
import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Sequence
from functools import cache
from types import CodeType, FrameType
from typing import NamedTuple

from nbdist.protocol.hang_state import Frame
from nbdist.rank.shell.tracebacks import is_cell, is_machinery

_C10D = "/torch/distributed/distributed_c10d.py"
_DURING = (
    ("/torch/distributed/fsdp/", ", in FSDP"),
    ("/torch/nn/parallel/distributed.py", ", in DDP"),
    ("/torch/autograd/", ", in the backward pass"),
)


class Position(NamedTuple):
    """Where a frame was. Unlike the frame, it keeps no tensor alive."""

    f_code: CodeType
    f_lineno: int


Frames = Sequence[FrameType | Position]


def main_stack() -> tuple[Frame, ...]:
    """The main thread's frames, outermost first, without ours. Empty between cells."""
    frames = frames_of(top_frames().get(threading.main_thread().ident or 0))
    first = next((i for i, frame in enumerate(frames) if is_users(frame)), len(frames))
    return tuple(
        Frame(
            file=_short(frame.f_code.co_filename),
            line=frame.f_lineno,
            function=frame.f_code.co_name,
            code=linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0).strip(),
            users=is_users(frame),
        )
        for frame in frames[first:]
        if not is_machinery(frame.f_code.co_filename)
    )


def top_frames() -> dict[int, FrameType]:
    """By thread. Our own frame would hold itself, and in that cycle the user's tensors."""
    tops = sys._current_frames()
    del tops[threading.get_ident()]
    return tops


def frames_of(frame: FrameType | None) -> list[FrameType]:
    """A thread's frames, outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def positions() -> list[Position]:
    """Of the calling thread. One of torch's, as for the backward pass, works for the main one."""
    found = _positions_from(sys._getframe(1))
    main = threading.main_thread().ident or 0
    if threading.get_ident() != main and found[0].f_code.co_filename != threading.__file__:
        return _positions_from(top_frames()[main]) + found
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
    return is_machinery(frame.f_code.co_filename)


def is_in_backward(frame: FrameType | Position) -> bool:
    return "/torch/autograd/" in frame.f_code.co_filename


def called_from(frames: Frames) -> str:
    """The file of the innermost frame that is not ours."""
    return next((each.f_code.co_filename for each in reversed(frames) if not is_ours(each)), "")


def is_users(frame: FrameType | Position) -> bool:
    file = frame.f_code.co_filename
    return is_cell(file) or not (file.startswith(("<", *_libraries())) or is_machinery(file))


def place(frames: Frames) -> str:
    """The line of the running cell, and the user's function that it has led to elsewhere."""
    users = [frame for frame in frames if is_users(frame)]
    if not users:
        return ""
    cell, innermost = users[0].f_code.co_filename, users[-1]
    line = next(frame.f_lineno for frame in reversed(users) if frame.f_code.co_filename == cell)
    if innermost.f_code.co_filename == cell:
        return f"line {line}"
    file = _short(innermost.f_code.co_filename).strip("<>")
    return f"line {line}, in {innermost.f_code.co_name} at line {innermost.f_lineno} of {file}"


def library_call(frames: Frames) -> tuple[str, str]:
    """The torch.distributed function that a thread is in, and the part of training, if any."""
    last = max((i for i, frame in enumerate(frames) if is_users(frame)), default=-1)
    inside = [frame.f_code for frame in frames[last + 1 :]]
    calls = (c.co_name for c in inside if c.co_filename.endswith(_C10D) and c.co_name[0] != "_")
    parts = (text for part, text in _DURING if any(part in code.co_filename for code in inside))
    return next(calls, ""), next(parts, "")


def group_in_use(frames: Sequence[FrameType]) -> object:
    """The group that the innermost torch.distributed function was given, or None."""
    for frame in reversed(frames[-3:]):
        if frame.f_code.co_filename.endswith(_C10D):
            return frame.f_locals.get("group")
    return None


@cache
def _libraries() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = {paths["stdlib"], paths["purelib"], paths["platlib"], site.getusersitepackages()}
    folders.update(each for each in sys.path if each.endswith(("site-packages", "dist-packages")))
    folders.update(sys.modules["torch"].__path__)
    return tuple(sorted((os.path.join(folder, "") for folder in folders), key=len))


def _short(file: str) -> str:
    """Without the folders that differ between machines, or that the user knows."""
    for folder in (*_libraries(), os.path.join(os.getcwd(), "")):
        if file.startswith(folder):
            return file.removeprefix(folder).rpartition("site-packages/")[2]
    return file
