"""What ranks are given to run, and what comes of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import Failure

STANDARD_LIBRARY, PACKAGES = "<standard library>", "<site-packages>"  # in an import path


@dataclass(frozen=True)
class RunRequest:
    """A cell, or a function of ours that is watched and interrupted like one."""

    code: str = ""
    function: str = ""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    number: int = 0  # names the cell in tracebacks: <cell 3>
    import_path: tuple[str, ...] = ()
    # Context managers around the work, as "module:name" with keywords. What each yields is
    # returned in Outcome.reports under its name, after it has been left.
    hooks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    failure: Failure | None = None
    reports: Mapping[str, Any] = field(default_factory=dict)
