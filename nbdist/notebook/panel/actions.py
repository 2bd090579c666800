"""What the panel's buttons do. Each action gives a line that says how it went."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

from nbdist.cluster import session
from nbdist.cluster.dry_run import describe_start
from nbdist.display.current_view import redirected
from nbdist.display.status import headline
from nbdist.display.text import labelled, without_colours
from nbdist.display.views import View
from nbdist.errors import Error, Interrupted
from nbdist.notebook.panel.readings import Readings
from nbdist.options import presets
from nbdist.output.folding import fold_bounded
from nbdist.protocol.status import Progress


def start(given: Mapping[str, Any]) -> str:
    if (options := presets.resolve(given)).dry_run:
        said: list[str] = []
        describe_start(options, said.append)
        return "\n".join(said)
    return f"Started {headline(session.ensure(given).status())}."


def _restart(readings: Readings) -> str:
    readings.cluster.restart()
    return f"Restarted {headline(readings.cluster.status())}."


def _stop(readings: Readings) -> str:
    elsewhere = readings.cluster.is_driven_elsewhere()
    readings.cluster.stop()
    return "Another kernel drives the cluster, so it was left running." if elsewhere else "Stopped."


def _p2p(readings: Readings) -> str:
    readings.timings = readings.cluster.p2p().html()
    return ""


def _collectives(readings: Readings) -> str:
    readings.timings = readings.cluster.collectives().html()
    return ""


ON_A_CLUSTER: Mapping[str, Callable[[Readings], str]] = {
    "heal": lambda readings: readings.cluster.heal(),
    "resize": lambda readings: readings.cluster.resize(),
    "restart": _restart,
    "stop": _stop,
    "p2p": _p2p,
    "collectives": _collectives,
}


class PanelTask(View):
    """An action under way. It runs in a thread, so the kernel stays free."""

    def __init__(self, name: str, work: Callable[[], str], on_end: Callable[[], None]) -> None:
        super().__init__()
        self.name = name
        self.running = True
        self.report = ""
        self.failed = False
        self._work = work
        self._on_end = on_end
        self._cancels = self._cancels_passed_on = 0
        threading.Thread(target=self._run, name="nbdist-panel-task", daemon=True).start()

    @property
    def progress(self) -> str:
        """With the notes, since one may be the command with which nodes join."""
        return "\n".join([*(note.text for note in self.notes), self.status]).strip()

    def cancel(self) -> None:
        self._cancels += 1

    def update(self, progress: Progress, logs: str) -> None:
        super().update(progress, logs)
        if not progress.done and self._cancels_passed_on < self._cancels:
            self._cancels_passed_on += 1
            with contextlib.suppress(Error):  # the next look reports a head that is gone
                self.interrupt()

    def show_live(self) -> None:
        """The controller reads its state."""

    def show_record(self) -> None:
        """The controller reads its report."""

    def _run(self) -> None:
        try:
            with redirected(self):
                said = [self._work()]
        except (Exception, KeyboardInterrupt) as error:
            self.error, self.failed = error, not isinstance(error, Interrupted)
            said = self.error_lines()
        printed = [labelled(each, self.logs)[:-1] for each in fold_bounded(self.outputs)[-20:]]
        lines = [*(note.text for note in self.notes), *printed, *said]
        self.report = without_colours("\n".join(lines)).strip()
        self.running = False
        self._on_end()
