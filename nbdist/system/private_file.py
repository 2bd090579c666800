"""Writing a file that holds a secret."""

import json
import os
import tempfile
from pathlib import Path


def write_json(path: Path, content: object) -> None:
    """Atomically, and with mode 0600. Raises OSError."""
    descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            json.dump(content, file, indent=1)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
