"""Where an operator runs: in which module and on which line, or in which one's backward pass."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch.nn import Module

from nbdist.rank import call_stack
from nbdist.rank.c10d import torch_private
from nbdist.rank.call_stack import Position

_REMEMBERED = 2**16  # nodes of autograd
_UNNOTED = 4  # nodes that autograd may add after an operator, as for a write to a view


class OperatorSite(NamedTuple):
    """It keeps no tensor alive."""

    modules: tuple[weakref.ref[Module], ...] = ()  # outermost first
    lines: tuple[Position, ...] = ()  # the user's, likewise
    node: str = ""  # in a backward pass. The rest is then where the forward pass made this node.
    called: Position | None = None  # the user's line in that pass: a hook's, or a Function's

    def live_modules(self) -> list[Module]:
        return [module for each in self.modules if (module := each()) is not None]


class _BackwardPass(NamedTuple):
    thread: int  # that began it, and has made its nodes
    depth: int  # of modules, at its start
    lines: int  # of the user's on the stack, likewise


class Sites:
    def __init__(self) -> None:
        self.passes: list[_BackwardPass] = []  # checkpointing nests them
        self._modules: list[weakref.ref[Module]] = []
        # Each thread numbers its own nodes.
        self._of_nodes: dict[int, OrderedDict[int, OperatorSite]] = defaultdict(OrderedDict)
        self._noted = {threading.get_ident(): torch_private.newest_node_number()}

    def enter(self, module: Module) -> None:
        self._modules.append(weakref.ref(module))

    def leave(self, module: Module) -> None:
        """And the modules inside it, whose hooks an interrupt has skipped."""
        for depth in reversed(range(len(self._modules))):
            if self._modules[depth]() is module:
                del self._modules[depth:]
                return

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        site = self.of_stack()
        self.passes.append(_BackwardPass(threading.get_ident(), len(site.modules), len(site.lines)))
        try:
            yield
        finally:
            self.passes.pop()

    def note_operator(self) -> None:
        """autograd has made an operator's node, if it needs one, just before it runs."""
        thread, number = threading.get_ident(), torch_private.newest_node_number()
        if self._noted.get(thread) != number:
            self._noted[thread], known = number, self._of_nodes[thread]
            known[number] = self.of_stack()
            if len(known) > _REMEMBERED:
                known.popitem(last=False)

    def of_stack(self) -> OperatorSite:
        lines = tuple(filter(call_stack.is_users, call_stack.positions()))
        return OperatorSite(tuple(self._modules), lines)

    def of_operator(self) -> OperatorSite:
        here, node = self.of_stack(), torch_private.running_node()
        # A module that runs in a backward pass repeats its forward one.
        if not (node and self.passes) or len(here.modules) > self.passes[-1].depth:
            return here
        (name, number), (thread, _, lines) = node, self.passes[-1]
        sites = (self._of_nodes[thread].get(number - back) for back in range(_UNNOTED))
        called = here.lines[-1] if len(here.lines) > lines else None
        return next(filter(None, sites), OperatorSite())._replace(node=name, called=called)
