"""Lets a checkpoint load into an optimizer whose first step has failed.

torch.distributed.checkpoint loads into the state that an optimizer has, and makes a blank one by a
step on zeros. It silently does neither while there are gradients, such as a failed cell's.
"""

import weakref
from collections.abc import Callable
from functools import cache

from torch.optim import Optimizer

from nbdist.rank.c10d import hooks, torch_private
from nbdist.rank.recovery import gradients, torn
from nbdist.rank.summaries import checksums

under_way: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # such a step is none of the user's
_made: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()  # its checksum


@cache
def install() -> None:
    """Not before it is needed, since it imports much of torch."""
    hooks.wrap(*torch_private.blank_state_maker(), _around_making)


def take_back(optimizer: Optimizer) -> None:
    """Before a step. One on the failed cell's gradients is the first, and torch has counted one."""
    blank = _made.pop(optimizer, None)
    is_on_stale = blank is not None and gradients.stale_of(optimizer)
    if is_on_stale and checksums.of_state(optimizer) == blank:  # nothing has been loaded into it
        optimizer.state.clear()


def _around_making(make: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
    if optimizer.state:
        return
    aside = [(each, each.grad) for each in gradients.stale_of(optimizer)]
    if not (aside or torn.tears_of(optimizer)):
        return make(optimizer)
    with torn.mending_nothing(optimizer):
        try:
            under_way.add(optimizer)
            for parameter, _ in aside:
                parameter.grad = None
            make(optimizer)
        finally:
            under_way.discard(optimizer)
            for parameter, gradient in aside:
                parameter.grad = gradient
    _made[optimizer] = checksums.of_state(optimizer)
