"""`nbdist.log`: checks what it is given, and hands it to this process's recorder.

It also runs in plain scripts, so it imports torch only where something else has.
"""

from __future__ import annotations

import numbers
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

from nbdist.protocol.metrics import LARGEST_STEP
from nbdist.rank.metrics import recorder

_tensors: Any = None  # the module, once there is torch


def log(
    values: Mapping[str, Any] | None = None, /, *, step: int | None = None, **named: Any
) -> None:
    """Add a point for each name to the cell's chart: `nbdist.log(loss=loss, lr=lr)`.

    A value is a number or a tensor with one element. The call does not wait for the GPU. A dict as
    the first argument allows names such as "train/loss". Without `step`, each name counts on from
    its last. In a script, it prints a line now and then.
    """
    if _tensors is not None and _tensors.is_compiling():
        _tensors.break_graph()
    if values is not None:
        named, step = _merged(values, named, step)
    if not named:
        raise TypeError("nbdist.log got no values.\nName one, as in nbdist.log(loss=loss).")
    if step is not None and (type(step) is not int or abs(step) > LARGEST_STEP):
        step = _whole(step)
    points = {}
    for name, value in named.items():
        if type(value) is not float:
            name, value = _scalar(name, value)
        if value is not None:
            points[name] = value
    (recorder.current or recorder.begin()).add(points, step)


def _merged(values: Any, named: dict[str, Any], step: Any) -> tuple[dict[str, Any], Any]:
    if not isinstance(values, Mapping):
        raise TypeError(
            f"nbdist.log got a {type(values).__name__} without a name.\n"
            'Write nbdist.log(loss=loss), or nbdist.log({"train/loss": loss}).'
        )
    merged = {**values, **named}
    if len(merged) < len(values) + len(named) or (step is not None and "step" in merged):
        twice = next(name for name in (*named, "step") if name in values)
        raise TypeError(f"nbdist.log got {twice!r} both in the dict and by keyword.\nGive it once.")
    return merged, merged.pop("step", step)


def _whole(step: Any) -> int:
    number: Any = _scalar("step", step)[1] if _is_tensor(step) and step.is_cpu else step
    if isinstance(number, bool) or not issubclass(type(number), numbers.Real):
        raise TypeError(
            f"nbdist.log got a {type(step).__name__} as its step, which must be a whole number on "
            "the host.\nGive an int, or leave it out."
        )
    if not abs(number) <= LARGEST_STEP or number % 1:
        raise ValueError(
            f"nbdist.log got step={reprlib.repr(step)}, but a step is a whole number of at most "
            "15 digits.\nGive an int, or leave it out."
        )
    return int(number)


def _scalar(name: str, value: Any) -> tuple[str, Any]:
    """The name to chart it under, and a float, a value on a GPU, or None for another rank's."""
    if _is_tensor(value):
        return _tensors.scalar(name, value)  # type: ignore[no-any-return]
    number = value.item() if getattr(value, "size", None) == 1 else value  # NumPy's
    if not isinstance(number, numbers.Real):
        raise TypeError(
            f"nbdist.log got a {type(value).__name__} for {name!r}.\n"
            "Give a number, or a tensor with one element."
        )
    return name, float(number)


def _is_tensor(value: Any) -> bool:
    if _tensors is None:
        _meet_torch()
    return _tensors is not None and isinstance(value, _tensors.Tensor)


def _meet_torch() -> None:
    global _tensors
    if "torch" in sys.modules:
        from nbdist.rank.metrics import tensors

        tensors.keep_uncompiled(log)
        _tensors = tensors


_meet_torch()
