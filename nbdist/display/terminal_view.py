"""In a terminal or a script: finished lines are printed as they come, and never taken back."""

import shutil
import sys
from collections.abc import Mapping

from nbdist.display.views import View
from nbdist.output.ansi import without_colours
from nbdist.output.folding import Gap, Item, fold, items_of, labelled
from nbdist.output.transcript import Entry, Output

_WAIT_FOR_OTHERS_SECONDS = 0.5  # so that a line that every rank prints can be folded
_SLOW_SECONDS = 5.0  # without a terminal, only a wait this long is worth a line


class TerminalView(View):
    def __init__(self, background: bool = False) -> None:
        super().__init__()
        self._background = background
        self._printed: dict[int, Output] = {}
        self._notes_printed = 0
        self._waiting_since: float | None = None
        self._footer: list[str] = []  # progress bars and the status, redrawn below the output
        self._status_printed = ""
        self._status_at = 0.0

    def show_live(self) -> None:
        new = {rank: self._unprinted(rank) for rank in self.outputs}
        if any(new.values()):
            self._waiting_since = self._waiting_since or self.age
            even = len(new) == len(self.states) and len(set(map(len, new.values()))) == 1
            if even or self.age - self._waiting_since > _WAIT_FOR_OTHERS_SECONDS:
                self._print_new_lines()
        if len(self.notes) > self._notes_printed:
            self._print({})
        if sys.stderr.isatty() and not self._background:  # else the prompt has the last line
            self._draw_footer(self._wanted_footer())
        elif self.status not in ("", self._status_printed) and self._status_is_due():
            print(self.status, file=sys.stderr, flush=True)
            self._status_printed, self._status_at = self.status, self.age

    def make_way_for_prompt(self) -> None:
        self._print_new_lines()

    def show_record(self) -> None:
        self._print({rank: items_of(output) for rank, output in self.earlier.items()})
        self._print({r: [*self._unprinted(r), *o.unfinished] for r, o in self.outputs.items()})
        for extra in self.extra_outputs:
            print(extra["text/plain"], flush=True)
        if self._background and self.error:
            print("\n".join(self.error_lines()), file=sys.stderr, flush=True)

    def _print_new_lines(self) -> None:
        self._print({rank: self._unprinted(rank) for rank in self.outputs})
        self._printed, self._waiting_since = dict(self.outputs), None

    def _status_is_due(self) -> bool:
        return self.age - self._status_at > max(_SLOW_SECONDS, self._status_at)

    def _unprinted(self, rank: int) -> list[Item]:
        """What is new, and what has changed since it was printed, as an updated display has."""
        output, printed = self.outputs[rank], self._printed.get(rank, Output())
        if output is printed:
            return []
        if output.clears != printed.clears:
            printed = Output()
        before = _by_position(printed)
        count = len(printed.head) + printed.left_out + len(printed.tail)
        items: list[Item] = []
        for position, entry in _by_position(output).items():
            if position > count:
                items.append(Gap(position - count))
            if position >= count or before.get(position, entry) != entry:
                items.append(entry)
            count = max(count, position + 1)
        return items

    def _print(self, items: Mapping[int, list[Item]]) -> None:
        self._draw_footer([])
        for note in self.notes[self._notes_printed :]:
            print(note.text, file=sys.stderr, flush=True)
        self._notes_printed = len(self.notes)
        for folded in fold(items):
            print(labelled(folded, self.logs), end="", file=getattr(sys, folded.stream), flush=True)

    def _wanted_footer(self) -> list[str]:
        columns, rows = shutil.get_terminal_size()
        bars = fold({rank: output.unfinished for rank, output in self.outputs.items()})
        lines = [without_colours(labelled(bar, self.logs))[:-1] for bar in bars][: rows // 2]
        lines += [self.chart.brief()] if self.chart else []
        lines += [" ".join(self.status.splitlines())] if self.status else []
        return [line.expandtabs()[: columns - 1] for line in lines]

    def _draw_footer(self, lines: list[str]) -> None:
        if lines != self._footer:
            erase = "\r\x1b[K" + "\x1b[A\x1b[K" * (len(self._footer) - 1) if self._footer else ""
            print(erase + "\n".join(lines), end="", file=sys.stderr, flush=True)
            self._footer = lines


def _by_position(output: Output) -> dict[int, Entry]:
    tail_starts = len(output.head) + output.left_out
    return dict([*enumerate(output.head), *enumerate(output.tail, tail_starts)])
