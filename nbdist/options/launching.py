"""What the options for nodes mean together, and which of them contradict each other."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nbdist.errors import OptionError
from nbdist.options.nodes import Endpoint, slurm_flag
from nbdist.options.parser import flag_of

if TYPE_CHECKING:
    from nbdist.options.cluster import ClusterOptions

NEW_JOB_OPTIONS = ("partition", "account", "qos", "time", "constraint", "reservation")
STEP_OPTIONS = ("gpus_per_node", "cpus_per_rank", "mem", "slurm_arg")
SLURM_OPTIONS = (*NEW_JOB_OPTIONS, *STEP_OPTIONS, "jobid")

_SHORT_FLAGS = {"partition": "-p", "account": "-A", "qos": "-q", "time": "-t", "constraint": "-C"}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

STATIC_PORT, C10D_PORT = 29500, 29400  # torchrun's


@dataclass(frozen=True)
class Rendezvous:
    """Where things must listen. Whatever is None or 0 is found automatically."""

    static: bool
    nodes: Endpoint | None  # on the head's machine
    store_host: str | None
    store_port: int
    store_options: tuple[str, ...]  # those that placed the store


def meeting(options: ClusterOptions) -> Rendezvous:
    static, endpoint = is_static(options), options.rdzv_endpoint
    masters = tuple(_given(options, ("master_addr", "master_port")))
    if endpoint and static:
        port = (options.master_port or STATIC_PORT) if endpoint.port is None else endpoint.port
        return Rendezvous(True, None, endpoint.host, port, ("rdzv_endpoint",))
    if endpoint and endpoint.port is None:
        endpoint = Endpoint(endpoint.host, C10D_PORT)
    return Rendezvous(static, endpoint, options.master_addr, options.master_port or 0, masters)


def is_static(options: ClusterOptions) -> bool:
    """As in torchrun, an endpoint is static by default, unless the number of nodes may change."""
    if options.rdzv_backend:
        return options.rdzv_backend == "static"
    return bool(options.rdzv_endpoint) and not options.elastic


def named_launcher(options: ClusterOptions) -> str | None:
    """The launcher that the options name or imply."""
    return options.launcher or next((name for name, _ in _implied(vars(options))), None)


def by_slurm_arg(options: ClusterOptions, name: str) -> str | None:
    """The value that --slurm-arg gives for one of our own Slurm options."""
    for argument in options.slurm_arg:
        if (flag := slurm_flag(argument)) in (flag_of(name), _SHORT_FLAGS.get(name)):
            return argument.removeprefix(flag).removeprefix("=")
    return None


def displaced_by(given: Mapping[str, Any]) -> set[str]:
    """The earlier options that give way to these: a preset's partition to --launcher local."""
    launcher = given.get("launcher") or next((name for name, _ in _implied(given)), None)
    gone = {"launcher", "join_file", "hosts", *SLURM_OPTIONS} if launcher else set()
    gone -= set(_OPTIONS_OF.get(launcher or "", ()))
    if given.get("jobid"):
        gone |= set(NEW_JOB_OPTIONS)
    if any(given.get(name) for name in NEW_JOB_OPTIONS):
        gone.add("jobid")
    if launcher == "local" or given.get("hosts"):
        gone |= {"nnodes", "last_call"}
    if given.get("nnodes") and not given["nnodes"].elastic:
        gone.add("last_call")
    return gone - set(given)


_OPTIONS_OF = {"slurm": SLURM_OPTIONS, "ssh": ("hosts",), "external": ("join_file",)}


def _implied(given: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each launcher that an option belongs to, with that option's flag."""
    return [
        (launcher, flag_of(name))
        for launcher, names in _OPTIONS_OF.items()
        for name in names
        if given.get(name)
    ]


def _given(options: ClusterOptions, names: Iterable[str]) -> list[str]:
    return [name for name in names if getattr(options, name)]


def check(options: ClusterOptions) -> None:
    """Raises OptionError for options that cannot all be honoured."""
    _check_standalone(options)
    _check_launcher(options)
    _check_size(options)
    _check_rendezvous(options)


def _check_launcher(options: ClusterOptions) -> None:
    implied, launcher = _implied(vars(options)), named_launcher(options)
    for other, flag in implied:
        if other != launcher:
            cause = f"--launcher {launcher}" if options.launcher else implied[0][1]
            raise OptionError(
                f"{flag} is for the {other} launcher, but {cause} chooses {launcher}.\n"
                "Drop one of them."
            )
    if launcher == "ssh" and not options.hosts:
        raise OptionError("--launcher ssh needs to know the hosts.\nAdd --hosts a,b.")
    if launcher == "external" and (names := _given(options, ("python", "setup"))):
        raise OptionError(
            f"{flag_of(names[0])} cannot apply to nodes that you start yourself.\n"
            "Run `nbdist join` in the environment that the ranks should have."
        )
    for name in _given(options, (*NEW_JOB_OPTIONS, "mem")):
        if by_slurm_arg(options, name) is not None:
            raise OptionError(f"{flag_of(name)} is also given in --slurm-arg.\nKeep one of them.")
    if options.jobid and (names := _given(options, NEW_JOB_OPTIONS)):
        raise OptionError(
            f"{flag_of(names[0])} describes a new job, but --jobid uses one that already runs.\n"
            "Drop one of them."
        )


def _check_size(options: ClusterOptions) -> None:
    size, hosts = options.nnodes, len(options.hosts)
    if size and size.most > 1 and options.launcher == "local":
        raise OptionError(
            f"--launcher local is this one machine, but --nnodes is {size}.\n"
            "Use --launcher slurm, --hosts a,b or --launcher external."
        )
    if size and hosts and not size.least <= hosts <= size.most:
        raise OptionError(
            f"--nnodes is {size}, but --hosts names {hosts}.\nLeave --nnodes out to use them all."
        )
    if "last_call" in options.sources and not options.elastic:
        raise OptionError(
            "--last-call is the wait for more nodes than the minimum, and the number of nodes is "
            "fixed.\nGive a range such as --nnodes 1:3, or drop --last-call."
        )


def _check_standalone(options: ClusterOptions) -> None:
    if not options.standalone:
        return
    others = _given(options, ("rdzv_backend", "rdzv_endpoint", "interface"))
    others += ["nnodes"] if options.nnodes and options.nnodes.most > 1 else []
    others += ["hosts"] if len(options.hosts) > 1 else []
    if options.master_addr not in (None, *_LOOPBACK):
        others.append("master_addr")
    if others:
        raise OptionError(
            "--standalone is one node whose ranks meet on loopback, which rules out this "
            f"{flag_of(others[0])}.\nDrop one of them."
        )


def _check_rendezvous(options: ClusterOptions) -> None:
    endpoint, met = options.rdzv_endpoint, meeting(options)
    if met.static and options.elastic:
        raise OptionError(
            "--rdzv-backend static fixes each node's rank, so the number of nodes cannot vary as "
            f"in --nnodes {options.nnodes}.\nUse --rdzv-backend c10d, or one number."
        )
    if endpoint and met.static:
        for name, wanted in (("master_addr", met.store_host), ("master_port", met.store_port)):
            if getattr(options, name) not in (None, wanted):
                raise OptionError(
                    f"{flag_of(name)} {getattr(options, name)} differs from --rdzv-endpoint "
                    f"{endpoint}. With the static backend the endpoint is the ranks' store, so "
                    "MASTER_ADDR and MASTER_PORT equal it.\n"
                    "Drop one of them, or use --rdzv-backend c10d, whose store is a second port."
                )
    several = named_launcher(options) == "slurm" and options.nnodes and options.nnodes.least > 1
    for host in (met.store_host, met.nodes and met.nodes.host):
        if several and host in _LOOPBACK:
            raise OptionError(
                f"The nodes of a Slurm job cannot meet at {host}: each has its own loopback.\n"
                "Leave the address out to have one found."
            )
    same_port = met.nodes and met.store_port and met.nodes.port == met.store_port
    here = named_launcher(options) in (None, "local") and not options.nnodes
    if met.nodes and same_port and (here or met.store_host == met.nodes.host):
        raise OptionError(
            f"--master-port {met.store_port} is also the port of --rdzv-endpoint. With c10d, nodes "
            "meet at the endpoint and the ranks' store is a second port.\n"
            "Choose another --master-port, or leave it out."
        )
