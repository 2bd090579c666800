"""A widget whose state is a dictionary and rows of output. Only their changes are sent."""

import functools
import html
import json
import secrets
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import anywidget
import traitlets

from nbdist.display.front_end import FrontEnd
from nbdist.display.views import View
from nbdist.output.folding import Folded, Gap, text_of
from nbdist.output.transcript import Line
from nbdist.text.ranges import format_ranges

Row = tuple[str, str, str, str]  # ranks, kind, text, and the digest of its picture if it has one

_REPEAT_SECONDS, _REPEAT_BYTES_PER_SECOND = 30.0, 20_000


class _Model(anywidget.AnyWidget):
    _esm = traitlets.Unicode().tag(sync=True)
    _css = traitlets.Unicode().tag(sync=True)
    slot = traitlets.Unicode().tag(sync=True)


class WidgetChannel:
    """In JupyterLab its output is plain HTML, a slot that the script finds and fills.

    A notebook that is saved at any moment therefore holds no widget whose model could be missing.
    Other front ends load a widget only when an output names it, so they get the usual kind.
    """

    def __init__(self, scripts: Sequence[str], front_end: FrontEnd) -> None:
        model_id = secrets.token_hex(16)
        self._slot = f"nbdist-slot-{model_id}" if front_end is FrontEnd.LAB else ""
        source = "\n".join(map(_static, ("dom.js", "channel.js", "output.js", *scripts)))
        self._model = _Model(
            model_id=model_id, _esm=source, _css=_static("style.css"), slot=self._slot
        )
        self.start_over()

    def output(self, text: str) -> dict[str, Any]:
        """The display data that shows the widget, and this text where it cannot be shown."""
        if self._slot:
            slot = f'<div class="{self._slot}">{html.escape(text)}</div>'
            return {"text/plain": text, "text/html": slot}
        view = {"version_major": 2, "version_minor": 1, "model_id": self._model.model_id}
        return {"text/plain": text, "application/vnd.jupyter.widget-view+json": view}

    def start_over(self) -> None:
        """Send everything next time, for a page that may have missed something."""
        self._number = 0
        self._state: dict[str, Any] = {}
        self._folded: Sequence[Folded] = ()
        self._rows: list[Row] = []
        self._pictures: set[str] = set()

    def send(self, state: Mapping[str, Any], rows: Sequence[Folded], logs: str, **more: Any) -> int:
        """Gives the size of the message. `more` goes with a change, but is never one itself."""
        changed = {k: v for k, v in state.items() if k not in self._state or v != self._state[k]}
        self._state.update(changed)
        message = self._row_changes(rows, logs) if rows is not self._folded else {}
        if not (changed or message):
            return 0
        message.update(number=self._number, state={**changed, **more})
        self._number += 1
        self._model.send(message)
        return len(json.dumps(message))

    def close(self) -> None:
        layout = self._model.layout
        self._model.close()
        layout.close()  # a widget of its own, which would stay for good

    def _row_changes(self, folded: Sequence[Folded], logs: str) -> dict[str, Any]:
        rows: list[Row] = []
        pictures: dict[str, str] = {}
        for each in folded:
            item, digest = each.item, ""
            if isinstance(item, Line):
                kind = item.stream
            elif isinstance(item, Gap):
                kind = "gap"
            else:
                kind = "value"
                if item.digest in self._pictures:
                    digest = item.digest
                elif markup := pictures.get(item.digest) or item.markup():
                    digest, pictures[item.digest] = item.digest, markup
            rows.append((format_ranges(each.ranks), kind, text_of(each, logs), digest))
        old, self._rows, self._folded = self._rows, rows, folded
        self._pictures = {digest for *_, digest in rows}
        return {} if rows == old else {"rows": edits(old, rows), "pictures": pictures}


def edits(old: Sequence[Row], new: Sequence[Row]) -> list[Any]:
    """`new` as a list of rows, and of [start, end] for each run that `old` has already."""
    places: dict[Row, deque[int]] = defaultdict(deque)
    for place, row in enumerate(old):
        places[row].append(place)
    script: list[Any] = []
    for row in new:
        if not places.get(row):
            script.append(row)
            continue
        place = places[row].popleft()
        if script and isinstance(script[-1], list) and script[-1][1] == place:
            script[-1][1] += 1
        else:
            script.append([place, place + 1])
    return script


@functools.cache
def _static(name: str) -> str:
    return (resources.files("nbdist.display.widgets") / "static" / name).read_text("utf-8")


class CellWidget(WidgetChannel):
    """A running cell: a strip of ranks over their folded output."""

    def __init__(self, front_end: FrontEnd) -> None:
        super().__init__(["cell.js"], front_end)
        # A page that has missed a message cannot ask a busy kernel, so all is sent again now and
        # then. Outside JupyterLab that begins early, since the script may load late.
        self._repeat_at = _REPEAT_SECONDS if front_end is FrontEnd.LAB else 0.0

    def follow(self, view: View, rows: Sequence[Folded]) -> int:
        """Gives the size of what it sent."""
        if repeats := view.age > self._repeat_at:
            self.start_over()
        ranks = [
            {
                "rank": rank,
                "host": view.hosts.get(rank, ""),
                "state": state,
                "began": round(view.began[rank], 1),
                "since": round(view.since[rank], 1),
            }
            for rank, state in sorted(view.states.items())
        ]
        notes = [[note.text, note.warning] for note in view.notes]
        state = {"ranks": ranks, "status": view.status, "notes": notes}
        sent = self.send(state, rows, view.logs, age=view.age)
        if repeats:
            pause = max(min(_REPEAT_SECONDS, view.age), sent / _REPEAT_BYTES_PER_SECOND)
            self._repeat_at = view.age + pause
        return sent
