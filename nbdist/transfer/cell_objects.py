"""How functions and classes from cells arrive in another process."""

from __future__ import annotations

import importlib
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle

from nbdist import identity
from nbdist.identity import RANK_NAMES

# What cannot have been changed in place, as a model that was trained since it came.
_UNCHANGING = (types.FunctionType, type, int, float, complex, str, type(None))

_own_classes: weakref.WeakSet[type] = weakref.WeakSet()  # defined here, and since sent away
_received_classes: weakref.WeakSet[type] = weakref.WeakSet()
_from_notebook: dict[str, Any] = {}  # on a rank: what a later push may bring up to date


class Deferred:
    """Arrives as the result of a call that the receiver makes."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = (function, arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _PulledGlobals(dict[str, Any]):
    """The globals of a pulled function: what it brought along, then the notebook's names."""

    def __missing__(self, name: str) -> Any:
        return _cells()[name]


def _cells() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _globals_here() -> dict[str, Any]:
    return _cells() if identity.is_rank() else _PulledGlobals(__name__="__main__")


def _is_cell_function(value: Any) -> bool:
    names = value.__globals__ if type(value) is types.FunctionType else None
    return names is _cells() or isinstance(names, _PulledGlobals)


class CellPickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Gives a cell's functions the receiver's globals. cloudpickle would give them a copy."""

    # Without a name of ours in it, since a spawned child may be unable to import nbdist.
    receivers_globals = Deferred(vars, Deferred(importlib.import_module, "__main__"))

    def reducer_override(self, value: Any) -> Any:
        if _is_cell_function(value):
            self.globals_ref.setdefault(id(value.__globals__), self.receivers_globals)
        return super().reducer_override(value)


class PushPullPickler(CellPickler):
    """What arrives leaves the receiver's own variables and classes as they are."""

    receivers_globals = Deferred(_globals_here)

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, setter = reduced
        if _is_cell_function(value):
            is_current = value.__globals__ is _cells()
            return make, arguments, (setter, state, is_current), None, None, _set_function
        if isinstance(value, type):
            if value not in _received_classes:
                _own_classes.add(value)
            return make, arguments, (setter, state), None, None, _set_class
        return reduced


def _set_class(cls: type, packed: Any) -> None:
    setter, state = packed
    if cls not in _own_classes:  # which have only come home, and stay as they are
        _received_classes.add(cls)
        setter(cls, state)


def _set_function(function: Any, packed: Any) -> None:
    """On a rank it uses the rank's variables, and adds those that the rank lacks."""
    setter, (attributes, slots), is_current = packed
    if identity.is_rank():
        names = _cells()
        brought = {
            name: value
            for name, value in slots["__globals__"].items()
            if name not in RANK_NAMES and (name not in names or (is_current and _as_pushed(name)))
        }
        slots = {**slots, "__globals__": {}}
        assign(brought)
    setter(function, (attributes, slots))


def _as_pushed(name: str) -> bool:
    return name in _from_notebook and _from_notebook[name] is _cells()[name]


def pushed_names() -> list[str]:
    """On a rank: the variables that a later push may bring up to date."""
    return [name for name in _from_notebook if name in _cells() and _as_pushed(name)]


def assign(values: Mapping[str, Any]) -> None:
    """On a rank: set variables that came from the notebook."""
    _cells().update(values)
    for name, value in values.items():
        _from_notebook.pop(name, None)
        if isinstance(value, _UNCHANGING):
            _from_notebook[name] = value
