"""The format of a rank's output pipe.

Descriptors 1 and 2 of a rank are one pipe, which the agent reads. So nothing is lost when the rank
crashes, C code that holds the GIL cannot block on it, and all output keeps its order. Plain bytes
are standard output. Python's stderr and events such as displays travel between them in frames,
each small enough to be written atomically. Events are JSON, so no class of the user's gets out.
"""

import codecs
import json
import os
import select
import struct
from collections.abc import Callable
from typing import Any

from nbdist.output.events import Clear, Display, Text
from nbdist.protocol.events import Began, Logged, RankEvent, Signalled, State, check

STDERR, EVENT_PART, EVENT_END, EVENT_START = range(4)

_HEADER = struct.Struct("!BH")  # kind, length
_DEEPEST = 200
_EVENTS = {kind.__name__: kind for kind in (Began, Display, Clear, State, Logged, Signalled)}


def marker(pid: int) -> bytes:
    """What starts a frame. The first byte never occurs in UTF-8."""
    return b"\xffnb%08x" % pid


def _read_event(data: bytearray) -> RankEvent:
    try:
        kind, fields = json.loads(data)
        if len(data) > _DEEPEST:
            _refuse_deep(fields)
        return check(_EVENTS[kind](**fields))
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        cause = f"its kind, {error}, is unknown" if isinstance(error, KeyError) else error
        return Text("stderr", f"nbdist has dropped an output: {cause}\n")


def _refuse_deep(value: Any) -> None:
    """pickle recurses, so it could not carry this on, nor the reply that travels with it."""
    level = [value]
    for _ in range(_DEEPEST):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [v for values in inner for v in values if isinstance(v, dict | list)]):
            return
    raise ValueError(f"it is nested more than {_DEEPEST} deep")


class FrameWriter:
    def __init__(self, descriptor: int, make_plain: Callable[[Any], Any] = str) -> None:
        self._make_plain = make_plain
        self._descriptor = descriptor
        self._marker = marker(os.getpid())
        self._room = select.PIPE_BUF - len(self._marker) - _HEADER.size

    def write_stderr(self, data: bytes) -> None:
        for start in range(0, len(data), self._room):
            os.write(self._descriptor, self._frame(STDERR, data[start : start + self._room]))

    def write_event(self, event: RankEvent) -> None:
        fields = [type(event).__name__, vars(event)]
        text = json.dumps(fields, ensure_ascii=False, default=self._make_plain)
        data = text.encode(errors="replace")  # no notebook can hold a lone surrogate
        starts = range(0, len(data), self._room)
        # The opening frame discards any event that an interrupt left half written.
        frames = self._frame(EVENT_START, b"")
        for start in starts:
            kind = EVENT_END if start == starts[-1] else EVENT_PART
            part = self._frame(kind, data[start : start + self._room])
            if len(frames) + len(part) > select.PIPE_BUF:
                os.write(self._descriptor, frames)
                frames = b""
            frames += part
        os.write(self._descriptor, frames)

    def _frame(self, kind: int, payload: bytes) -> bytes:
        return self._marker + _HEADER.pack(kind, len(payload)) + payload


class FrameReader:
    def __init__(self, pid: int) -> None:
        self._marker = marker(pid)
        self._unread = b""
        self._event = bytearray()
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {name: decoder("backslashreplace") for name in ("stdout", "stderr")}

    def feed(self, data: bytes) -> list[RankEvent]:
        """The events that these bytes complete."""
        data = self._unread + data
        events: list[RankEvent] = []
        position = 0
        while (start := data.find(self._marker, position)) >= 0:
            self._add_text(events, "stdout", data[position:start])
            position = start
            body = start + len(self._marker) + _HEADER.size
            if body > len(data):
                break
            kind, length = _HEADER.unpack_from(data, body - _HEADER.size)
            if body + length > len(data):
                break
            position = body + length
            self._add_frame(events, kind, data[body:position])
        else:
            end = data.rfind(b"\xff", max(position, len(data) - len(self._marker)))
            if end < 0 or not self._marker.startswith(data[end:]):
                end = len(data)
            self._add_text(events, "stdout", data[position:end])
            position = end
        self._unread = data[position:]
        return events

    def finish(self) -> list[RankEvent]:
        """With the pipe drained: the bytes held back as the start of a frame or a character."""
        events: list[RankEvent] = []
        if len(self._unread) < len(self._marker):
            self._add_text(events, "stdout", self._unread, final=True)
            self._unread = b""
        return events

    def _add_frame(self, events: list[RankEvent], kind: int, payload: bytes) -> None:
        if kind == STDERR:
            self._add_text(events, "stderr", payload)
        elif kind == EVENT_START:
            self._event.clear()
        else:
            self._event += payload
            if kind == EVENT_END:
                events.append(_read_event(self._event))
                self._event.clear()

    def _add_text(
        self, events: list[RankEvent], stream: str, data: bytes, final: bool = False
    ) -> None:
        text = self._decoders[stream].decode(data, final)
        if not text:
            return
        if events and isinstance(last := events[-1], Text) and last.stream == stream:
            events[-1] = Text(stream, last.text + text)
        else:
            events.append(Text(stream, text))
