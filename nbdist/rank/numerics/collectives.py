"""What a rank gives to a collective or a send, and which infinities belong there."""

from __future__ import annotations

import sys
from typing import Any

from nbdist.rank import call_stack
from nbdist.rank.c10d import operators
from nbdist.rank.c10d.hooks import OperatorCall
from nbdist.rank.numerics.origins import INF, MINUS_INF, NAN, Cause, Taint

SENDING = [each for each in (*operators.COLLECTIVES, "send") if each != "barrier"]
_NEUTRAL = {"MAX": MINUS_INF, "MIN": INF}  # what a rank gives that has nothing to give
_DDP = "/torch/nn/parallel/distributed.py"


def sent_by(call: OperatorCall) -> Any:
    """What only receives may hold anything."""
    if call.name == "scatter":
        return call.arguments["input_tensors"]
    receives = call.name == "broadcast" and call.arguments["root_rank"] != call.group.rank()
    return () if receives else call.tensors


def is_error(call: OperatorCall, taint: Taint) -> bool:
    if taint.origin.is_scaled or taint.origin.cause is Cause.UNSET:  # as padding is
        return False
    if "reduce_op" in call.arguments:
        return taint.kinds != {_NEUTRAL.get(_reduction(call))}
    files = (each.f_code.co_filename for each in call_stack.positions())
    if call.name == "broadcast" and any(each.endswith(_DDP) for each in files):
        return NAN in taint.kinds  # a buffer for the least value so far begins as inf
    return not taint.is_mask


def _reduction(call: OperatorCall) -> str:
    if reduction := operators.reduction_of(call.arguments):
        return reduction
    # On torch 2.9 only the caller knows.
    frames = (e for e in call_stack.outwards(sys._getframe()) if not call_stack.is_users(e))
    given = (e.f_locals.get(name) for e in frames for name in ("op", "reduceOp"))
    named = (getattr(each, "name", each) for each in given)
    return next((e.upper() for e in named if isinstance(e, str) and e.upper() in _NEUTRAL), "")
