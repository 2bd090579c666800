"""Something that the panel has asked for. It runs in a thread, so the kernel stays free."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from nbdist.display.current_view import redirected
from nbdist.display.text import labelled, without_colours
from nbdist.display.views import View
from nbdist.errors import Error, Interrupted
from nbdist.output.folding import fold_bounded
from nbdist.protocol.status import Progress


class PanelTask(View):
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
        """The board reads its state."""

    def show_record(self) -> None:
        """The board reads its report."""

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
