"""The variables that a running cell sees, read from another thread."""

import ast
import builtins
import inspect
import time
from types import FrameType
from typing import Any

from nbdist.rank import call_stack
from nbdist.rank.shell import interpreter

_LOOKING_S = 1.0  # for a variable that exists only during a part of each step


def variables_for(expression: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The names for an expression, and for each that is a local variable, its function."""
    nodes = list(ast.walk(ast.parse(expression, mode="eval")))
    names = [each for each in nodes if isinstance(each, ast.Name)]
    bound = {each.id for each in names if isinstance(each.ctx, ast.Store)}
    bound |= {each.arg for each in nodes if isinstance(each, ast.arg)}
    wanted, deadline = {each.id for each in names}, time.monotonic() + _LOOKING_S
    while True:
        frames = list(filter(call_stack.is_users, call_stack.outwards(call_stack.main_frame())))
        values: dict[str, Any] = {}
        owners: dict[str, str] = {}
        unset: set[str] = set()  # as yet, in a function that has them
        for frame in reversed(frames):
            values.update(frame.f_globals)
        values.update(interpreter.current().user_ns)
        for frame in frames:
            code = frame.f_code
            own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} & wanted - set(owners)
            if own and code.co_flags & inspect.CO_OPTIMIZED:
                found = _read(frame, own)
                values.update(found)
                owners.update(dict.fromkeys(found, code.co_name))
                unset |= own
        missing = (wanted - set(values) - set(vars(builtins)) | unset - set(owners)) - bound
        if not (frames and missing) or time.monotonic() > deadline:
            return values, owners
        del frames, values
        time.sleep(0.001)


def _read(frame: FrameType, names: set[str]) -> dict[str, Any]:
    held = call_stack.at_once(getattr, frame, "f_locals")
    found = {name: value for name, value in list(held.items()) if name in names}
    # Before Python 3.13 it is a copy that stays with the frame, and would keep this step's tensors
    # for as long as the loop runs. A tracer writes it back, and `locals()` gives the user the same.
    is_shared = frame.f_trace or {"locals", "vars"} & set(frame.f_code.co_names)
    if type(held) is dict and not is_shared:
        held.clear()
    return found
