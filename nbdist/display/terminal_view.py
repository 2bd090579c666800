"""In a terminal or a script: lines are printed as they come, and never taken back."""

from __future__ import annotations

import shutil
import sys
from collections import Counter
from collections.abc import Mapping

from nbdist.display.folding import Gap, Item, fold, items_of
from nbdist.display.text import labelled
from nbdist.display.views import View
from nbdist.transcript import Line, Output

_WAIT_FOR_OTHERS_SECONDS = 0.5  # so that a line that every rank prints can be folded
_SLOW_SECONDS = 5.0  # without a terminal, only a wait this long is worth a line


class TerminalView(View):
    def __init__(self) -> None:
        super().__init__()
        self._printed: Counter[tuple[int, int]] = Counter()  # by rank and count of clears
        self._notes_printed = 0
        self._waiting_since: float | None = None
        self._status_shown = ""
        self._status_at = 0.0

    def show_live(self) -> None:
        new = {rank: self._unprinted(rank) for rank in self.outputs}
        if any(new.values()):
            self._waiting_since = self._waiting_since or self.age
            even = len(new) == len(self.states) and len(set(map(len, new.values()))) == 1
            if even or self.age - self._waiting_since > _WAIT_FOR_OTHERS_SECONDS:
                self._print(new)
                self._waiting_since = None
                for rank, output in self.outputs.items():
                    self._printed[rank, output.clears] = _finished_lines(output)
        self._show_status()

    def show_record(self) -> None:
        self._print({rank: items_of(output) for rank, output in self.earlier.items()})
        self._print({r: [*self._unprinted(r), *o.unfinished] for r, o in self.outputs.items()})

    def _unprinted(self, rank: int) -> list[Item]:
        output = self.outputs[rank]
        printed = self._printed[rank, output.clears]
        tail_starts = len(output.head) + output.left_out
        missed = tail_starts - max(printed, len(output.head))
        gap = [Gap(missed)] if missed > 0 else []
        return [*output.head[printed:], *gap, *output.tail[max(0, printed - tail_starts) :]]

    def _print(self, items: Mapping[int, list[Item]]) -> None:
        if self._status_shown and sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._status_shown = ""
        for note in self.notes[self._notes_printed :]:
            print(note.text, file=sys.stderr, flush=True)
        self._notes_printed = len(self.notes)
        for folded in fold(items):
            stream = folded.item.stream if isinstance(folded.item, Line) else "stdout"
            print(labelled(folded, self.logs), end="", file=getattr(sys, stream), flush=True)

    def _show_status(self) -> None:
        if self.status == self._status_shown:
            return
        if sys.stderr.isatty():
            line = " ".join(self.status.splitlines())[: shutil.get_terminal_size().columns - 1]
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
            self._status_shown = self.status
        elif self.status and self.age - self._status_at > max(_SLOW_SECONDS, self._status_at):
            print(self.status, file=sys.stderr, flush=True)
            self._status_shown, self._status_at = self.status, self.age


def _finished_lines(output: Output) -> int:
    return len(output.head) + output.left_out + len(output.tail)
