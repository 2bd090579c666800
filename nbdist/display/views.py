"""Shows operations while they run, and leaves their record when they end."""

from __future__ import annotations

import sys
import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from nbdist.reports import Note, Progress

if TYPE_CHECKING:
    from nbdist.transcript import Output

QUIET_SECONDS = 0.3  # what ends sooner is shown only once, when it has ended


class View(ABC):
    """A context manager. One view may follow several operations, such as a start and a cell."""

    def __init__(self) -> None:
        self.status = ""
        self.notes: list[Note] = []
        self.states: dict[int, str] = {}
        self.outputs: dict[int, Output] = {}
        self.earlier: dict[int, Output] = {}
        self.logs = ""
        self._opened = time.monotonic()

    @property
    def age(self) -> float:
        return time.monotonic() - self._opened

    def update(self, progress: Progress, logs: str) -> None:
        self.status, self.logs = progress.status, logs
        self.notes += [note for note in progress.notes if note not in self.notes]
        self.states = dict(progress.states)
        self.outputs.update(progress.outputs)
        self.earlier.update(progress.earlier)
        if not progress.done and self.age > QUIET_SECONDS:
            self.show_live()

    def say(self, status: str) -> None:
        """Show what the kernel itself is busy with."""
        self.status = status
        if self.age > QUIET_SECONDS:
            self.show_live()

    @abstractmethod
    def show_live(self) -> None: ...

    @abstractmethod
    def show_record(self) -> None: ...

    def __enter__(self) -> View:
        return self

    def __exit__(self, *_: object) -> None:
        self.show_record()


def open_view(owns_cell: bool = False) -> View:
    """The view for this front end. With `owns_cell`, nothing else has output in the cell."""
    ipython = sys.modules.get("IPython")
    if ipython and getattr(ipython.get_ipython(), "kernel", None):
        from nbdist.display.notebook_view import NotebookView

        return NotebookView(owns_cell)
    from nbdist.display.terminal_view import TerminalView

    return TerminalView()
