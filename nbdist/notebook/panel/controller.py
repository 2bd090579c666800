"""A kernel's panels, the one state that they show, and the thread that keeps them up to date."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from nbdist.cluster import session
from nbdist.display import front_end
from nbdist.display.front_end import FrontEnd
from nbdist.display.widgets.channel import WidgetChannel
from nbdist.errors import Error
from nbdist.notebook.panel import actions
from nbdist.notebook.panel.readings import Readings

_SEND_SECONDS, _LOOK_SECONDS, _STACKS_SECONDS = 0.2, 1.0, 5.0

# A browser that has been closed cannot say so. One that is open renews this twice a minute, or
# once a minute from a tab in the background.
LEASE_SECONDS = 150.0

_SAVED = (
    "The nbdist panel shows here while its kernel runs. "
    "It needs anywidget in the Jupyter server's environment too."
)


class Page(WidgetChannel):
    """One panel in a notebook, and whether anyone still looks at it."""

    def __init__(
        self, kind: FrontEnd, cell: str | None, act: Callable[[Page, dict[str, Any]], None]
    ) -> None:
        super().__init__(["form.js", "table.js", "panel.js"], kind)
        self._model.on_msg(lambda _, message, buffers: act(self, message))
        self.watched = True
        self._cell = cell
        self._heard_at = time.monotonic()
        self._run_over = False  # whether the cell that opened it has ended
        self._handle = display(self.output(_SAVED), raw=True, display_id=True)

    def replaced_by(self, new: Page) -> bool:
        return self._run_over and self._cell is not None and self._cell == new._cell

    def renew(self) -> None:
        self._heard_at, self._run_over = time.monotonic(), True

    def stays_watched(self, busy: bool) -> bool:
        if self.watched and not busy and time.monotonic() - self._heard_at > LEASE_SECONDS:
            self.watched = False
        return self.watched

    def close(self) -> None:
        self._handle.update({"text/plain": "The nbdist panel is closed."}, raw=True)
        super().close()

    def hear(self, action: str) -> None:
        self._heard_at, self.watched = time.monotonic(), action != "gone"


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
        self._fields = actions.form_fields()
        self._form = actions.check_form({})
        self._task: actions.PanelTask | None = None
        self._readings: Readings | None = None
        self._status_poll = _PeriodicTask(_LOOK_SECONDS)
        self._stacks_poll = _PeriodicTask(_STACKS_SECONDS)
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
        page.hear(action := message["action"])
        with self._lock:
            if action == "close":
                self._close(page)
            elif action == "shown":
                page.start_over()
            elif action in ("form", "start"):
                self._form = actions.check_form(message["texts"])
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
        state: dict[str, Any] = {
            "busy": busy,
            "fields": self._fields,
            "form": {"texts": self._form.texts, "errors": self._form.errors},
            "magic": self._form.magic,
            "task": self._task and self._task.to_json(),
            "cluster": None,
            "ranks": [],
        }
        if readings := self._readings:
            state.update(readings.state, stacks=readings.stacks, timings=readings.timings)
        return state
