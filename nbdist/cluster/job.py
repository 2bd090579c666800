"""What `Cluster.run` gives back for a cell in the background."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from nbdist.errors import Error


class Job:
    """A cell that runs in the background."""

    def __init__(self, interrupt: Callable[[], object], see_through: Callable[[], Any]) -> None:
        self._interrupt = interrupt
        self._result: Any = None
        self._error: BaseException | None = None
        self._raised = False
        self._ended = threading.Event()

        def work() -> None:
            try:
                self._result = see_through()
            except BaseException as error:
                self._error = error
            self._ended.set()

        threading.Thread(target=work, name="nbdist-background", daemon=True).start()

    @property
    def done(self) -> bool:
        return self._ended.is_set()

    @property
    def failed(self) -> bool:
        """Whether it has ended in an error that `wait` has not raised yet."""
        return self._error is not None and not self._raised

    def wait(self, timeout: float | None = None) -> Any:
        """Give the cell's Result, or raise its error. Interrupting the wait spares the cell."""
        if not self._ended.wait(timeout):
            raise Error(f"The background cell is still running after {timeout:g} s.")
        if self._error is not None:
            self._raised = True
            raise self._error
        return self._result

    def interrupt(self) -> None:
        if not self.done:
            self._interrupt()

    def __repr__(self) -> str:
        return f"<nbdist.Job, {'done' if self.done else 'running'}>"
