"""Reading what /sys and /proc may or may not have."""

from pathlib import Path


def read_text(path: Path) -> str:
    """A file's text, or nothing if it is missing or forbidden."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
