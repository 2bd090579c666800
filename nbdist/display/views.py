"""Shows operations while they run, and leaves their record when they end."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from nbdist.output.transcript import Output, Shown
from nbdist.protocol.status import Note, Progress

if TYPE_CHECKING:
    from nbdist.metrics.table import ChartDisplay

QUIET_SECONDS = 0.3  # what ends sooner is shown only once, when it has ended


class View:
    """A context manager. One view may follow several operations, such as a start and a cell."""

    def __init__(self) -> None:
        self.interrupt: Callable[[], object] = lambda: None  # the operation that it follows
        self.operation = 0
        self.status = ""
        self.notes: list[Note] = []
        self.states: dict[int, str] = {}
        self.hosts: Mapping[int, str] = {}
        self.began: dict[int, float] = {}  # the age at which each rank got its first state
        self.since: dict[int, float] = {}  # and its present one
        self.outputs: dict[int, Output] = {}
        self.earlier: dict[int, Output] = {}
        self.extra_outputs: list[dict[str, str]] = []  # shown after the ranks' output; by MIME type
        self.chart: ChartDisplay | None = None  # of what the ranks have logged
        self.logs = ""
        self.error: BaseException | None = None  # what ended the `with` block
        self._opened = self._looked = time.monotonic()

    @property
    def age(self) -> float:
        return time.monotonic() - self._opened

    def update(self, progress: Progress, logs: str) -> None:
        age = self.age
        if progress.operation != self.operation:
            self.operation, self.began, self.states = progress.operation, {}, {}
        self.status, self.logs = progress.status, logs
        self.notes += [note for note in progress.notes if note not in self.notes]
        for rank, state in progress.states.items():
            self.began.setdefault(rank, self._looked - self._opened)
            if state != self.states.get(rank):
                self.since[rank] = age
        self._looked = time.monotonic()
        self.states, self.hosts = dict(progress.states), progress.hosts
        for rank, output in progress.outputs.items():
            self.outputs[rank] = _with_pictures(output, self.outputs.get(rank, Output()))
        self.earlier.update(progress.earlier)
        if progress.chart:
            from nbdist.metrics.table import ChartDisplay

            self.chart = ChartDisplay(progress.chart) if progress.chart.plots else None
        if not progress.done and age > QUIET_SECONDS:
            self.show_live()

    def say(self, status: str) -> None:
        """Show what the kernel itself is busy with."""
        self.status = status
        if self.age > QUIET_SECONDS:
            self.show_live()

    def make_way_for_prompt(self) -> None:
        """Show all that has been said, at once: the kernel is about to wait for the user."""
        self.show_live()

    def error_lines(self) -> list[str]:
        """What ended the `with` block, for a view whose thread has no cell to raise it in."""
        if self.error is None:
            return []
        render = getattr(self.error, "_render_traceback_", None)
        return render() if render else [f"{type(self.error).__name__}: {self.error}"]

    def show_live(self) -> None:
        """Draw the present state, in place of the last."""

    def show_record(self) -> None:
        """Leave what stays when the view has ended."""

    def __enter__(self) -> View:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.error = error
        if self.chart:
            self.extra_outputs.insert(0, self.chart.bundle())
        self.show_record()


def _with_pictures(new: Output, old: Output) -> Output:
    """The head sends a display's data once, and after that only its digest."""
    known = {entry.digest: entry for entry in old.entries if isinstance(entry, Shown)}
    if not known:
        return new
    head, tail = (
        tuple(known[e.digest] if isinstance(e, Shown) and not e.data else e for e in entries)
        for entries in (new.head, new.tail)
    )
    return dataclasses.replace(new, head=head, tail=tail)
