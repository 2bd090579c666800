"""Where a rank's threads are, in the user's terms."""

import linecache
import os
from collections.abc import Sequence
from types import FrameType

from nbdist.protocol.hang_state import Frame
from nbdist.rank import call_stack
from nbdist.rank.call_stack import Position, is_ours, is_users

_C10D = "/torch/distributed/distributed_c10d.py"
_DURING = (
    ("/torch/distributed/fsdp/", ", in FSDP"),
    ("/torch/nn/parallel/distributed.py", ", in DDP"),
    ("/torch/autograd/", ", in the backward pass"),
)

Frames = Sequence[FrameType | Position]


def main_stack() -> tuple[Frame, ...]:
    """The main thread's frames, outermost first, without ours. Empty between cells."""
    frames = call_stack.frames_of(call_stack.main_frame())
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
        if not is_ours(frame)
    )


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
    for frame in reversed([each for each in frames if not is_ours(each)][-3:]):
        if frame.f_code.co_filename.endswith(_C10D):
            return frame.f_locals.get("group")
    return None


def _short(file: str) -> str:
    """Without the folders that differ between machines, or that the user knows."""
    for folder in (*call_stack.library_folders(), os.path.join(os.getcwd(), "")):
        if file.startswith(folder):
            return file.removeprefix(folder).rpartition("site-packages/")[2]
    return file
