"""The file with which `nbdist join` gets into a cluster. It holds the secret."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tempfile
from dataclasses import asdict
from pathlib import Path

from nbdist.errors import StartError
from nbdist.options import json_file
from nbdist.protocol.agent_config import AgentConfig, Keys

FORMAT = 1

_MOST_MIB = 4
_KEY = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")  # 32 bytes in ZeroMQ's Z85


def write(path: Path, ticket: AgentConfig) -> None:
    """In one step, and for the user's eyes only. It replaces nothing but another join file."""
    try:
        if path.exists() and not _may_replace(path):
            raise StartError(
                f"Will not write the join file over {path}, which is something else.\n"
                "Give --join-file another name."
            )
        descriptor, draft = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
        try:
            with os.fdopen(descriptor, "w") as file:
                json.dump({"format": FORMAT, **asdict(ticket)}, file, indent=1)
            os.replace(draft, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)
    except OSError as error:
        raise StartError(
            f"Cannot write the join file {path}: {error.strerror}.\n"
            "Give --join-file a place that you can write to and that the nodes can read."
        ) from None


def read(path: Path) -> AgentConfig:
    try:
        fields = json_file.read_object(path, _MOST_MIB)
        if (version := json_file.decode(int, fields.get("format"), key="format")) != FORMAT:
            raise StartError(
                f"{path} has format {version}, from another version of nbdist, and this "
                f"one reads format {FORMAT}.\nInstall the notebook's version here."
            )
        ticket: AgentConfig = json_file.decode(AgentConfig, fields, json_file.for_system)
        _check_usable(ticket)
        return ticket
    except OSError as error:
        raise StartError(
            f"Cannot read the join file {path}: {error.strerror}.\n"
            "It exists while its cluster runs. Without a shared file system, copy it here."
        ) from None
    except ValueError as error:
        raise StartError(
            f"{path} is not a join file, or is damaged: {error}.\n"
            "Use the file that `%nbdist start --launcher external` names."
        ) from None


def check_connection(host: str, port: int, keys: Keys) -> None:
    """Raises ValueError for what no socket would take."""
    if not (host.encode("idna") and 0 < port < 65536):
        raise ValueError(f"{host}:{port} is no address")
    if not all(map(_KEY.fullmatch, asdict(keys).values())):
        raise ValueError("a key is damaged")


def _check_usable(ticket: AgentConfig) -> None:
    if not ticket.addresses:
        raise ValueError("it has no address")
    for host, port in ticket.addresses:
        check_connection(host, port, ticket.keys)
    if ticket.launcher != "external" or ticket.cancel_job != "never":
        raise ValueError("it is for another launcher")
    if not all(name and "=" not in name for name in ticket.recipe.env):
        raise ValueError("a variable has no proper name")


def _may_replace(path: Path) -> bool:
    if not path.is_file():  # /dev/null is empty too
        return False
    try:
        return {"format", "keys", "cluster"} <= set(json_file.read_object(path, _MOST_MIB))
    except ValueError:
        return not path.stat().st_size
