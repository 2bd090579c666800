"""Clusters that outlive their kernel, seen from a kernel or a terminal."""

import contextlib
import os
import socket
from typing import Any

from nbdist.cluster.connection import HeadConnection
from nbdist.cluster.head_process import HeadProcess
from nbdist.errors import ClusterError
from nbdist.head.api import on_head
from nbdist.protocol import cluster_record
from nbdist.protocol.cluster_record import ClusterRecord
from nbdist.protocol.rpc import bind_request
from nbdist.text.table import table
from nbdist.version import __version__

_ANSWER_SECONDS = 10
_DESCRIBE = bind_request(on_head.requests.describe)


def keep(connection: HeadConnection, idle_limit: float) -> None:
    head = connection.process
    record = ClusterRecord(
        id=head.id,
        host=socket.gethostname(),
        pid=head.pid,
        birth=head.birth or "",
        port=head.port,
        keys=head.keys,
        logs=head.folder,
        folder=os.getcwd(),
        version=__version__,
    )
    path = cluster_record.make_folder() / f"{head.id}.json"
    connection.request(on_head.requests.keep, idle_limit, path, record)


def is_driven_elsewhere(connection: HeadConnection) -> bool:
    with contextlib.suppress(ClusterError):
        described = connection.send(_DESCRIBE, _ANSWER_SECONDS)
        return described["kernel_pid"] not in (None, os.getpid())
    return False


def attach(cluster_id: str | None) -> tuple[HeadConnection, int | None, list[int]]:
    """Take a cluster over. Also gives the kernel that loses it, and the unwatched operations."""
    record = cluster_record.find(cluster_id or _the_only_free_one())
    if record.version != __version__:
        raise ClusterError(
            f"Cluster {record.id} runs nbdist {record.version}, and this is {__version__}.\n"
            f"Attach from that version, or end it with: nbdist stop {record.id}"
        )
    connection = HeadConnection(_process(record))
    attaching = bind_request(on_head.requests.attach, connection.token, os.getpid())
    loser, operations = connection.send(attaching, _ANSWER_SECONDS)
    connection.kept = True
    return connection, loser, operations


def _the_only_free_one() -> str:
    clusters, complaints = survey()
    if not clusters:
        fix = "Start one with --keep, and it will outlive its kernel."
        raise ClusterError("\n".join(["There is no kept cluster to attach to.", fix, *complaints]))
    free = [each for each in clusters if each["kernel_pid"] in (None, os.getpid())]
    if len(free) == 1:
        return str(free[0]["id"])
    fact = (
        "There are several kept clusters." if free else "Another kernel drives each kept cluster."
    )
    raise ClusterError(f"{fact}\n{describe(clusters)}\nName the one to take: %nbdist attach ID")


def stop(cluster_id: str) -> str:
    """End a kept cluster, of any version, and give its whole id."""
    record = cluster_record.find(cluster_id)
    _process(record).end()
    return record.id


def survey() -> tuple[list[dict[str, Any]], list[str]]:
    """What each kept cluster is doing, and a complaint for each record that cannot be read."""
    found, complaints = cluster_record.read_all()
    return [_look_at(record) for record in found], complaints


def _look_at(record: ClusterRecord) -> dict[str, Any]:
    known = {"id": record.id, "host": record.host, "folder": record.folder}
    unknown = {"ranks": None, "state": "unknown", "kernel_pid": None, "ends_in_s": None}
    if record.is_here and record.version == __version__:
        with (
            contextlib.closing(HeadConnection(_process(record))) as connection,
            contextlib.suppress(ClusterError),
        ):
            return known | connection.send(_DESCRIBE, _ANSWER_SECONDS)
    return known | unknown


def describe(clusters: list[dict[str, Any]]) -> str:
    if not clusters:
        return "No kept cluster is running."
    rows = [
        [
            each["id"],
            each["host"],
            each["ranks"] or "-",
            each["state"],
            each["kernel_pid"] or "-",
            "-" if each["ends_in_s"] is None else f"{each['ends_in_s'] / 60:.1f} min",
            each["folder"],
        ]
        for each in clusters
    ]
    return "\n".join(table(["id", "host", "ranks", "state", "kernel", "ends in", "folder"], *rows))


def _process(record: ClusterRecord) -> HeadProcess:
    return HeadProcess(record.id, record.logs, record.pid, record.birth, record.port, record.keys)
