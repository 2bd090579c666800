"""The one state that all of a kernel's panels show, and the thread that keeps them up to date."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbdist.cluster import session
from nbdist.display import front_end
from nbdist.display.front_end import FrontEnd
from nbdist.errors import Error
from nbdist.notebook.panel import actions, form
from nbdist.notebook.panel.page import Page
from nbdist.notebook.panel.readings import Readings

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_SEND_SECONDS, _LOOK_SECONDS, _STACKS_SECONDS = 0.2, 1.0, 5.0


class _PeriodicTask:
    """Runs in a thread of its own, so that a slow answer holds up nothing else."""

    def __init__(self, seconds: float) -> None:
        self.due = 0.0
        self._seconds = seconds
        self._thread: threading.Thread | None = None

    def run_if_due(self, work: Callable[[], None]) -> None:
        if time.monotonic() >= self.due and not (self._thread and self._thread.is_alive()):
            self.due = time.monotonic() + self._seconds
            self._thread = threading.Thread(target=work, name="nbdist-panel-poll", daemon=True)
            self._thread.start()


class PanelController:
    def __init__(self, shell: InteractiveShell) -> None:
        self._pages: list[Page] = []
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None
        self._fields = form.fields()
        self._form = form.check({})
        self._task: actions.PanelTask | None = None
        self._readings: Readings | None = None
        self._status_poll, self._stacks_poll = (
            _PeriodicTask(_LOOK_SECONDS),
            _PeriodicTask(_STACKS_SECONDS),
        )
        self._cell_began: float | None = time.monotonic()  # that of the magic itself
        shell.events.register("pre_run_cell", self._enter_cell)
        shell.events.register("post_run_cell", self._leave_cell)

    def open(self, kind: FrontEnd) -> None:
        """Show a panel in the running cell."""
        with self._lock:
            page = Page(kind, front_end.cell_id(), self._take)
            # Those of an earlier run of this cell have lost their output.
            for old in [each for each in self._pages if each.replaced_by(page)]:
                self._close(old)
            self._pages.append(page)
            self._ensure_thread()

    def _enter_cell(self, _: object) -> None:
        self._cell_began = time.monotonic()

    def _leave_cell(self, _: object) -> None:
        self._cell_began = None
        self._status_poll.due = 0
        for page in self._pages:
            page.renew()  # a busy kernel could not hear it

    def _take(self, page: Page, message: dict[str, Any]) -> None:
        """A message from the browser."""
        with self._lock:
            action = message["action"]
            if action == "close":
                self._close(page)
            elif action == "shown":
                page.start_over()
            elif action in ("form", "start"):
                self._form = form.check(message["texts"])
                if action == "start" and not self._form.errors:
                    self._begin("start", functools.partial(actions.start, self._form.given))
            elif action == "interrupt":
                self._interrupt()
            elif action == "dismiss" and self._task and not self._task.running:
                self._task = None
            elif action == "stacks" and self._readings:
                self._stacks_poll.due = 0
                self._stacks_poll.run_if_due(self._readings.look_at_stacks)
            elif action in actions.ON_A_CLUSTER and self._readings:
                self._begin(action, functools.partial(actions.ON_A_CLUSTER[action], self._readings))
            self._ensure_thread()
        self._wake.set()

    def _begin(self, name: str, work: Callable[[], str]) -> None:
        def ended() -> None:
            self._status_poll.due = 0
            self._wake.set()

        if not (self._task and self._task.running):
            self._task = actions.PanelTask(name, work, ended)

    def _interrupt(self) -> None:
        if self._task and self._task.running:
            self._task.cancel()
        elif cluster := session.current():
            with contextlib.suppress(Error):  # the next look shows what is wrong with it
                cluster.interrupt()

    def _close(self, page: Page) -> None:
        self._pages = [each for each in self._pages if each is not page]
        page.close()

    def _ensure_thread(self) -> None:
        if self._thread is None and any(page.watched for page in self._pages):
            self._thread = threading.Thread(target=self._serve, name="nbdist-panel", daemon=True)
            self._thread.start()

    def _serve(self) -> None:
        while True:
            self._wake.wait(_SEND_SECONDS)
            self._wake.clear()
            with self._lock:
                began = self._cell_began
                busy = began is not None and time.monotonic() - began > _SEND_SECONDS
                pages = [page for page in self._pages if page.stays_watched(busy)]
                if not pages:
                    self._thread = None
                    if self._readings:
                        self._readings.forget()
                    return
                self._follow_cluster()
                state = self._state(busy)
                rows = self._readings.logs.fold.rows if self._readings else ()
                for page in pages:
                    page.send(state, rows, "")

    def _follow_cluster(self) -> None:
        cluster = session.current()
        if cluster is not (self._readings and self._readings.cluster):
            self._readings = Readings(cluster) if cluster else None
            self._status_poll.due = 0
            task, cause = self._task, "start" if cluster else "stop"
            if task and not task.running and (task.error or task.name != cause):
                self._task = None  # its report is about another cluster
        if readings := self._readings:
            self._status_poll.run_if_due(readings.look)
            # Stacks are wanted most when ranks wait, and then the browser cannot ask for them.
            if any(rank["state"].startswith("waiting") for rank in readings.state["ranks"]):
                self._stacks_poll.run_if_due(readings.look_at_stacks)

    def _state(self, busy: bool) -> dict[str, Any]:
        task, readings = self._task, self._readings
        state = {
            "busy": busy,
            "fields": self._fields,
            "form": {"texts": self._form.texts, "errors": self._form.errors},
            "magic": self._form.magic,
            "task": task and {
                "name": task.name,
                "running": task.running,
                "text": task.progress if task.running else task.report,
                "failed": task.failed,
                "seconds": int(task.age) if task.running else None,
            },
            "cluster": None,
            "ranks": [],
        }  # fmt: skip
        if readings:
            state.update(readings.state, stacks=readings.stacks, timings=readings.timings)
        return state
