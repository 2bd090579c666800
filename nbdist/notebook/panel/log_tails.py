"""The end of each rank's log, folded."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import replace

from nbdist.display.live_fold import LiveFold
from nbdist.output.events import Text
from nbdist.output.transcript import Output, Transcript

_READ_BYTES, _LEAST_BYTES = 512_000, 4000  # at one look over all ranks, and for each
_MOST_LINES = 2000  # over all ranks


class _Tail:
    def __init__(self) -> None:
        self.output = Output()
        self._read = 0
        self._transcript = Transcript()

    def look(self, path: str, most_bytes: int, most_lines: int) -> None:
        with contextlib.suppress(OSError), open(path, "rb") as log:
            size = os.fstat(log.fileno()).st_size
            if size == self._read:
                return
            if 0 < size - self._read <= most_bytes:
                log.seek(self._read)
                data = log.read(size - self._read)
            else:  # a flood, or a new file: begin again at a whole line near the end
                start = log.seek(max(0, size - most_bytes))
                data = log.read(size - start)
                data = data[data.find(b"\n", 0, -1) + 1 :] if start else data
                self._transcript = Transcript()
            self._read = size
            self._transcript.add(Text("stdout", data.decode(errors="replace")))
            whole = self._transcript.output()
            lines = whole.tail if whole.left_out else (*whole.head, *whole.tail)
            self.output = replace(whole, head=lines[-most_lines:], left_out=0, tail=())


class LogTails:
    def __init__(self) -> None:
        self.fold = LiveFold()
        self._tails: dict[int, _Tail] = {}

    def look(self, folder: str, ranks: Sequence[int]) -> None:
        self._tails = {rank: self._tails.get(rank) or _Tail() for rank in ranks}
        for rank, tail in self._tails.items():
            most_bytes = max(_LEAST_BYTES, _READ_BYTES // len(ranks))
            most_lines = min(200, max(10, _MOST_LINES // len(ranks)))
            tail.look(os.path.join(folder, f"rank-{rank}.log"), most_bytes, most_lines)
        self.fold.update(
            {rank: tail.output for rank, tail in self._tails.items()}, time.monotonic()
        )
