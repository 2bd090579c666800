"""Each rank's whole output, in a file on the head's machine."""

import os
from pathlib import Path

LARGEST_LOG = 256 * 2**20  # then it becomes rank-N.log.old, and a new one begins


class RankLogs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._trouble = ""

    def append(self, rank: int, text: str) -> None:
        """A full disk costs the log, not the cell."""
        path = self._folder / f"rank-{rank}.log"
        try:
            with open(path, "ab") as log:
                log.write(text.encode(errors="backslashreplace"))
                if log.tell() > LARGEST_LOG:
                    os.replace(path, f"{path}.old")
        except OSError as error:
            self._trouble = (
                f"Some output is missing from the logs in {self._folder}: {error.strerror}.\n"
                "Make room there, or set TMPDIR before the next start."
            )

    def take_trouble(self) -> str:
        """What has gone wrong since this was last asked, or nothing."""
        trouble, self._trouble = self._trouble, ""
        return trouble
