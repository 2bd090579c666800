"""The TCP ports on which a tree of processes really listens."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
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
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    parents = {}
    for process in family[1:]:
        with contextlib.suppress(psutil.Error):
            parents[process.pid] = process.ppid()

    def lineage(pid: int) -> Iterator[int]:
        yield pid
        if pid in parents:
            yield from lineage(parents[pid])

    found: dict[tuple[str, int], OpenPort] = {}
    for process in family:  # parents first, since their forks inherit their sockets
        line = tuple(lineage(process.pid))
        if not set(line).isdisjoint(without):
            continue
        with contextlib.suppress(psutil.Error):
            for each in process.net_connections("tcp"):
                if each.status == psutil.CONN_LISTEN:
                    port = OpenPort(*each.laddr, process.pid, process.name(), line)
                    found.setdefault((port.ip, port.port), port)
    return list(found.values())
