"""Finds the training loop on a stack. It reads bytecode, as a cell under %%time has no source."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

Site = Sequence[tuple[CodeType, int]]  # each frame's code and offset, outermost first

_CALL_DEPTH = 3  # of the functions that are read for a step which has not run yet


class Loop(NamedTuple):
    depth: int  # of its frame in the stack
    code: CodeType
    start: int
    end: int

    def holds(self, site: Site) -> bool:
        here = site[self.depth : self.depth + 1]
        return any(code is self.code and self.start <= at <= self.end for code, at in here)


def site_of(frames: Iterable[FrameType]) -> Site:
    return [(frame.f_code, frame.f_lasti) for frame in frames]


def count_lasting(frames: Iterable[FrameType]) -> int:
    """How many of these frames were given before. To keep one would keep its tensors."""
    lasting = 0
    for frame in frames:
        lasting += frame.f_trace is not None
        frame.f_trace = frame.f_trace or _ignore
    return lasting


def call_at_head(loop: Loop, frames: Sequence[FrameType], function: Callable[[], None]) -> None:
    """Trace this thread, and call the function when the loop is about to begin its next turn.

    If it is left by `break` or `return`, that holds for the loops around it.
    """
    outer = (each for each in around(site_of(frames)) if each.depth < loop.depth)
    for each in (*reversed(list(outer)), loop):  # a frame's innermost comes last, and stays
        frames[each.depth].f_trace = _tracer(each, function)
        frames[each.depth].f_trace_opcodes = True  # a loop may be all on one line
    sys.settrace(_resume)


def _tracer(loop: Loop, at_head: Callable[[], None]) -> Callable[..., Any]:
    first = next(line for _, end, line in loop.code.co_lines() if end > loop.start and line)

    def trace(frame: FrameType, event: str, _: object) -> Any:
        # A `while` tests its condition at the bottom, but on its own line.
        is_at_test = event == "line" and frame.f_lineno < first
        if is_at_test or (event in ("line", "opcode") and frame.f_lasti <= loop.start):
            at_head()
        return trace

    return trace


def _ignore(*_: object) -> None:
    pass


def _resume(frame: FrameType, *_: object) -> Any:
    return frame.f_trace  # a generator keeps it


def around(site: Site) -> list[Loop]:
    """The loops that a site is in, innermost first."""
    loops = (Loop(depth, code, *each) for depth, (code, _) in enumerate(site) for each in _in(code))
    return sorted((each for each in loops if each.holds(site)), key=_nesting, reverse=True)


def training_loop(
    step: Site, backward: Site, lasting: int, others: Collection[Site] = ()
) -> Loop | None:
    """The innermost loop with both in it: not one over microbatches, or over optimizers.

    Only the outermost `lasting` frames have seen more than one step. An exception would end a
    generator for good, so the loop that draws from it comes first.
    """

    def unfit(loop: Loop) -> tuple[bool, ...]:
        def holds(site: Site) -> bool:
            return loop.holds(site) and step[: loop.depth] == site[: loop.depth]

        is_generator = bool(loop.code.co_flags & inspect.CO_GENERATOR)
        return not holds(backward), not all(map(holds, others)), is_generator, loop.depth >= lasting

    return min(around(step), key=unfit, default=None)


def will_step(loop: Loop, frame: FrameType, optimizer: type) -> bool:
    """Whether a loop, or what it calls, names both an optimizer and a method `step`."""
    body = [each for each in dis.get_instructions(loop.code) if loop.start <= each.offset]
    todo = [([each for each in body if each.offset <= loop.end], frame.f_globals | frame.f_locals)]
    steps = has_optimizer = False
    for _ in range(_CALL_DEPTH):
        called = []
        for instructions, scope in todo:
            steps |= any(e.argval == "step" and e.opname in _ATTRIBUTES for e in instructions)
            for value in _named(instructions, scope):
                has_optimizer |= issubclass(type(value), optimizer)
                called += _body_of(value)
        todo = called
    return steps and has_optimizer


_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_Body = tuple[list[dis.Instruction], dict[str, object]]  # with the variables that it can name


def _named(instructions: Iterable[dis.Instruction], scope: dict[str, object]) -> Iterator[object]:
    """What names such as `self.optimizer` stand for. It runs none of the user's code."""
    value = None
    for each in instructions:
        if each.opname in _ATTRIBUTES:
            owner, value = value, inspect.getattr_static(value, each.argval, None)
            if type(value) is FunctionType and hasattr(type(owner), each.argval):
                value = MethodType(value, owner)
            yield value
        elif "LOAD_" in each.opname and "CONST" not in each.opname:
            for name in each.argval if type(each.argval) is tuple else [each.argval]:
                yield (value := scope.get(name))
                yield from value[:16] if type(value) in (list, tuple) else ()  # type: ignore[index]


def _body_of(value: object) -> list[_Body]:
    function = value.__func__ if type(value) is MethodType else value
    if type(function) is not FunctionType:
        return []
    code, scope = function.__code__, dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            scope[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    if type(value) is MethodType and code.co_argcount:
        scope[code.co_varnames[0]] = value.__self__
    return [(list(dis.get_instructions(code)), scope)]


@lru_cache(maxsize=256)
def _in(code: CodeType) -> tuple[tuple[int, int], ...]:
    """Each loop's first and last offset."""
    ends, leaving_handler = {}, False
    for each in dis.get_instructions(code):
        leaving_handler &= not each.is_jump_target
        # Since Python 3.12 the handlers of `try` and `with` come last, and jump back.
        leaving_handler |= each.opname in ("POP_EXCEPT", "END_ASYNC_FOR", "CLEANUP_THROW")
        if each.opcode in dis.hasjrel + dis.hasjabs:
            if each.argval <= each.offset and not leaving_handler:
                ends[each.argval] = each.offset
            leaving_handler = False
    return tuple(ends.items())


def _nesting(loop: Loop) -> tuple[int, int]:
    return loop.depth, loop.start
