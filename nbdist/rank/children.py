"""Gives processes started by spawn or forkserver the classes and functions of the cells.

Such a child gets a script's definitions by importing the script. Cells have no file, so those that
the child needs travel with its arguments, and take their places in its own `__main__`.
"""

import collections
import importlib.machinery
import operator
import sys
import types
from multiprocessing import reduction
from typing import Any

from nbdist.transfer.cell_objects import CellPickler, Deferred


class _SpawnPickler(CellPickler):
    def __init__(self, file: Any, protocol: int | None) -> None:
        # The reducers of multiprocessing come first: they share tensors, queues and descriptors.
        sharing = dict(reduction.ForkingPickler(file).dispatch_table)
        self.dispatch_table = collections.ChainMap(sharing, CellPickler.dispatch_table)
        super().__init__(file, protocol)
        self.definitions: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        is_definition = issubclass(type(value), type | types.FunctionType)
        if is_definition and vars(sys.modules["__main__"]).get(name := value.__name__) is value:
            self.definitions[name] = value
        return super().reducer_override(value)


def dump(obj: Any, file: Any, protocol: int | None = None) -> None:
    """In place of `multiprocessing.reduction.dump`, which packs a process for its start."""
    pickler = _SpawnPickler(file, protocol)
    # The child names these classes when it sends their instances back. They are all known by the
    # time that the pickler has passed the process.
    naming = Deferred(dict.update, pickler.receivers_globals, pickler.definitions)
    pickler.dump(Deferred(operator.getitem, (obj, naming), 0))


def spare_the_script() -> None:
    """In an exported script: have children get its definitions in this way too, and not run it."""
    vars(reduction)["dump"] = dump
    # multiprocessing never imports a module of this name.
    sys.modules["__main__"].__spec__ = importlib.machinery.ModuleSpec("__main__", None)
