"""How functions and classes from cells arrive on the other side of a push or a pull."""

from __future__ import annotations

import sys
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from nbdist import identity
from nbdist.identity import RANK_NAMES

# What cannot have been changed in place, as a model that was trained since it came.
_UNCHANGING = (types.FunctionType, type, int, float, complex, str, type(None))

_own_classes: weakref.WeakSet[type] = weakref.WeakSet()  # defined here, and since sent away
_received_classes: weakref.WeakSet[type] = weakref.WeakSet()
_from_notebook: dict[str, Any] = {}  # on a rank: what a later push may bring up to date


class _PulledGlobals(dict[str, Any]):
    """The globals of a pulled function: what it brought along, then the notebook's names."""

    def __missing__(self, name: str) -> Any:
        return _cells()[name]


class _ReceiversGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_here, ()


def _cells() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _globals_here() -> dict[str, Any]:
    return _cells() if identity.on_rank() else _PulledGlobals(__name__="__main__")


def reduce(value: Any, by_cloudpickle: Callable[[Any], Any], globals_ref: dict[int, Any]) -> Any:
    """cloudpickle's reduction, with our own setting of a definition's state."""
    names = value.__globals__ if type(value) is types.FunctionType else None
    from_cell = names is _cells() or isinstance(names, _PulledGlobals)
    if from_cell:
        globals_ref.setdefault(id(names), _ReceiversGlobals())
    reduced = by_cloudpickle(value)
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    make, arguments, state, _, _, setter = reduced
    if from_cell:
        return make, arguments, (setter, state, names is _cells()), None, None, _set_function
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
    if identity.on_rank():
        names = _cells()
        brought = {
            name: value
            for name, value in slots["__globals__"].items()
            if name not in RANK_NAMES and (name not in names or (is_current and _as_pushed(name)))
        }
        slots = {**slots, "__globals__": {}}
        assign(brought)
    builtins = function.__globals__.get("__builtins__")
    setter(function, (attributes, slots))
    if builtins is not None:
        function.__globals__["__builtins__"] = builtins


def _as_pushed(name: str) -> bool:
    return name in _from_notebook and _from_notebook[name] is _cells()[name]


def assign(values: Mapping[str, Any]) -> None:
    """On a rank: set variables that came from the notebook."""
    _cells().update(values)
    for name, value in values.items():
        _from_notebook.pop(name, None)
        if isinstance(value, _UNCHANGING):
            _from_notebook[name] = value
