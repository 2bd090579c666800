"""The widget of a running cell: a strip of ranks over their folded output."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from nbdist.display.folding import Folded
from nbdist.display.front_end import FrontEnd
from nbdist.display.views import View
from nbdist.display.widgets.channel import Channel
from nbdist.errors import Error


class CellWidget(Channel):
    def __init__(self, front_end: FrontEnd) -> None:
        super().__init__(["cell.js"], front_end)
        self._hosts: dict[int, str] = {}
        # Outside JupyterLab the script may load late and miss messages, and a busy kernel cannot
        # hear it ask. So all is sent again, at ever longer intervals.
        self._repeat_at = float("inf") if front_end is FrontEnd.LAB else 0.0

    def follow(self, view: View, rows: Sequence[Folded]) -> int:
        """Gives the size of what it sent."""
        if view.age > self._repeat_at:
            self._repeat_at = view.age + min(30, view.age / 2)
            self.start_over()
        if view.cluster and not view.states.keys() <= self._hosts.keys():
            self._hosts = dict.fromkeys(view.states, "")
            with contextlib.suppress(Error):  # the cell itself reports a cluster that is gone
                self._hosts.update({each.rank: each.host for each in view.cluster.status().ranks})
        ranks = [
            {
                "rank": rank,
                "host": self._hosts.get(rank, ""),
                "state": state,
                "began": round(view.began[rank], 1),
                "since": round(view.since[rank], 1),
            }
            for rank, state in sorted(view.states.items())
        ]
        notes = [[note.text, note.warning] for note in view.notes]
        state = {"ranks": ranks, "status": view.status, "notes": notes}
        return self.send(state, rows, view.logs, age=view.age)
