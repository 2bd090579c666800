"""The widget of a running cell: a strip of ranks over their folded output."""

from __future__ import annotations

from collections.abc import Sequence

from nbdist.display.front_end import FrontEnd
from nbdist.display.views import View
from nbdist.display.widgets.channel import WidgetChannel
from nbdist.output.folding import Folded

_REPEAT_SECONDS, _REPEAT_BYTES_PER_SECOND = 30.0, 20_000


class CellWidget(WidgetChannel):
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
