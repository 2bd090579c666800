"""Each rank's whole output, in a file on the head's machine."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

LARGEST_LOG = 256 * 2**20  # then it becomes rank-N.log.old, and a new one begins


def append(folder: Path, rank: int, text: str) -> None:
    path = folder / f"rank-{rank}.log"
    # A full disk costs the log, not the cell.
    with contextlib.suppress(OSError), open(path, "ab") as log:
        log.write(text.encode(errors="backslashreplace"))
        if log.tell() > LARGEST_LOG:
            os.replace(path, f"{path}.old")
