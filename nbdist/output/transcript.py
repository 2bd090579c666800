"""What one rank has said in a cell, within bounds, however its text was cut into pieces."""

import base64
import hashlib
import html
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbdist.output import fingerprint
from nbdist.output.ansi import LONGEST_LINE, AnsiDecoder
from nbdist.output.events import Clear, Display, Text
from nbdist.output.fingerprint import Fingerprint

_MOST_LINES, _MOST_CHARACTERS = 8_000, 800_000  # in a cell, over all ranks
_MOST_DISPLAYED = 64 * 2**20  # characters in a cell's displays, over all ranks
_MOST_UNSHOWN = 32 * 2**20  # characters that are kept of the floods' middles, over all ranks
_MOST_DISPLAY_IDS = 10_000
_IMAGES = ("image/png", "image/jpeg", "image/gif", "image/svg+xml")
_WIDGET = "application/vnd.jupyter.widget-view+json"


class Line(NamedTuple):
    stream: str
    text: str


@dataclass(frozen=True)
class Shown:
    """A display, or the value of the cell's last line. Equal if it looks and is alike."""

    digest: str  # of its looks, and after a colon of its fingerprint
    data: Mapping[str, Any] = field(compare=False)  # by MIME type, always with text/plain
    metadata: Mapping[str, Any] = field(default_factory=dict, compare=False)
    display_id: str | None = field(default=None, compare=False)
    size: int = field(default=0, compare=False)
    fingerprint: Fingerprint = field(default_factory=Fingerprint, compare=False)

    @property
    def looks(self) -> str:
        return self.digest.partition(":")[0]

    @property
    def text(self) -> str:
        return str(self.data["text/plain"])

    @property
    def rich(self) -> bool:
        return len(self.data) > 1

    def markup(self) -> str:
        """Its HTML or its image, or nothing if it has neither."""
        if "text/html" in self.data:
            return f"<div>{self.data['text/html']}</div>"
        for kind in _IMAGES:
            if image := self.data.get(kind):
                if kind.endswith("xml"):
                    image = base64.b64encode(str(image).encode(errors="replace")).decode()
                about = self.metadata.get(kind)
                width = about.get("width") if isinstance(about, dict) else None
                sized = f' width="{html.escape(str(width))}"' if width else ""
                source = html.escape(f"data:{kind};base64,{image}")
                return f'<img alt="{html.escape(self.text)}" src="{source}"{sized}>'
        return ""


Entry = Line | Shown


@dataclass(frozen=True)
class Output:
    """The first entries, a count of those left out, and the last."""

    head: tuple[Entry, ...] = ()
    left_out: int = 0
    tail: tuple[Entry, ...] = ()
    unfinished: tuple[Line, ...] = ()  # lines that have no line end yet
    clears: int = 0  # how often clear_output has emptied it
    # By stream, the text of the lines left out. Only the last report of a cell has it.
    middle: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def entries(self) -> tuple[Entry, ...]:
        return (*self.head, *self.tail, *self.unfinished)

    def text(self, stream: str) -> str:
        """What was kept of one stream."""
        head, tail = (_joined(_texts(end, stream)) for end in (self.head, self.tail))
        return "".join([head, self.middle.get(stream, ""), tail, *_texts(self.unfinished, stream)])


def _texts(entries: Iterable[Entry], stream: str) -> list[str]:
    return [each.text for each in entries if isinstance(each, Line) and each.stream == stream]


def _joined(lines: list[str]) -> str:
    return "\n".join([*lines, ""])


class _Middle:
    """The text of a flood that no view shows, for code that reads the cell's result."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._kept: dict[str, io.StringIO] = defaultdict(io.StringIO)
        self._lost: Counter[str] = Counter()

    def add(self, stream: str, lines: list[str]) -> None:
        if self._room > 0:
            self._room -= self._kept[stream].write(_joined(lines))
        else:
            self._lost[stream] += len(lines)

    def texts(self) -> dict[str, str]:
        texts = {stream: kept.getvalue() for stream, kept in self._kept.items()}
        for stream, count in (+self._lost).items():
            gap = f"… {count:,} lines left out. The whole output is in the rank's log …\n"
            texts[stream] = texts.get(stream, "") + gap
        return texts


class Transcript:
    """Keeps everything up to a limit. Beyond it, keeps a tenth of that from each end."""

    def __init__(self, ranks: int = 1) -> None:
        self._most_lines = min(2000, max(100, _MOST_LINES // ranks))
        self._most_characters = max(2 * LONGEST_LINE, _MOST_CHARACTERS // ranks)
        self._display_weight = self._most_characters * ranks / _MOST_DISPLAYED
        self._most_unshown = _MOST_UNSHOWN // ranks
        self._clears = 0
        self._display_ids: set[str | None] = set()
        self._reset()

    def add(self, event: Text | Display | Clear) -> None:
        # An update of an earlier cell's display cannot reach that cell, so it shows in this one.
        if isinstance(event, Display) and event.update and event.display_id in self._display_ids:
            self._update(self._shown(event))
            return
        if isinstance(event, Clear) and event.wait:
            self._clear_waits = True
            return
        if isinstance(event, Text) and not event.text:
            return
        if isinstance(event, Clear) or self._clear_waits:
            self._clears += 1
            self._reset()
        if isinstance(event, Text):
            self._add_text(event.stream, event.text)
        elif isinstance(event, Display):
            if event.display_id and len(self._display_ids) < _MOST_DISPLAY_IDS:
                self._display_ids.add(event.display_id)
            begun = [Line(name, text) for name, own in self._streams() for text in own.finish()]
            self._extend([*begun, self._shown(event)])

    def output(self, whole: bool = False) -> Output:
        head, tail = tuple(self._head), tuple(self._tail or ())
        left_out = self._count - len(head) - len(tail)
        lines = (Line(name, text) for name, own in self._streams() for text in own.unfinished())
        middle = self._middle.texts() if whole else {}
        return Output(head, left_out, tail, tuple(lines), self._clears, middle)

    def _reset(self) -> None:
        self._head: list[Entry] = []
        self._tail: list[Entry] | None = None  # until the limit is passed
        self._middle = _Middle(self._most_unshown)
        self._count = 0
        self._size = 0
        self._decoders: dict[str, AnsiDecoder] = defaultdict(AnsiDecoder)
        self._clear_waits = False

    def _streams(self) -> list[tuple[str, AnsiDecoder]]:
        return [(name, self._decoders[name]) for name in sorted(self._decoders, reverse=True)]

    def _add_text(self, stream: str, text: str) -> None:
        decoder = self._decoders[stream]
        for index, piece in enumerate(decoder.split_at_moves_up(text)):
            if index and (above := self._take_back(stream)):
                decoder.go_up(above.text)
            lines = decoder.write(piece)
            if self._tail is not None and len(lines) > self._most_lines:
                self._count += len(lines) - self._most_lines  # in a flood, skip the work too
                self._leave_out(self._tail)
                self._tail = []
                self._middle.add(stream, lines[: -self._most_lines])
                lines = lines[-self._most_lines :]
            if lines:
                self._extend([Line(stream, line) for line in lines])

    def _take_back(self, stream: str) -> Line | None:
        entries = self._head if self._tail is None else self._tail
        if not (entries and isinstance(last := entries[-1], Line) and last.stream == stream):
            return None
        self._count -= 1
        self._size -= self._weigh(entries.pop())
        return last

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
        kept = self._fitting(latest)
        self._tail = latest[:kept][::-1]
        self._leave_out(latest[kept:][::-1])

    def _leave_out(self, entries: list[Entry]) -> None:
        for stream in self._decoders:
            self._middle.add(stream, _texts(entries, stream))

    def _fitting(self, entries: list[Entry]) -> int:
        """How many of these make up one end of a flood. At least one does."""
        room = self._most_characters / 5
        for count, entry in enumerate(entries):
            room -= self._weigh(entry)
            if count == self._most_lines // 10 or (count and room < 0):
                return count
        return len(entries)

    def _weigh(self, entry: Entry) -> int:
        if isinstance(entry, Line):
            return len(entry.text)
        return len(entry.text) + int(entry.size * self._display_weight)

    def _shown(self, display: Display) -> Shown:
        data = {kind: value for kind, value in display.data.items() if kind != _WIDGET}
        text = str(data["text/plain"])
        if (more := len(text) - self._most_characters // 2) > 0:
            text = f"{text[:-more]} … {more:,} more characters"
        # The address in a default repr must not keep equal pictures apart.
        data["text/plain"] = re.sub(r" at 0x[0-9a-f]+>", ">", text) if len(data) > 1 else text
        metadata = dict(display.metadata)
        own = fingerprint.from_json(metadata.pop(fingerprint.KEY, None))
        whole = json.dumps([data, metadata], sort_keys=True).encode()
        digest = f"{hashlib.blake2b(whole, digest_size=16).hexdigest()}:{hash(own):x}"
        return Shown(digest, data, metadata, display.display_id, len(whole), own)

    def _update(self, update: Shown) -> None:
        for entries in (self._head, self._tail or []):
            for index, entry in enumerate(entries):
                if isinstance(entry, Shown) and entry.display_id == update.display_id:
                    entries[index] = update
