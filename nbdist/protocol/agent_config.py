"""What an agent needs to join a cluster. It holds a secret, so it travels on standard input."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from nbdist.version import __version__


@dataclass(frozen=True)
class Keys:
    """The CURVE keys that let a client in."""

    server_public: str
    public: str
    secret: str


@dataclass(frozen=True)
class ForkserverConfig:
    """How a node's template is made."""

    folder: str
    env: dict[str, str]
    preload: list[str]
    import_path: list[str]


@dataclass(frozen=True)
class AgentConfig:
    cluster: str  # its --rdzv-id, or else its id
    addresses: list[tuple[str, int]]  # of the head; an agent takes one that it can reach
    keys: Keys
    recipe: ForkserverConfig
    scratch: str  # where the agent keeps its files, if the node has this folder
    launcher: str = "local"
    place: int | None = None  # among the nodes; in a Slurm step, that of the step's first node
    # When an agent cancels its Slurm job: "never", when the head is known to be "dead", or also
    # when the head is merely "unreachable".
    cancel_job: str = "never"
    version: str = __version__

    def to_line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def from_fields(cls, given: Mapping[str, Any]) -> AgentConfig:
        fields = {name: given[name] for name in cls.__dataclass_fields__ if name in given}
        fields.update(keys=Keys(**fields["keys"]), recipe=ForkserverConfig(**fields["recipe"]))
        fields["addresses"] = [(str(host), int(port)) for host, port in fields["addresses"]]
        return cls(**fields)
