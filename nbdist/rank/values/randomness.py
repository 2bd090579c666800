"""Keeps a peek from moving the random streams that the running cell draws from."""

import dis
import random
import re
import sys
from types import FrameType, ModuleType
from typing import Any

import torch

from nbdist.rank.values.alone import Refused
from nbdist.rank.values.evaluate import is_users

_SEEDS = re.compile(r"(manual_)?seed(_all)?|set_rng_state(_all)?|fork_rng")


def draw(operator: Any, given: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
    """From a generator of its own. The cell's cannot be put back while the cell draws from it."""
    if given.get("dropout_p", 0 if "attention" in operator.name() else None) == 0:
        return operator(**given)
    device = given.get("device") or (tensors[0].device if tensors else "cpu")
    named = given.get("generator")
    generator = named.clone_state() if named else torch.Generator(device)
    try:
        return operator.overloadpacket(**{**given, "generator": generator})
    except RuntimeError:  # it takes none
        raise refusal() from None


def watch(frame: FrameType, event: str, function: Any) -> None:
    """Sees each call, as a function for `sys.setprofile` does."""
    code, shared = frame.f_code, getattr(random.random, "__self__", None)
    if event == "c_call":
        is_draw = getattr(function, "__self__", None) is shared and function.__name__ != "getstate"
    elif event != "call":
        return
    elif code.co_filename.endswith(("/torch/random.py", "/torch/cuda/random.py")):
        is_draw = bool(_SEEDS.fullmatch(code.co_name))
    else:
        is_draw = is_users(frame) and _names_numpys_generator(frame)
    if is_draw:
        raise refusal()


def _names_numpys_generator(frame: FrameType) -> bool:
    """No event tells of a call into Cython, so this looks for the likes of `np.random.rand`."""
    numpy = sys.modules.get("numpy.random")
    if not numpy or not any(name in numpy.mtrand.__all__ for name in frame.f_code.co_names):
        return False
    value = None
    for each in dis.get_instructions(frame.f_code):
        if each.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            value = frame.f_globals.get(each.argval)
        else:
            is_step = each.opname in ("LOAD_ATTR", "LOAD_METHOD") and type(value) is ModuleType
            value = vars(value).get(each.argval) if is_step else None
        name = each.argval if isinstance(each.argval, str) else ""
        if name in numpy.mtrand.__all__ and name.islower() and value is getattr(numpy, name, 0):
            return not name.startswith("get_")
    return False


def refusal() -> Refused:
    return Refused(
        "The expression would change the random numbers that the cell gets, and peek only reads.\n"
        "Once the ranks are idle, use show, which puts the random states back."
    )
