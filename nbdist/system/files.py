"""Reading what /sys and /proc may or may not have, and keeping files private."""

import errno
import json
import os
import tempfile
from pathlib import Path


def read_text(path: Path) -> str:
    """A file's text, or nothing if it is missing or forbidden."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def restore_folder(path: Path) -> None:
    """Make a private folder again, if a cleaner of temporary files has removed it."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.lstat().st_uid != os.getuid():  # its name was there for all to see
        raise PermissionError(errno.EACCES, "Another user has taken its name", str(path))


def write_private_json(path: Path, content: object) -> None:
    """Atomically, and with mode 0600. Raises OSError."""
    descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            json.dump(content, file, indent=1)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
