"""Gives processes started by spawn or forkserver the classes and functions of the cells.

Such a child gets a script's definitions by importing the script. Cells have no file, so those that
the child needs travel with its arguments, and take their places in its own `__main__`.
"""

from __future__ import annotations

import collections
import importlib
import importlib.machinery
import operator
import sys
import types
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import cloudpickle


class _Call:
    """Arrives as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: Any, protocol: int | None) -> None:
        # The reducers of multiprocessing come first: they share tensors, queues and descriptors.
        sharing = dict(reduction.ForkingPickler(file).dispatch_table)
        self.dispatch_table = collections.ChainMap(sharing, cloudpickle.CloudPickler.dispatch_table)
        super().__init__(file, protocol)
        self._namespace = vars(sys.modules["__main__"])
        self.childs_namespace = _Call(vars, _Call(importlib.import_module, "__main__"))
        self.globals_ref[id(self._namespace)] = self.childs_namespace
        self.definitions: dict[str, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        is_definition = issubclass(type(value), type | types.FunctionType)
        if is_definition and self._namespace.get(name := value.__name__) is value:
            self.definitions[name] = value
        return super().reducer_override(value)


def dump(obj: Any, file: Any, protocol: int | None = None) -> None:
    """In place of `multiprocessing.reduction.dump`, which packs a process for its start."""
    pickler = _Pickler(file, protocol)
    # The child names these classes when it sends their instances back. They are all known by the
    # time that the pickler has passed the process.
    naming = _Call(dict.update, pickler.childs_namespace, pickler.definitions)
    pickler.dump(_Call(operator.getitem, (obj, naming), 0))


def spare_the_script() -> None:
    """In an exported script: have children get its definitions in this way too, and not run it."""
    vars(reduction)["dump"] = dump
    # multiprocessing never imports a module of this name.
    sys.modules["__main__"].__spec__ = importlib.machinery.ModuleSpec("__main__", None)
