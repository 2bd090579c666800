"""Each rank's whole output, in a file on the head's machine."""

from __future__ import annotations

import os
from pathlib import Path

LARGEST_LOG = 256 * 2**20  # then it becomes rank-N.log.old, and a new one begins

_trouble = ""


def append(folder: Path, rank: int, text: str) -> None:
    """A full disk costs the log, not the cell."""
    global _trouble
    path = folder / f"rank-{rank}.log"
    try:
        with open(path, "ab") as log:
            log.write(text.encode(errors="backslashreplace"))
            if log.tell() > LARGEST_LOG:
                os.replace(path, f"{path}.old")
    except OSError as error:
        _trouble = (
            f"Some output is missing from the logs in {folder}: {error.strerror}.\n"
            "Make room there, or set TMPDIR before the next start."
        )


def take_trouble() -> str:
    """What has gone wrong since this was last asked, or nothing."""
    global _trouble
    trouble, _trouble = _trouble, ""
    return trouble
