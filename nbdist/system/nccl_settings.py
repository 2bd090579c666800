"""NCCL's own settings: where it reads them, and those with which ranks can share a GPU."""

import os
import pwd
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from nbdist.errors import OptionError

# NCCL refuses two ranks on one GPU of one host, so each rank poses as a host of its own.
HOST_ID = "NCCL_HOSTID"
# On a node whose ranks do so.
POSING = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}
# On every node then, as both ends of a connection must choose the same network.
SOCKETS_ONLY = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_NVLS_ENABLE": "0",
}

SYSTEM_FILE = Path("/etc/nccl.conf")


def conflicts(needed: Mapping[str, str], given: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each given setting that is not as needed, with the need in words."""
    for name, value in needed.items():
        if given.get(name, value).lower() != value.lower():
            yield name, f"another {name} for each rank" if name == HOST_ID else f"{name}={value}"


def check_for_sharing(env: Mapping[str, str], host: str) -> None:
    """Raises OptionError if --env asks for what a shared GPU rules out."""
    for name, need in conflicts({HOST_ID: "", **POSING, **SOCKETS_ONLY}, env):
        raise OptionError(
            f"Cannot use --env {name}={env[name]}: ranks share a GPU on {host}, which needs "
            f"{need}.\nLeave it out, or start no more ranks than there are GPUs."
        )


def in_force(environ: Mapping[str, str], system_file: Path = SYSTEM_FILE) -> dict[str, str]:
    """As NCCL finds them: the environment, then the user's file, then the system's. First wins."""
    found = dict(environ)
    for file in (environ.get("NCCL_CONF_FILE") or _users_file(), str(system_file)):
        with suppress(OSError):
            for line in Path(file).read_text(errors="replace").split("\n"):
                name, equals, value = line.partition("=")
                if equals:
                    found.setdefault(name, value)
    return {name: value for name, value in found.items() if name.startswith("NCCL_")}


def _users_file() -> str:
    try:
        return os.path.join(pwd.getpwuid(os.getuid()).pw_dir, ".nccl.conf")  # NCCL ignores HOME
    except KeyError:
        return ""


def only_interface(name: str) -> str:
    """For NCCL_SOCKET_IFNAME, where a bare eth1 is a prefix and so also matches eth10."""
    return f"={name}"
