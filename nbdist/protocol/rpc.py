"""Calls between processes."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    """Run a function in another process. A Reply with the same id answers it."""

    id: int
    function: str  # "module:name"; for an agent, the name of a method
    kwargs: Mapping[str, Any]
    side: bool = False  # on a rank: use the side thread, which answers during a cell


@dataclass(frozen=True)
class Reply:
    id: int
    value: Any = None
    error: BaseException | None = None


def resolve(function: str) -> Callable[..., Any]:
    """The function that `module:name` stands for."""
    module, _, name = function.partition(":")
    found: Callable[..., Any] = getattr(importlib.import_module(module), name)
    return found
