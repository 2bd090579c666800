"""Where a rank's threads are, in the user's terms."""

import linecache
import threading
from collections.abc import Sequence
from itertools import takewhile
from types import FrameType
from typing import Any

from nbdist.protocol.hang_state import Frame
from nbdist.rank import call_stack, sources
from nbdist.rank.call_stack import Position, is_ours, is_users
from nbdist.rank.hangs import thread_analysis
from nbdist.rank.shell import interpreter

_C10D = "/torch/distributed/distributed_c10d.py"
_WRAPPERS = ("wrapper", "inner_func", "__call__", "__init__")
_MODULE_CALL = "/torch/nn/modules/module.py"
# Where two are on the stack, the earlier one here is what the user has called.
_PARTS = {
    "/torch/distributed/checkpoint/": "a distributed checkpoint",
    "/torch/distributed/optim/zero_redundancy_optimizer.py": "ZeRO",
    "/torch/distributed/fsdp/sharded_grad_scaler.py": "the gradient scaler",
    "/torch/distributed/fsdp/": "FSDP",
    "/torch/nn/parallel/distributed.py": "DDP",
    "/torch/distributed/tensor/": "DTensor",
    "/torch/distributed/pipelining/": "the pipeline",
    "/rank/recovery/safe_steps.py": "the optimizer's step",
}

Frames = Sequence[FrameType | Position]


def of_threads() -> dict[str, tuple[Frame, ...]]:
    """By name, those that could communicate. The main one is "", and is empty between cells."""
    main, others = thread_analysis.main_and_others()
    stacks = {each.name: _stack(each.shown_frames) for each in others if not each.is_autograds}
    waiter = thread_analysis.joined_by(main, others)
    frames = waiter.frames if waiter and waiter.is_autograds else main.shown_frames
    return {"": _stack(frames) if any(map(is_users, frames)) else (), **stacks}


def _stack(frames: Sequence[FrameType]) -> tuple[Frame, ...]:
    """Outermost first, from the user's first frame on, and without ours."""
    first = next((i for i, frame in enumerate(frames) if is_users(frame)), 0)
    return tuple(
        Frame(
            file=sources.short(frame.f_code.co_filename),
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
    if frames[0].f_code.co_filename == threading.__file__:  # its function may be any cell's
        code = innermost.f_code
        return sources.name_line(code.co_filename, innermost.f_lineno, code.co_name, running_cell())
    if innermost.f_code.co_filename == cell:
        return f"line {line}"
    file = sources.short(innermost.f_code.co_filename).strip("<>")
    return f"line {line}, in {innermost.f_code.co_name} at line {innermost.f_lineno} of {file}"


def library_call(frames: Frames) -> tuple[str, str]:
    """The torch.distributed function that a thread is in, and the part of training, if any."""
    last = max((i for i, frame in enumerate(frames) if is_users(frame)), default=-1)
    inside = frames[last + 1 :]
    # A wrapper answers for its own calls, and not for those of the module or the pass that it runs.
    own = []
    for frame in reversed(inside):
        if frame.f_code.co_filename.endswith(_MODULE_CALL) or call_stack.is_in_backward(frame):
            break
        own.append(frame.f_code.co_filename)
    parts = [name for part, name in _PARTS.items() if any(part in file for file in own)][:1]
    # Its line is that of the function's start, whichever call it has come to.
    is_compiled = any("/torch/_functorch/_aot_autograd/" in f.f_code.co_filename for f in inside)
    parts += ["compiled code"] * is_compiled
    parts += ["the backward pass"] * any(map(call_stack.is_in_backward, inside))
    return c10d_call(inside), "".join(f", in {each}" for each in parts)


def c10d_call(frames: Frames) -> str:
    codes = (each.f_code for each in frames if each.f_code.co_filename.endswith(_C10D))
    return next((each.co_name for each in codes if each.co_name[0] != "_"), "")


def entry_point(frames: Frames) -> str:
    """The outermost function of any part of torch.distributed below the user's frames."""
    inside = takewhile(lambda frame: not is_users(frame), reversed(frames))
    names = [f.f_code.co_name for f in inside if "/torch/distributed/" in f.f_code.co_filename]
    return next((each for each in reversed(names) if each not in _WRAPPERS), "")


def running_cell() -> str:
    """Its file name."""
    compiler: Any = interpreter.current().compile
    return sources.cell_name(compiler.cell)


def group_in_use(frames: Sequence[FrameType]) -> object:
    """The group that the innermost torch.distributed function was given, or None."""
    for frame in reversed([each for each in frames if not is_ours(each)][-3:]):
        if frame.f_code.co_filename.endswith(_C10D):
            return frame.f_locals.get("group")
    return None
