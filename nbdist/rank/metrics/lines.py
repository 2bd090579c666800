"""In a script there is no chart, so `nbdist.log` prints a line now and then."""

import math
import sys
import time
from collections.abc import Mapping

from nbdist.protocol.metrics import Point, spell_value
from nbdist.text.ranges import label
from nbdist.text.table import group_by
from nbdist.text.units import count

_PAUSE_S = 10.0


class LinePrinter:
    def __init__(self, rank: int, world_size: int) -> None:
        self._label = label([rank])
        # All print, since only a pipeline's last stage has a loss. Together: about a line a second.
        self._pause = max(_PAUSE_S, world_size if rank else 0)
        self._due = 0.0
        self._unprinted: dict[str, Point] = {}
        self._alarms: set[tuple[str, str]] = set()
        self._missing = self._owed = 0

    def take(self, batch: Mapping[str, list[Point]], owed: int, lost: int) -> None:
        self._missing, self._owed = self._missing + lost, owed
        for name, points in batch.items():
            self._unprinted[name] = points[-1]
            for step, value in points:
                if not math.isfinite(value) and (alarm := (name, str(value))) not in self._alarms:
                    self._alarms.add(alarm)
                    self._print(
                        f"{name} is {spell_value(value)} at step {step}, for the first time"
                    )
        if self._unprinted and time.monotonic() >= self._due:
            self._due = time.monotonic() + self._pause
            self._print_latest()

    def finish(self) -> None:
        self._print_latest()
        if missing := self._missing + self._owed:
            self._print(f"the GPU has not delivered {count(missing, 'logged value')}")

    def _print_latest(self) -> None:
        latest, self._unprinted = self._unprinted, {}
        for step, names in group_by(latest, lambda name: latest[name][0]).items():
            values = ", ".join(f"{name} {spell_value(latest[name][1])}" for name in names)
            self._print(f"step {step}: {values}")

    def _print(self, text: str) -> None:
        sys.stdout.write(f"{self._label} {text}\n")  # in one piece: the ranks share the stream
        sys.stdout.flush()
