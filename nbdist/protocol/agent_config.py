"""What an agent needs to join a cluster. It holds a secret, so it travels on standard input."""

import json
import re
from dataclasses import asdict, dataclass

from nbdist.version import __version__

STEP_NAME = "nbdist"  # of the Slurm steps in which agents run
_KEY = r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}"  # 32 bytes in ZeroMQ's Z85


@dataclass(frozen=True)
class Keys:
    """The CURVE keys that let a client in."""

    server_public: str
    public: str
    secret: str


def check_connection(host: str, port: int, keys: Keys) -> None:
    """Raises ValueError for what no socket would take."""
    if not (host.encode("idna") and 0 < port < 65536):
        raise ValueError(f"{host}:{port} is no address")
    if not all(re.fullmatch(_KEY, key) for key in asdict(keys).values()):
        raise ValueError("a key is damaged")


@dataclass(frozen=True)
class ForkserverConfig:
    """How a node's fork server is started."""

    folder: str
    env: dict[str, str]
    preload: list[str]
    import_path: list[str]


@dataclass(frozen=True)
class AgentConfig:
    """Do not rename a field: join files and agents of other versions have these names."""

    cluster: str  # its --rdzv-id, or else its id
    addresses: list[tuple[str, int]]  # of the head; an agent takes one that it can reach
    keys: Keys
    recipe: ForkserverConfig
    scratch: str  # where the agent keeps its files, if the node has this folder
    launcher: str  # its name, for those same readers
    place: int | None = None  # among the nodes
    # Whether an agent cancels its Slurm job once the head is "unreachable", or "never".
    cancel_job: str = "never"
    version: str = __version__
    remote: bool = True  # these two are as on `Launcher`
    started_by_user: bool = False
    place_variable: str = ""  # where agents share one config, its value is added to `place`

    def to_line(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"
