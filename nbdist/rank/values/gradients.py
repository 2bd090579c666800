"""Reads a tensor's gradient while another thread may be dropping it.

In `p.grad = None` torch frees the gradient, which lets go of the GIL, and only then forgets it.
To read `p.grad` in between ends the process, and that is just when another thread gets its turn.
"""

import dis
import sys
import threading
import time
from collections.abc import Callable
from itertools import chain, compress, starmap, tee
from operator import attrgetter
from types import FrameType
from typing import Any

_WRITES = {dis.opmap["STORE_ATTR"], dis.opmap["DELETE_ATTR"]}
_place = attrgetter("f_lasti")


def is_getter(function: Any) -> bool:
    """Of those that `__torch_function__` is given."""
    owner = getattr(function, "__self__", None)
    return getattr(owner, "__name__", "") in ("grad", "_grad") and function.__name__ == "__get__"


def read(getter: Callable[[Any], Any], tensor: Any) -> Any:
    while True:
        tops = sys._current_frames()
        del tops[threading.get_ident()]
        places = {(frame, frame.f_lasti) for frame in tops.values()}
        if not any(starmap(_is_writing, places)):
            # Lazy and all in C, so no thread runs between seeing that none has moved and the read.
            now = map(dict.values, starmap(sys._current_frames, [()]))
            frames, same = tee(chain.from_iterable(now))
            unmoved = map(places.issubset, [zip(frames, map(_place, same), strict=False)])
            for gradient in map(getter, compress([tensor], unmoved)):
                return gradient
        time.sleep(0.0001)


def _is_writing(frame: FrameType | None, place: int) -> bool:
    while frame:
        code = frame.f_code
        if ("grad" in code.co_names or "_grad" in code.co_names) and code.co_code[place] in _WRITES:
            return True
        frame = frame.f_back
        place = frame.f_lasti if frame else 0
    return False
