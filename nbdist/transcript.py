"""What one rank has said in a cell, within bounds, however its text was cut into pieces."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbdist.messages import Clear, Display, Text

LONGEST_LINE = 20_000
_MOST_LINES, _MOST_CHARACTERS = 8_000, 800_000  # in a cell, over all ranks
_MOST_DISPLAYED = 64 * 2**20  # characters in a cell's displays, over all ranks


class Line(NamedTuple):
    stream: str
    text: str


Entry = Line | Display


@dataclass(frozen=True)
class Output:
    """The first entries, a count of those left out, and the last."""

    head: tuple[Entry, ...] = ()
    left_out: int = 0
    tail: tuple[Entry, ...] = ()
    unfinished: tuple[Line, ...] = ()  # lines that have no line end yet
    clears: int = 0  # how often clear_output has emptied it

    @property
    def entries(self) -> tuple[Entry, ...]:
        return (*self.head, *self.tail, *self.unfinished)

    def text(self, stream: str) -> str:
        """What was kept of one stream."""
        lines = (e for e in (*self.head, *self.tail) if isinstance(e, Line) and e.stream == stream)
        rest = (line.text for line in self.unfinished if line.stream == stream)
        return "".join([*(f"{line.text}\n" for line in lines), *rest])


class _OpenLine:
    """A line being written, where a carriage return goes back to the start."""

    def __init__(self) -> None:
        self._shown = ""
        self._writing = ""
        self._dropped = 0

    def write(self, text: str) -> None:
        for index, piece in enumerate(text.split("\r")):
            if index and self._writing:
                self._shown, self._writing, self._dropped = self.text(), "", 0
            room = LONGEST_LINE - len(self._writing)
            self._writing += piece[:room]
            self._dropped += max(0, len(piece) - room)

    def text(self) -> str:
        if self._dropped:
            return f"{self._writing} … {self._dropped:,} more characters"
        # With escape codes, characters are not columns, so the new text replaces the old whole.
        if self._writing and re.search("\x1b", self._writing + self._shown):
            return self._writing
        return self._writing + self._shown[len(self._writing) :]


class Transcript:
    """Keeps everything up to a limit. Beyond it, keeps a tenth of that from each end."""

    def __init__(self, ranks: int = 1) -> None:
        self._most_lines = min(2000, max(100, _MOST_LINES // ranks))
        self._most_characters = max(2 * LONGEST_LINE, _MOST_CHARACTERS // ranks)
        self._display_weight = self._most_characters * ranks / _MOST_DISPLAYED
        self._clears = 0
        self._reset()

    def add(self, event: Text | Display | Clear) -> None:
        if isinstance(event, Display) and event.update:
            self._update(event)
            return
        if isinstance(event, Clear) and event.wait:
            self._clear_waits = True
            return
        if isinstance(event, Clear) or self._clear_waits:
            self._clears += 1
            self._reset()
        if isinstance(event, Text):
            self._add_text(event.stream, event.text)
        elif isinstance(event, Display):
            unfinished = self._unfinished()
            self._open.clear()
            self._extend([*unfinished, event])

    def output(self) -> Output:
        head, tail = tuple(self._head), tuple(self._tail or ())
        left_out = self._count - len(head) - len(tail)
        return Output(head, left_out, tail, self._unfinished(), self._clears)

    def _reset(self) -> None:
        self._head: list[Entry] = []
        self._tail: list[Entry] | None = None  # until the limit is passed
        self._count = 0
        self._size = 0.0
        self._open: dict[str, _OpenLine] = {}
        self._clear_waits = False

    def _unfinished(self) -> tuple[Line, ...]:
        lines = (Line(stream, line.text()) for stream, line in sorted(self._open.items())[::-1])
        return tuple(line for line in lines if line.text.strip())

    def _add_text(self, stream: str, text: str) -> None:
        *whole, rest = text.split("\n")
        if whole:
            begun = self._open.pop(stream, None)
            if self._tail is not None and len(whole) > self._most_lines:
                self._count += len(whole) - self._most_lines  # in a flood, skip the work too
                whole, begun = whole[-self._most_lines :], None
            lines: list[Entry] = []
            for each in whole:
                if begun or "\r" in each or len(each) > LONGEST_LINE:
                    begun = begun or _OpenLine()
                    begun.write(each)
                    each, begun = begun.text(), None
                lines.append(Line(stream, each))
            self._extend(lines)
        if rest:
            self._open.setdefault(stream, _OpenLine()).write(rest)

    def _extend(self, entries: list[Entry]) -> None:
        self._count += len(entries)
        if self._tail is None:
            self._head += entries
            self._size += sum(map(self._weigh, entries))
            if self._count <= self._most_lines and self._size <= self._most_characters:
                return
            kept = self._fitting(self._head)
            self._head, self._tail, entries = self._head[:kept], [], self._head[kept:]
        latest = [*self._tail, *entries][::-1]
        self._tail = latest[: self._fitting(latest)][::-1]

    def _fitting(self, entries: list[Entry]) -> int:
        """How many of these make up one end of a flood. At least one does."""
        room = self._most_characters / 5
        for count, entry in enumerate(entries):
            room -= self._weigh(entry)
            if count == self._most_lines // 10 or (count and room < 0):
                return count
        return len(entries)

    def _weigh(self, entry: Entry) -> float:
        if isinstance(entry, Line):
            return len(entry.text)
        rich = sum(len(str(value)) for value in entry.data.values())
        return len(entry.data["text/plain"]) + rich * self._display_weight

    def _update(self, update: Display) -> None:
        for entries in (self._head, self._tail or []):
            for index, entry in enumerate(entries):
                if isinstance(entry, Display) and entry.display_id == update.display_id:
                    entries[index] = replace(update, update=False)
