"""What ranks are given to run, and what comes of it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nbdist.errors import Failure
from nbdist.protocol.rpc import Call, name_of

STANDARD_LIBRARY, PACKAGES = "<standard library>", "<site-packages>"  # in an import path


T = TypeVar("T")


@dataclass(frozen=True)
class RunRequest:
    """A cell, or a call that is watched and interrupted like one."""

    code: str = ""
    call: Call[Any] | None = None
    number: int = 0  # names the cell in tracebacks: <cell 3>
    import_path: tuple[str, ...] = ()
    hooks: tuple[Call[AbstractContextManager[Any]], ...] = ()  # around it, the outermost first


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    failure: Failure | None = None
    yielded: Mapping[str, Any] = field(default_factory=dict)  # by each hook

    def report_of(self, hook: Callable[..., AbstractContextManager[T]]) -> T:
        """What a hook yielded, as it was once the hook had been left."""
        report: T = self.yielded[name_of(hook)]
        return report
