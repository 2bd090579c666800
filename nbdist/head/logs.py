"""Each rank's whole output, in a file on the head's machine."""

import contextlib
import errno
import os
from pathlib import Path

from nbdist.system.files import restore_folder

LARGEST_LOG = 256 * 2**20  # then it becomes rank-N.log.old, and a new one begins


class RankLogs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._trouble = ""

    def append(self, rank: int, text: str) -> None:
        """A full disk costs the log, not the cell."""
        path = self._folder / f"rank-{rank}.log"
        try:
            try:
                _write(path, text)
            except FileNotFoundError:
                self.restore()
                _write(path, text)
        except OSError as error:
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            self._trouble = (
                f"Some output is missing from the logs in {self._folder}: {error.strerror}.\n"
                f"{'Make room there, or set' if is_full else 'Set'} TMPDIR before the next start."
            )

    def restore(self) -> None:
        """Make the folder again if it has been deleted. Raises OSError."""
        if not self._folder.exists():
            self._trouble = (
                f"The earlier logs in {self._folder} were deleted by something else, such as a "
                "cleaner of temporary files."
            )
        restore_folder(self._folder)

    def renumber(self, old: int, new: int) -> None:
        self._rename(f"rank-{old}", f"rank-{new}")

    def set_aside(self, rank: int, suffix: str) -> None:
        """The log of a rank whose number passes to another."""
        self._rename(f"rank-{rank}", f"rank-{rank}-{suffix}")

    def _rename(self, old: str, new: str) -> None:
        for ending in (".log", ".log.old"):
            with contextlib.suppress(OSError):  # it has printed nothing
                os.replace(self._folder / f"{old}{ending}", self._folder / f"{new}{ending}")

    def take_trouble(self) -> str:
        """What has gone wrong since this was last asked, or nothing."""
        trouble, self._trouble = self._trouble, ""
        return trouble


def _write(path: Path, text: str) -> None:
    with open(path, "ab") as log:
        log.write(text.encode(errors="backslashreplace"))
        if log.tell() > LARGEST_LOG:
            os.replace(path, f"{path}.old")
