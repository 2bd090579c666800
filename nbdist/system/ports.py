"""The TCP ports on which a tree of processes really listens."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class OpenPort:
    ip: str
    port: int
    pid: int
    program: str
    lineage: tuple[int, ...]  # its process, that one's parent, and so on up to the root


def open_ports(without: Collection[int] = ()) -> list[OpenPort]:
    """Those of this process and of all below it, but for the trees under `without`."""
    root = psutil.Process()
    lineages: dict[int, tuple[int, ...]] = {}
    found: dict[tuple[str, int], OpenPort] = {}
    # Parents first, since their forks inherit their sockets.
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            lineage = lineages[process.pid] = (process.pid, *lineages.get(process.ppid(), ()))
            if not set(lineage).isdisjoint(without):
                continue
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN:
                    port = OpenPort(*each.laddr, process.pid, process.name(), lineage)
                    found.setdefault((port.ip, port.port), port)
    return list(found.values())
