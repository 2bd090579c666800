"""Reads a tensor's gradient while another thread may be dropping it.

In `p.grad = None` torch frees the gradient, which lets go of the GIL, and only then forgets it.
To read `p.grad` in between ends the process, and that is just when another thread gets its turn.
"""

import dis
import sys
import time
from collections.abc import Callable
from itertools import chain, compress, starmap, tee
from operator import attrgetter
from types import FrameType
from typing import Any

from nbdist.rank import call_stack

_WRITES = {dis.opmap["STORE_ATTR"], dis.opmap["DELETE_ATTR"]}
_place = attrgetter("f_lasti")


def is_getter(function: Any) -> bool:
    """Of those that `__torch_function__` is given."""
    owner = getattr(function, "__self__", None)
    return getattr(owner, "__name__", "") in ("grad", "_grad") and function.__name__ == "__get__"


class GradientReader:
    def __init__(self) -> None:
        self._safe: set[tuple[FrameType, int]] | None = None  # where the other threads were

    def read(self, getter: Callable[[Any], Any], tensor: Any) -> Any:
        if not (tensor.is_leaf or tensor.retains_grad):
            return None  # as of FSDP1's views. torch would warn in the cell's output.
        while True:
            if self._safe is not None:
                # Lazy and all in C: no thread runs between seeing that none has moved and the read.
                now = map(dict.values, starmap(sys._current_frames, [()]))
                frames, same = tee(chain.from_iterable(now))
                unmoved = map(self._safe.issubset, [zip(frames, map(_place, same), strict=False)])
                if found := call_stack.at_once(list, map(getter, compress([tensor], unmoved))):
                    return found[0]
            self._safe = {(top, top.f_lasti) for top in call_stack.top_frames().values()}
            if any(starmap(_is_writing, self._safe)):
                self._safe = None
                time.sleep(0.0001)


def _is_writing(top: FrameType, place: int) -> bool:
    """Not only the top: a default device passes the write through Python, and a finalizer may."""
    return any(
        frame.f_code.co_code[place if frame is top else frame.f_lasti] in _WRITES
        for frame in call_stack.outwards(top)
        if "grad" in frame.f_code.co_names or "_grad" in frame.f_code.co_names
    )
