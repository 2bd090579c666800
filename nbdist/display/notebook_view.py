"""In a notebook: one output that is redrawn while the ranks run, and then gives way."""

from __future__ import annotations

import secrets
import time
from collections.abc import Mapping

from IPython.display import clear_output, publish_display_data

from nbdist.display import record
from nbdist.display.folding import fold, items_of
from nbdist.display.text import labelled
from nbdist.display.views import View
from nbdist.reports import Note

_LIVE_LINES = 100
_LIVE_WIDTH = 1000
_REDRAW_SECONDS = 0.09


class NotebookView(View):
    def __init__(self, owns_cell: bool) -> None:
        super().__init__()
        self._owns_cell = owns_cell
        self._display_id: str | None = None
        self._drawn = ""
        self._next_draw = 0.0

    def show_live(self) -> None:
        began = time.monotonic()
        if began < self._next_draw:
            return
        text = self._live_text()
        if text != self._drawn:
            self._drawn = text
            self._draw({"text/plain": text})
        # Folding many ranks takes time, of which the kernel spends a fifth at most.
        self._next_draw = began + max(_REDRAW_SECONDS, 5 * (time.monotonic() - began))

    def show_record(self) -> None:
        if self._display_id:
            self._draw({"text/plain": ""})
            if self._owns_cell:
                clear_output(wait=bool(self.notes or self.earlier or self._has_output()))
        record.publish_notes(self.notes)
        if self.earlier:
            record.publish_notes([Note("Since the last cell:")])
            record.publish_outputs(self.earlier, self.logs)
            record.publish_notes([Note("In this cell:")] if self._has_output() else [])
        record.publish_outputs(self.outputs, self.logs)

    def _has_output(self) -> bool:
        return any(output.entries for output in self.outputs.values())

    def _live_text(self) -> str:
        folded = fold({rank: items_of(output) for rank, output in self.outputs.items()})
        if len(folded) > _LIVE_LINES:
            # The end of each rank's output, not just that of the last rank.
            each = max(1, _LIVE_LINES // len({tuple(f.ranks) for f in folded}))
            left = dict.fromkeys((tuple(f.ranks) for f in folded), each)
            latest = []
            for entry in reversed(folded):
                left[tuple(entry.ranks)] -= 1
                if left[tuple(entry.ranks)] >= 0:
                    latest.append(entry)
            folded, skipped = latest[::-1], ["… earlier lines follow when the cell ends"]
        else:
            skipped = []
        lines = [line for each in folded for line in labelled(each, self.logs).splitlines()]
        status = [f"{self.status} ({self.age:.0f} s)"] if self.status else []
        clipped = [line[:_LIVE_WIDTH] for line in lines[-2 * _LIVE_LINES :]]
        return "\n".join([*(note.text for note in self.notes), *skipped, *clipped, *status])

    def _draw(self, data: Mapping[str, str]) -> None:
        if self._display_id is None:
            # It starts empty, for nbval, which ignores updates and would compare it.
            self._display_id = secrets.token_hex(8)
            publish_display_data({}, transient={"display_id": self._display_id})
        publish_display_data(dict(data), transient={"display_id": self._display_id}, update=True)
