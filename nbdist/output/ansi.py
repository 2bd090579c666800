"""Turns a stream's text into lines, obeying the codes with which progress bars redraw."""

import re

LONGEST_LINE = 20_000
RESET = "\x1b[0m"

_CONTROL = re.compile(r"([\r\n]|\x08+|\x1b\[[0-9;?]{0,64}[A-Za-z])")
_UP = re.compile(r"\x1b\[([0-9]{0,2})[AF]")
_UNFINISHED_CODE = re.compile(r"\x1b(\[[0-9;?]{0,64})?\Z")
_ATTRIBUTE = re.compile(r"[34]8;5;\d+|[34]8;2;\d+;\d+;\d+|\d+")
_MOST_ROWS_BELOW = 100


def without_colours(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;?]*m", "", text)


def clip(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return text[:length] + (RESET if "\x1b" in text else "") + " …"


class _Row:
    """A line that can still be written over."""

    def __init__(self, shown: str = "") -> None:
        self.shown = shown
        self.writing = ""  # since the cursor was last at the start
        self.dropped = 0

    def write(self, text: str) -> None:
        room = LONGEST_LINE - len(self.writing)
        self.writing += text[:room]
        self.dropped += max(0, len(text) - room)

    def go_to_start(self) -> None:
        self.shown, self.writing, self.dropped = self.text().rstrip(" "), "", 0

    def go_back(self, columns: int) -> None:
        if self.writing and not self.dropped and "\x1b" not in self.writing:
            self.shown, self.writing = self.text(), self.writing[:-columns]

    def text(self) -> str:
        if not self.writing:
            return self.shown
        text = self.writing
        # With colours, characters are not columns, so the new text replaces the old whole.
        if "\x1b" in text:
            text += "" if text.endswith(RESET) else RESET  # or it would tint other ranks' lines
        elif "\x1b" not in self.shown and not self.dropped:
            text += self.shown[len(text) :]
        return f"{text} … {self.dropped:,} more characters" if self.dropped else text


class AnsiDecoder:
    """Each line that it gives sets its own colours, and ends without any."""

    def __init__(self) -> None:
        self._row = _Row()
        self._below: list[_Row] = []  # the nearest is last
        self._held = ""  # the start of an escape code
        self._style: dict[int, str] = {}  # attributes in force, by the code that ends each

    def split_at_moves_up(self, text: str) -> list[str]:
        """Pieces for `write`, with one `go_up` due between each two."""
        text, self._held = self._held + text, ""
        if "\x1b" not in text:
            return [text]
        if begun := _UNFINISHED_CODE.search(text, max(0, len(text) - 66)):
            text, self._held = text[: begun.start()], begun[0]
        first, *rest = _UP.split(text)
        split = [first]
        for rows, piece in zip(rest[::2], rest[1::2], strict=True):
            split += [""] * (int(rows or 1) - 1) + [piece]
        return split

    def write(self, text: str) -> list[str]:
        """Gives the lines that this text finishes."""
        *whole, rest = text.split("\n")
        plain = not any(code in text for code in "\r\x08\x1b")
        lines: list[str] = []
        for line in whole:
            if lines and plain and not (self._style or self._below or self._row.shown):
                if max(map(len, whole)) <= LONGEST_LINE:  # a flood's short cut
                    lines += whole[len(lines) :]
                    break
                plain = False
            self._write_row(line)
            lines.append(self._row.text())
            self._row = self._below.pop() if self._below else _Row()
        self._write_row(rest)
        return lines

    def go_up(self, line: str) -> None:
        """Take up a finished line again, as nested progress bars do."""
        self._row.go_to_start()
        self._below = [*self._below, self._row][-_MOST_ROWS_BELOW:]
        self._row = _Row(line)

    def unfinished(self) -> list[str]:
        rows = (row.text() for row in (self._row, *reversed(self._below)))
        return [text for text in rows if text.strip()]

    def finish(self) -> list[str]:
        """End the line, so that a picture can follow it. A progress bar stays open."""
        if self._row.shown or self._below:
            return []
        lines, self._row = self.unfinished(), _Row()
        return lines

    def _write_row(self, text: str) -> None:
        row = self._row
        for index, token in enumerate(_CONTROL.split(text)):
            if index % 2 == 0:
                if token and self._style and not row.writing:
                    row.write(f"\x1b[{';'.join(self._style.values())}m")
                row.write(token)
            elif token in ("\r", "\x1b[G", "\x1b[0G", "\x1b[1G"):
                row.go_to_start()
            elif token[0] == "\x08":
                row.go_back(len(token))
            elif token in ("\x1b[K", "\x1b[0K"):
                row.shown = ""
            elif token == "\x1b[2K":
                row.shown, row.writing, row.dropped = "", "", 0
            elif token[-1] == "m":
                self._set_style(token[2:-1])
                if row.writing and len(row.writing) + len(token) <= LONGEST_LINE:
                    row.write(token)

    def _set_style(self, codes: str) -> None:
        for attribute in _ATTRIBUTE.findall(codes) or ["0"]:
            code = int(attribute.partition(";")[0])
            if code == 0:
                self._style.clear()
            elif code in self._style:
                del self._style[code]
            elif ending := _ended_by(code):
                self._style[ending] = attribute


def _ended_by(code: int) -> int | None:
    if 30 <= code <= 38 or 90 <= code <= 97:
        return 39
    if 40 <= code <= 48 or 100 <= code <= 107:
        return 49
    return max(22, code + 20) if code < 10 else None
