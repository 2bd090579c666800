"""Readers for the options that say which nodes to use and where they meet."""

import ipaddress
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import values

MOST_NODES = 4096

port = values.whole_number(1, 65535)
_node_count = values.whole_number(1, MOST_NODES)


@dataclass(frozen=True)
class NodeCount:
    least: int
    most: int

    @property
    def elastic(self) -> bool:
        return self.least < self.most

    def __str__(self) -> str:
        return f"{self.least}:{self.most}" if self.elastic else str(self.least)


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int | None = None  # 0 for any free one

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port is None else f"{host}:{self.port}"


def node_count(value: Any, flag: str) -> NodeCount:
    if isinstance(value, NodeCount):
        return value
    parts = value.split(":") if isinstance(value, str) else values.several(value)
    if len(parts) not in (1, 2):
        raise values.refuse(flag, "N or MIN:MAX", value)
    least, most = _node_count(parts[0], flag), _node_count(parts[-1], flag)
    if least > most:
        raise OptionError(
            f"{flag} {least}:{most} asks for at least {least} nodes but at most {most}.\n"
            f"The minimum comes first: {flag} {most}:{least}."
        )
    return NodeCount(least, most)


def seconds_or_zero(value: Any, flag: str) -> float:
    return 0.0 if str(value) in ("0", "0.0", "0s") else values.seconds(value, flag)


def host(value: Any, flag: str) -> str:
    """A host name or an IP address."""
    name = values.text(value, flag).strip()
    name = name[1:-1] if name[0] + name[-1] == "[]" else name
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        if not re.fullmatch(r"\w[\w-]{0,62}(\.[\w-]{1,63})*\.?", name):
            raise values.refuse(flag, "a host name or an IP address", value) from None
        return name
    if address.is_unspecified:
        raise OptionError(
            f"{flag} needs an address that nodes can connect to, and {name} means every address.\n"
            "Name one, or leave the option out to have it found."
        )
    return str(address)


def endpoint(value: Any, flag: str) -> Endpoint:
    text = values.text(str(value) if isinstance(value, Endpoint) else value, flag).strip()
    if "/" in text:
        raise values.refuse(flag, "HOST or HOST:PORT", value, "For example: node1:29400.")
    match = re.fullmatch(r"(\[.+\]|[^:]+):([^:]*)", text)
    if not match:
        return Endpoint(host(text, flag))
    if not re.fullmatch(r"[0-9]{1,5}", match[2]) or int(match[2]) > 65535:
        raise values.refuse(flag, "HOST:PORT, with a port up to 65535", value)
    return Endpoint(host(match[1], flag), int(match[2]))


def _names(value: Any, flag: str, pattern: str, wanted: str) -> tuple[str, ...]:
    listed = values.comma_separated(value, flag)
    if not listed:
        raise values.refuse(flag, wanted, value)
    if len(listed) > MOST_NODES:
        raise OptionError(f"{flag} has {len(listed)} names.\nGive {MOST_NODES} at most.")
    for name, count in Counter(listed).items():
        if not re.fullmatch(pattern, name):
            raise values.refuse(flag, wanted, name)
        if count > 1:
            raise OptionError(f"{flag} has {name} twice.\nName each one once.")
    return tuple(listed)


def ssh_hosts(value: Any, flag: str) -> tuple[str, ...]:
    wanted = "ssh destinations joined by commas, such as gpu1,me@gpu2"
    return _names(value, flag, r"[\w:][\w.@:%/\[\]-]*", wanted)


def interfaces(value: Any, flag: str) -> tuple[str, ...]:
    return _names(value, flag, r"\w[\w.:-]*", "network interfaces, such as ib0 or bond0,ib0")


def plain_word(value: Any, flag: str) -> str:
    """A name for Slurm. It goes into Slurm's records, whose lines it must not break."""
    word = values.text(str(value) if type(value) is int else value, flag)
    if not word.isprintable():
        raise values.refuse(flag, "one line of text", value)
    return word


def slurm_time(value: Any, flag: str) -> str:
    """One of Slurm's own spellings, from those or from `2h`, `90m` and `1h30m`."""
    text = str(value).strip()
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return "UNLIMITED"
    if re.fullmatch(r"([0-9]{1,4}-)?[0-9]{1,7}(:[0-9]{1,4}){0,2}", text):
        return text
    part = r"[0-9]{0,7}\.?[0-9]{1,7}[smhd]"
    if re.fullmatch(f"({part}){{1,4}}", text):
        total = sum(float(each[:-1]) * values.SECONDS[each[-1]] for each in re.findall(part, text))
        if total:
            return str(math.ceil(round(total / 60, 6)))
    raise values.refuse(flag, "minutes, H:MM:SS, D-HH:MM:SS, or a time such as 90m or 2h", value)


def slurm_memory(value: Any, flag: str) -> str:
    match = re.fullmatch(r"([0-9]{1,12})(?:([KMGT])I?B?)?", str(value).strip().upper())
    if not match:
        raise values.refuse(flag, "the memory of each node, such as 64G", value)
    return match[1] + (match[2] or "")


def slurm_gpus(value: Any, flag: str) -> str:
    if not re.fullmatch(r"(\w[\w.-]*:)?[0-9]{1,3}", str(value)):
        raise values.refuse(flag, "a number, or a type and a number such as a100:4", value)
    return str(value)


def slurm_job(value: Any, flag: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,9}(_[0-9]{1,9})?", str(value)):
        raise values.refuse(flag, "the id of a running job, as squeue shows it", value)
    return str(value)


# Slurm's options that would break the layout of one agent per node, and what to use instead.
_OURS = {
    "--nodes": "--nnodes",
    "-N": "--nnodes",
    "--ntasks": "--nproc",
    "-n": "--nproc",
    "--ntasks-per-node": "--nproc",
    "--ntasks-per-gpu": "--nproc",
    "--tasks-per-node": "--nproc",
    "--gpus-per-task": "--gpus-per-node",
    "--jobid": "--jobid",
}

# With these, a job could not be found again to cancel it.
_HIDING = ("--clusters", "--cluster", "-M", "--quiet", "-Q")


def slurm_flag(argument: str) -> str:
    """The flag of `--flag=value` or `-fvalue`."""
    return argument.partition("=")[0] if argument.startswith("--") else argument[:2]


def slurm_arguments(value: Any, flag: str) -> tuple[str, ...]:
    arguments = tuple(values.text(item, flag) for item in values.several(value))
    for argument in arguments:
        if not re.match(r"--[a-z][a-z0-9-]*(=|\Z)|-[A-Za-z]", argument):
            fix = f"Join its value with =, as in {flag}=--nodelist=node1, and repeat {flag}."
            raise values.refuse(flag, "one Slurm option", argument, fix)
        if slurm_flag(argument) in _HIDING:
            raise OptionError(
                f"{flag} cannot give {slurm_flag(argument)}: nbdist could then neither follow the "
                "job nor cancel it.\nLeave it out, and start from a login node of that cluster."
            )
        if ours := _OURS.get(slurm_flag(argument)):
            raise OptionError(
                f"{flag} cannot give {slurm_flag(argument)}: nbdist runs one task on each node, "
                f"which starts that node's ranks.\nUse {ours}."
            )
    return arguments
