"""In a notebook: output that is redrawn while the ranks run, and then gives way."""

from __future__ import annotations

import html
import secrets
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from IPython.display import clear_output, publish_display_data

from nbdist.display import front_end, record
from nbdist.display.front_end import FrontEnd
from nbdist.display.live_fold import LiveFold
from nbdist.display.text import labelled, without_colours
from nbdist.display.views import View
from nbdist.output.ansi import RESET
from nbdist.output.transcript import Output
from nbdist.protocol.status import Note

if TYPE_CHECKING:
    from nbdist.display.widgets.cell import CellWidget

_LIVE_LINES, _LIVE_WIDTH, _LIVE_CHARACTERS = 100, 1000, 30_000
_REDRAW_SECONDS = 0.09
_BYTES_PER_SECOND = 250_000
_WIDGET_SECONDS = 0.6  # a widget for less time than this would only be a flicker
# Text goes with a widget, for a page that cannot load it. One that can hides the text.
_STAND_IN_DELAY, _STAND_IN_SECONDS, _STAND_IN_LINES = 1.5, 1.0, 20


class _Place:
    """An output that can be replaced later, from any thread."""

    def __init__(self) -> None:
        # It starts empty, for nbval, which ignores updates and would compare it.
        self._transient = {"display_id": secrets.token_hex(8)}
        self._data: Mapping[str, Any] = {}
        publish_display_data({}, transient=self._transient)

    def show(self, data: Mapping[str, Any]) -> int:
        """Gives roughly how many bytes that took."""
        if data == self._data:
            return 0
        self._data = data
        publish_display_data(dict(data), transient=self._transient, update=True)
        return len(str(data))


class NotebookView(View):
    def __init__(self, owns_cell: bool, background: bool = False) -> None:
        super().__init__()
        self._owns_cell = owns_cell
        self._background = background
        self._front_end = front_end.detect()
        self._fold = LiveFold()
        self._widget: CellWidget | None = None
        self._widget_place: _Place | None = None
        self._text_place: _Place | None = None
        self._next_draw = self._next_text = 0.0
        self._widget_due = _WIDGET_SECONDS
        if background:
            if self._front_end is not FrontEnd.TEXT:
                self._widget_place = _Place()
            self._text_place = _Place()

    def show_live(self) -> None:
        began = time.monotonic()
        if began < self._next_draw:
            return
        self._fold.update(self.outputs, began)
        if self._front_end is FrontEnd.TEXT:
            sent = self._show_text({"text/plain": self._live_text(_LIVE_LINES)})
        else:
            sent = self._show_widget()
        # Folding many ranks takes time, of which the kernel spends a fifth at most.
        busy = time.monotonic() - began
        self._next_draw = began + max(_REDRAW_SECONDS, 5 * busy, min(3, sent / _BYTES_PER_SECOND))

    def make_way_for_prompt(self) -> None:
        self._owns_cell = False  # the dialogue stays in the cell
        self._next_draw = self._next_text = self._widget_due = 0.0
        self.show_live()

    def show_record(self) -> None:
        parts = self._record()
        if self._widget_place:
            self._widget_place.show({"text/plain": ""})
        if self._widget:
            self._widget.close()
        if self._background:
            texts = [part.text if isinstance(part, Note) else part for part in parts]
            data = record.as_one_output([*texts, *self.error_lines()], self.logs)
            self._show_text(record.with_extra_outputs(data, self.extra_outputs))
            return
        if self._text_place:
            self._text_place.show({"text/plain": ""})
        if self._owns_cell and (self._text_place or self._widget_place):
            clear_output(wait=bool(parts or self.extra_outputs))
        for part in parts:
            if isinstance(part, Note):
                record.publish_notes([part])
            else:
                record.publish_outputs(part, self.logs)
        for exhibit in self.extra_outputs:
            publish_display_data(exhibit)

    def _record(self) -> list[Note | Mapping[int, Output]]:
        parts: list[Note | Mapping[int, Output]] = list(self.notes)
        earlier = any(output.entries for output in self.earlier.values())
        if earlier:
            parts += [Note("Since the last cell:"), self.earlier]
        if any(output.entries for output in self.outputs.values()):
            parts += [Note("In this cell:"), self.outputs] if earlier else [self.outputs]
        return parts

    def _show_widget(self) -> int:
        if self._widget is None:
            if self.age < self._widget_due:
                return 0
            from nbdist.display.widgets.cell import CellWidget

            self._widget = CellWidget(self._front_end)
            self._widget_place = self._widget_place or _Place()
            self._widget_place.show(self._widget.output(""))
            self._next_text = self.age + _STAND_IN_DELAY
        sent = self._widget.follow(self, self._fold.rows)
        if self.age >= self._next_text:
            self._next_text = self.age + _STAND_IN_SECONDS
            text = self._live_text(_STAND_IN_LINES)
            markup = f'<pre class="nbdist-stand-in">{html.escape(without_colours(text))}</pre>'
            sent += self._show_text({"text/plain": text, "text/html": markup})
        return sent

    def _show_text(self, data: Mapping[str, str]) -> int:
        if not (self._text_place or data["text/plain"]):
            return 0
        self._text_place = self._text_place or _Place()
        return self._text_place.show(data)

    def _live_text(self, most: int) -> str:
        rows = self._fold.rows
        lines = "".join(labelled(row, self.logs) for row in rows[-most:]).split("\n")[:-1]
        shown = [_clip(line) for line in lines[-most:]]
        while sum(map(len, shown)) > _LIVE_CHARACTERS:
            del shown[0]
        if len(shown) < max(len(lines), len(rows)):
            shown.insert(0, "… earlier lines follow when the cell ends")
        status = [f"{self.status} ({self.age:.0f} s)"] if self.status else []
        return "\n".join([*(note.text for note in self.notes), *shown, *status])


def _clip(line: str) -> str:
    if len(line) <= _LIVE_WIDTH:
        return line
    return line[:_LIVE_WIDTH] + (RESET if "\x1b" in line else "") + " …"
