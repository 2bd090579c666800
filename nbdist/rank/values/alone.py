"""Stops code on one thread before it calls what the other ranks must take part in."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import FrameType
from typing import Any

_COLLECTIVES = (
    r"(all_|broadcast|reduce|gather|scatter|i?send|i?recv|batch_isend)\w*|(monitored_)?barrier"
)
_GROUPS = r"(new|split|shrink)_\w*group\w*|(init|destroy)_process_group"
_FSDP = r"\w*(forward|unshard|state_dict|_hook|clip_grad|summon|no_sync)\w*|reshard|fully_shard"
# By file and function. Models are stopped at their door: one that is cut inside stays half changed.
_SHARED = (
    ("/torch/distributed/distributed_c10d.py", f"{_COLLECTIVES}|{_GROUPS}", "{}"),
    ("/torch/distributed/_functional_collectives.py", _COLLECTIVES, "{}"),
    ("/torch/distributed/tensor/_collective_utils.py", "shard_dim_alltoall", "all_to_all"),
    ("/nbdist/rank/c10d/hooks.py", "transfer|monitored_barrier|shutdown", "a group's {}"),
    ("/torch/nn/parallel/distributed.py", "forward|no_sync|__init__", "a DDP model"),
    ("/torch/distributed/_composable/replicate.py", r"forward\w*", "a DDP model"),
    ("/torch/distributed/fsdp/", _FSDP, "an FSDP model"),
    ("/torch/distributed/pipelining/", "step|eval", "a pipeline"),
    ("/torch/distributed/optim/", "step|consolidate_state_dict", "an optimizer's {}"),
    ("/torch/optim/optimizer.py", "wrapper", "an optimizer's step"),
    ("/torch/autograd/__init__.py", "backward|grad", "a backward pass"),
    ("/torch/_dynamo/eval_frame.py", "compile_wrapper", "compiled code"),
)


class Refused(BaseException):
    """No Exception, so that the code which is stopped cannot catch it and go on."""


def refuse_collective(what: str) -> Refused:
    return Refused(
        f"The expression calls {what}, and peek starts nothing that could be a collective.\n"
        "Peek at a variable, or at a DTensor's to_local(). Once the ranks are idle, use show."
    )


@contextlib.contextmanager
def alone(
    also: Callable[[FrameType, str, Any], None] | None = None,
    fetch_others: Callable[[], object] | None = None,
) -> Iterator[None]:
    """Raises Refused, or calls `fetch_others` once and lets the code go on.

    `also` sees every call too, as a function for `sys.setprofile` does.
    """

    def on_call(frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and (what := _shared(frame.f_code.co_filename, frame.f_code.co_name)):
            if not fetch_others:
                raise refuse_collective(what)
            sys.setprofile(None)
            fetch_others()
        if also:
            also(frame, event, argument)

    if sys.getprofile():  # the user's, which could not be put back
        if fetch_others:
            fetch_others()
        yield
        return
    sys.setprofile(on_call)
    try:
        yield
    finally:
        sys.setprofile(None)


@lru_cache(maxsize=4096)
def _shared(file: str, function: str) -> str:
    found = (what for part, name, what in _SHARED if part in file and re.fullmatch(name, function))
    return next(found, "").format(function)
