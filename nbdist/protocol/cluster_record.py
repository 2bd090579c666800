"""The files by which a kept cluster is found again. They hold its keys, so they are private."""

import os
import socket
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from nbdist.errors import ClusterError
from nbdist.options import json_file
from nbdist.options.values import suggest
from nbdist.protocol.agent_config import Keys, check_connection
from nbdist.system.files import write_private_json
from nbdist.system.processes import birth_of

FORMAT = 1
_ABANDONED_SECONDS = 3600  # on a shared home, how another machine's dead head is recognised


@dataclass(frozen=True)
class ClusterRecord:
    id: str
    host: str
    pid: int  # of the head
    birth: str  # of that process, since ids are reused
    port: int
    keys: Keys
    logs: str
    folder: str  # the notebook's
    version: str

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_alive(self) -> bool:
        return birth_of(self.pid) == self.birth


def folder() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "nbdist", "clusters").absolute()


def make_folder() -> Path:
    path = folder()
    try:
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o700)
    except OSError as error:
        raise _cannot_record(path, error) from None
    return path


def write(path: Path, record: ClusterRecord) -> None:
    try:
        write_private_json(path, {"format": FORMAT, **asdict(record)})
    except OSError as error:
        raise _cannot_record(path.parent, error) from None


def _cannot_record(path: Path, error: OSError) -> ClusterError:
    return ClusterError(
        f"Cannot keep the cluster: its record cannot be written in {path} ({error.strerror}).\n"
        "Set XDG_STATE_HOME to a folder that you can write to, or leave out --keep."
    )


def read(path: Path) -> ClusterRecord:
    try:
        stored = json_file.read_object(path, most_mib=1)
        if json_file.decode(int, stored.get("format"), key="format") > FORMAT:
            raise ClusterError(f"{path} is from a newer nbdist.\nUpgrade nbdist to use it.")
        record: ClusterRecord = json_file.decode(ClusterRecord, stored)
        record = replace(record, logs=json_file.decode(str, stored["logs"], json_file.for_system))
        if record.is_here and record.is_alive:
            _check_usable(record)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ClusterError(
            f"{path} cannot be read as a cluster's record: {cause}.\nDelete it."
        ) from None
    return record


def _check_usable(record: ClusterRecord) -> None:
    check_connection("localhost", record.port, record.keys)
    if not Path(record.logs).name.startswith(f"nbdist-{record.id}-"):  # a stop deletes that folder
        raise ValueError("logs is not the cluster's folder")


def read_all() -> tuple[list[ClusterRecord], list[str]]:
    """The records of live clusters, and a complaint for each unreadable one. Clears stale ones."""
    records, complaints = [], []
    for path in sorted(filter(os.path.isfile, folder().glob("*.json"))):
        try:
            record = read(path)
            silent = time.time() - path.stat().st_mtime
            if record.is_alive if record.is_here else silent < _ABANDONED_SECONDS:
                records.append(record)
            else:
                path.unlink()
        except ClusterError as error:
            complaints += [str(error)] if path.exists() else []
        except OSError:
            continue  # its cluster has just ended
    return records, complaints


def find(cluster_id: str) -> ClusterRecord:
    """The record of a cluster on this machine, by its id or the start of it."""
    records, complaints = read_all()
    found = [record for record in records if cluster_id and record.id.startswith(cluster_id)]
    if len(found) > 1:
        ids = " and ".join(record.id for record in found)
        raise ClusterError(f"{cluster_id} is the start of {ids}.\nGive the whole id.")
    if not found:
        fix = suggest(cluster_id, (record.id for record in records))
        fix = fix or "It may have ended after its idle time. `nbdist list` shows those that run."
        raise ClusterError(
            "\n".join([f"No kept cluster has the id {cluster_id}.", fix, *complaints])
        )
    if not found[0].is_here:
        raise ClusterError(
            f"Cluster {found[0].id} was started on {found[0].host}, and only listens there.\n"
            f"Do this on {found[0].host}."
        )
    return found[0]
