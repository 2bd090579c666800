"""What an agent needs to join a cluster. It holds a secret, so it travels on standard input."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

from nbdist.version import __version__


@dataclass(frozen=True)
class Keys:
    """The CURVE keys that let a client in."""

    server_public: str
    public: str
    secret: str


@dataclass(frozen=True)
class Recipe:
    """How a node's template is made."""

    folder: str
    env: dict[str, str]
    preload: list[str]
    import_path: list[str]


@dataclass(frozen=True)
class Ticket:
    address: str
    port: int
    keys: Keys
    recipe: Recipe
    scratch: str  # where the agent keeps its files, if the node has this folder
    version: str = __version__

    def to_line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> Ticket:
        fields = json.loads(line)
        fields.update(keys=Keys(**fields["keys"]), recipe=Recipe(**fields["recipe"]))
        return cls(**fields)
