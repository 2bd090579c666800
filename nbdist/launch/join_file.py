"""The file with which `nbdist join` gets into a cluster. It holds the secret."""

from dataclasses import asdict
from pathlib import Path

from nbdist.errors import StartError
from nbdist.options import json_file
from nbdist.protocol.agent_config import AgentConfig, check_connection
from nbdist.system.files import write_private_json

FORMAT = 1

_MOST_MIB = 4
# True of every agent that has a join file, and so not stored.
_IMPLIED = {"remote": True, "started_by_user": True, "place_variable": ""}


def write(path: Path, config: AgentConfig) -> None:
    """It replaces nothing but another join file."""
    try:
        if path.exists() and not _may_replace(path):
            raise StartError(
                f"Will not write the join file over {path}, which is something else.\n"
                "Give --join-file another name."
            )
        stored = {key: value for key, value in asdict(config).items() if key not in _IMPLIED}
        write_private_json(path, {"format": FORMAT, **stored})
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
        config: AgentConfig = json_file.decode(AgentConfig, fields | _IMPLIED, json_file.for_system)
        _check_usable(config)
        return config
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


def _check_usable(config: AgentConfig) -> None:
    if not config.addresses:
        raise ValueError("it has no address")
    for host, port in config.addresses:
        check_connection(host, port, config.keys)
    if config.launcher != "external" or config.cancel_job != "never":
        raise ValueError("it is for another launcher")
    if not all(name and "=" not in name for name in config.recipe.env):
        raise ValueError("a variable has no proper name")


def _may_replace(path: Path) -> bool:
    if not path.is_file():  # /dev/null is empty too
        return False
    try:
        return {"format", "keys", "cluster"} <= set(json_file.read_object(path, _MOST_MIB))
    except ValueError:
        return not path.stat().st_size
