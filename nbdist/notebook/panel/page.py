"""One panel in a notebook, and whether anyone still looks at it."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from typing import Any

from IPython.display import publish_display_data

from nbdist.display.front_end import FrontEnd
from nbdist.display.widgets.channel import WidgetChannel

# A browser that has been closed cannot say so. One that is open renews this twice a minute, or
# once a minute from a tab in the background.
LEASE_SECONDS = 150.0

_SAVED = (
    "The nbdist panel shows here while its kernel runs. "
    "It needs anywidget in the Jupyter server's environment too."
)


class Page(WidgetChannel):
    def __init__(
        self, kind: FrontEnd, cell: str | None, act: Callable[[Page, dict[str, Any]], None]
    ) -> None:
        super().__init__(["form.js", "table.js", "panel.js"], kind, self._take)
        self.watched = True
        self._act = act
        self._cell = cell
        self._heard = time.monotonic()
        self._run_over = False  # whether the cell that opened it has ended
        self._transient = {"display_id": secrets.token_hex(8)}
        publish_display_data(self.output(_SAVED), transient=self._transient)

    def replaced_by(self, new: Page) -> bool:
        return self._run_over and self._cell is not None and self._cell == new._cell

    def renew(self) -> None:
        self._heard, self._run_over = time.monotonic(), True

    def stays_watched(self, busy: bool) -> bool:
        if self.watched and not busy and time.monotonic() - self._heard > LEASE_SECONDS:
            self.watched = False
        return self.watched

    def close(self) -> None:
        closed = {"text/plain": "The nbdist panel is closed."}
        publish_display_data(closed, transient=self._transient, update=True)
        super().close()

    def _take(self, message: dict[str, Any]) -> None:
        self._heard = time.monotonic()
        self.watched = message["action"] != "gone"
        self._act(self, message)
