"""The file with which `nbdist join` gets into a cluster. It holds the secret."""

from __future__ import annotations

import json
import os
import tempfile
from dataclasses import asdict
from pathlib import Path

from nbdist.errors import StartError
from nbdist.ticket import Ticket

FORMAT = 1


def write(path: Path, ticket: Ticket) -> None:
    """In one step, and for the user's eyes only. It replaces nothing but another join file."""
    try:
        if path.exists() and path.stat().st_size and not _is_join_file(path):
            raise StartError(
                f"Will not write the join file over {path}, which is something else.\n"
                "Give --join-file another name."
            )
        descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
        with os.fdopen(descriptor, "w") as file:
            json.dump({"format": FORMAT, **asdict(ticket)}, file, indent=1)
        os.replace(draft, path)
    except OSError as error:
        raise StartError(
            f"Cannot write the join file {path}: {error.strerror}.\n"
            "Give --join-file a place that you can write to and that the nodes can read."
        ) from None


def read(path: Path) -> Ticket:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT:
            raise StartError(
                f"{path} has format {fields['format']}, from another version of nbdist, and this "
                f"one reads format {FORMAT}.\nInstall the notebook's version here."
            )
        return Ticket.from_fields(fields)
    except OSError as error:
        raise StartError(
            f"Cannot read the join file {path}: {error.strerror}.\n"
            "It exists while its cluster runs. Without a shared file system, copy it here."
        ) from None
    except (ValueError, KeyError, TypeError):
        raise StartError(
            f"{path} is not a join file, or is damaged.\n"
            "Use the file that `%nbdist start --launcher external` names."
        ) from None


def _is_join_file(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            return {"format", "keys", "cluster"} <= set(json.loads(file.read(2**22)))
    except (ValueError, TypeError):
        return False
