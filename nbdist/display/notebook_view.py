"""In a notebook: output that is redrawn while the ranks run, and the record that they leave."""

from __future__ import annotations

import html
import itertools
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from IPython.display import clear_output, display, publish_display_data

from nbdist.display import front_end
from nbdist.display.front_end import FrontEnd
from nbdist.display.views import View
from nbdist.output.ansi import clip, without_colours
from nbdist.output.folding import Folded, LiveFold, fold_bounded, labelled
from nbdist.output.transcript import Output, Shown
from nbdist.protocol.status import Note
from nbdist.text.ranges import label

if TYPE_CHECKING:
    from nbdist.display.widgets.channel import CellWidget
    from nbdist.metrics.table import ChartDisplay

_LIVE_LINES, _LIVE_WIDTH, _LIVE_CHARACTERS = 100, 1000, 30_000
_REDRAW_SECONDS = 0.09
_BYTES_PER_SECOND, _CHART_BYTES_PER_SECOND = 250_000, 100_000
_WIDGET_SECONDS = 0.6  # a widget for less time than this would only be a flicker
# Text goes with a widget, for a page that cannot load it. One that can hides the text.
_STAND_IN_DELAY, _STAND_IN_SECONDS, _STAND_IN_LINES = 1.5, 1.0, 20
_MOST_MESSAGES = 100  # for text; the server drops output above a rate


class _Place:
    """An output that can be replaced later, from any thread."""

    def __init__(self) -> None:
        # It starts empty, for nbval, which ignores updates and would compare it.
        self._handle = display(display_id=True)
        self._data: Mapping[str, Any] = {}

    def show(self, data: Mapping[str, Any]) -> int:
        """Gives roughly how many bytes that took."""
        if data == self._data:
            return 0
        self._data = data
        self._handle.update(dict(data), raw=True)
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
        self._chart_place: _Place | None = None
        self._chart_drawn: ChartDisplay | None = None
        self._next_draw = self._next_text = self._next_chart = 0.0
        self._notes_drawn = 0
        self._widget_due = _WIDGET_SECONDS
        if background:
            if self._front_end is not FrontEnd.TEXT:
                self._widget_place, self._chart_place = _Place(), _Place()
            self._text_place = _Place()

    def show_live(self) -> None:
        began = time.monotonic()
        if len(self.notes) > self._notes_drawn:  # one may say what the next interrupt will cost
            self._notes_drawn, self._next_draw, self._next_text = len(self.notes), 0.0, 0.0
        if began < self._next_draw:
            return
        self._fold.update(self.outputs, began)
        if self._front_end is FrontEnd.TEXT:
            sent = self._show_text(self._with_chart(self._live_text(_LIVE_LINES)))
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
        if self._chart_place:
            self._chart_place.show({"text/plain": ""})
        if self._background:
            parts += map(Note, self.error_lines())
            self._show_text(self._as_one_output(parts))
            return
        if self._text_place:
            self._text_place.show({"text/plain": ""})
        if self._owns_cell and (self._text_place or self._widget_place):
            clear_output(wait=bool(parts or self.extra_outputs))
        for part in parts:
            if isinstance(part, Note):
                _publish_note(part)
            else:
                _publish_outputs(part, self.logs)
        for extra in self.extra_outputs:
            publish_display_data(extra)

    def _record(self) -> list[Note | Mapping[int, Output]]:
        parts: list[Note | Mapping[int, Output]] = list(self.notes)
        earlier = any(output.entries for output in self.earlier.values())
        if earlier:
            parts += [Note("Since the last cell:"), self.earlier]
        if any(output.entries for output in self.outputs.values()):
            parts += [Note("In this cell:"), self.outputs] if earlier else [self.outputs]
        return parts

    def _as_one_output(self, parts: Sequence[Note | Mapping[int, Output]]) -> dict[str, str]:
        """The record as one display's data, for a cell that may add no more outputs."""
        lines: list[str] = []
        markup, marked_up = "", 0  # the markup so far, and how many of the lines it stands for
        for part in parts:
            if isinstance(part, Note):
                lines.append(f"{part.text}\n")
                continue
            for each in fold_bounded(part):
                if isinstance(each.item, Shown) and (picture := each.item.markup()):
                    markup += _pre("".join(lines[marked_up:]) + f"{label(each.ranks)}\n") + picture
                    marked_up = len(lines) + 1
                lines.append(labelled(each, self.logs))
        if markup and lines[marked_up:]:
            markup += _pre("".join(lines[marked_up:]))
        text = "".join(lines).removesuffix("\n")
        for extra in self.extra_outputs:
            markup = (markup or _pre(text)) + extra["text/html"]
            text = f"{text}\n{extra['text/plain']}".lstrip("\n")
        return {"text/plain": text, "text/html": markup} if markup else {"text/plain": text}

    def _show_widget(self) -> int:
        if self._widget is None:
            if self.age < self._widget_due:
                return 0
            from nbdist.display.widgets.channel import CellWidget

            self._widget = CellWidget(self._front_end)
            self._widget_place = self._widget_place or _Place()
            self._widget_place.show(self._widget.output(""))
            self._next_text = self.age + _STAND_IN_DELAY
        if self.chart is not self._chart_drawn and self.age >= self._next_chart:
            self._chart_place, self._chart_drawn = self._chart_place or _Place(), self.chart
            size = self._chart_place.show(self._with_chart(""))
            self._next_chart = self.age + size / _CHART_BYTES_PER_SECOND
        sent = self._widget.follow(self, self._fold.rows)
        if self.age >= self._next_text:
            self._next_text = self.age + _STAND_IN_SECONDS
            text = self._live_text(_STAND_IN_LINES)
            markup = _pre(text, ' class="nbdist-stand-in"')
            sent += self._show_text({"text/plain": text, "text/html": markup})
        return sent

    def _with_chart(self, text: str) -> dict[str, str]:
        if not self.chart:
            return {"text/plain": text}
        markup = (text and _pre(text)) + self.chart.html()
        return {"text/plain": f"{text}\n{self.chart!r}".lstrip("\n"), "text/html": markup}

    def _show_text(self, data: Mapping[str, str]) -> int:
        if not (self._text_place or data["text/plain"]):
            return 0
        self._text_place = self._text_place or _Place()
        return self._text_place.show(data)

    def _live_text(self, most: int) -> str:
        rows = self._fold.rows
        lines = "".join(labelled(row, self.logs) for row in rows[-most:]).split("\n")[:-1]
        shown = [clip(line, _LIVE_WIDTH) for line in lines[-most:]]
        while sum(map(len, shown)) > _LIVE_CHARACTERS:
            del shown[0]
        if len(shown) < max(len(lines), len(rows)):
            shown.insert(0, "… earlier lines follow when the cell ends")
        status = [f"{self.status} ({self.age:.0f} s)"] if self.status else []
        return "\n".join([*(note.text for note in self.notes), *shown, *status])


def _pre(text: str, attributes: str = "") -> str:
    return f"<pre{attributes}>{html.escape(without_colours(text))}</pre>"


def _publish_note(note: Note) -> None:
    if note.warning:
        print(note.text, file=sys.stderr, flush=True)
    else:
        lines = html.escape(note.text).replace("\n", "<br>")
        quiet = f'<small class="mathjax_ignore tex2jax_ignore">{lines}</small>'
        publish_display_data({"text/plain": note.text, "text/html": quiet})


def _publish_outputs(outputs: Mapping[int, Output], logs: str) -> None:
    folded = fold_bounded(outputs)
    runs = [(kind, list(run)) for kind, run in itertools.groupby(folded, _kind)]
    if sum(len(run) if kind == "value" else kind != "rich" for kind, run in runs) > _MOST_MESSAGES:
        joined = itertools.groupby(folded, lambda each: "rich" if each.rich else "stdout")
        runs = [(kind, list(run)) for kind, run in joined]
    for kind, run in runs:
        if kind in ("value", "rich"):
            for each in run:
                _publish_display(each, logs)
        else:
            text = "".join(labelled(each, logs) for each in run)
            print(text, end="", file=getattr(sys, kind), flush=True)


def _kind(folded: Folded) -> str:
    if isinstance(folded.item, Shown):
        return "rich" if folded.rich else "value"
    return folded.stream


def _publish_display(folded: Folded, logs: str) -> None:
    assert isinstance(folded.item, Shown)
    data = dict(folded.item.data)
    if folded.rich:
        print(label(folded.ranks), flush=True)
    else:
        data["text/plain"] = labelled(folded, logs).removesuffix("\n")
    publish_display_data(data, dict(folded.item.metadata))
