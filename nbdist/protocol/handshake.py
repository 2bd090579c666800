"""How an agent introduces itself, and how it is sent away.

Both messages are plain dictionaries, so that two versions of nbdist can tell each other apart.
"""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from nbdist.system.network import Address

SILENCE_SECONDS = 8  # without a heartbeat for this long, a node counts as silent
HEAD_UNREACHABLE = os.EX_UNAVAILABLE  # the exit status by which an agent tells its launcher so


@dataclass(frozen=True)
class LauncherTask:
    """One of the processes that torchrun, srun or mpirun has started, one for each rank."""

    launcher: str
    launch: str  # tells one run of the launcher from another
    rank: int
    size: int
    gpus: int | None = None  # that Slurm has granted on its node
    per_node: str = ""  # the launcher's flag for {n} tasks on each node


@dataclass(frozen=True)
class Handshake:
    host: str
    pid: int
    version: str
    ticket_version: str  # of its config or join file. Other versions look for this name.
    cluster: str
    place: int | None = None  # the node rank that it was given or asks for
    task: LauncherTask | None = None
    addresses: tuple[Address, ...] = ()
    own_ip: str = "127.0.0.1"  # the two ends of its link to the head
    head_ip: str = "127.0.0.1"
    socket_names: Mapping[str, str] = field(default_factory=dict)  # its own *_SOCKET_IFNAME
    has_folder: bool = True  # the notebook's

    @property
    def machine(self) -> tuple[str, frozenset[str]]:
        """Tells machines apart. A name alone does not: cloned ones often share theirs."""
        return self.host, frozenset(address.ip for address in self.addresses)

    def to_message(self) -> dict[str, Any]:
        return {**asdict(self), "addresses": [*map(asdict, self.addresses)]}


WELCOME = {"welcome": True}
RESUME = {"resume": True}  # an agent's first words on a new connection


def dismissal(reason: str, failed: bool) -> dict[str, Any]:
    return {"leave": reason, "failed": failed}


def heartbeat_identity(identity: bytes) -> bytes:
    """The name of an agent's second connection, which carries only heartbeats."""
    return identity + b"/heartbeat"
