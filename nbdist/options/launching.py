"""The options for nodes, what they mean together, and which of them contradict each other."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import nodes, values
from nbdist.options.nodes import Endpoint, slurm_flag
from nbdist.options.parser import flag_of, option

NEW_JOB_OPTIONS = ("partition", "account", "qos", "time", "constraint", "reservation")
STEP_OPTIONS = ("gpus_per_node", "cpus_per_rank", "mem", "slurm_arg")
SLURM_OPTIONS = (*NEW_JOB_OPTIONS, *STEP_OPTIONS, "jobid")

_SHORT_FLAGS = {"partition": "-p", "account": "-A", "qos": "-q", "time": "-t", "constraint": "-C"}
_OPTIONS_OF = {"slurm": SLURM_OPTIONS, "ssh": ("hosts",), "external": ("join_file",)}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

STATIC_PORT, C10D_PORT = 29500, 29400  # torchrun's


class OptionConflict(OptionError):
    """Options that cannot all be honoured. `names` are those that the message speaks of."""

    def __init__(self, message: str, *names: str) -> None:
        super().__init__(message)
        self.names = names


def _join_file(value: Any, flag: str) -> str:
    return os.path.abspath(values.path(value, flag))


@dataclass(frozen=True)
class LaunchOptions:
    python: str | None = option(
        None, values.path, "PATH", "The ranks' Python. The default is the notebook's."
    )
    setup: str | None = option(
        None,
        values.text,
        "COMMAND",
        "A shell command that runs on each node before Python, such as 'module load cuda'.",
    )
    preload: tuple[str, ...] = option(
        (),
        values.modules,
        "MODULES",
        "Modules to import once per node, before the ranks are forked, so that they share them.",
        repeats=True,
    )
    launcher: str | None = option(
        None,
        values.choice("local", "slurm", "ssh", "external"),
        "local|slurm|ssh|external",
        "What starts the nodes. A Slurm option or an allocation implies slurm, and --hosts ssh.",
    )
    nnodes: nodes.NodeCount | None = option(  # noqa: RUF009
        None,
        nodes.node_count,
        "N|MIN:MAX",
        "How many nodes. With a range, nodes may come and go. The default is 1, or all of the "
        "allocation or of --hosts.",
    )
    last_call: float = option(
        30.0, nodes.seconds_or_zero, "S", "With MIN nodes there, how long to wait for more (30 s)."
    )
    grace: float = option(
        300.0,
        nodes.seconds_or_zero,
        "TIME",
        "How long a silent node's ranks and their variables are held for its return (5m).",
    )
    start_timeout: float = option(
        600.0,
        values.seconds,
        "S",
        "How long a start may take. The default is 600 s, not counting time in Slurm's queue.",
    )
    partition: str | None = option(None, nodes.plain_word, "NAME", "Slurm: the job's partition.")
    account: str | None = option(None, nodes.plain_word, "NAME", "Slurm: the account to charge.")
    qos: str | None = option(None, nodes.plain_word, "NAME", "Slurm: the quality of service.")
    time: str | None = option(
        None, nodes.slurm_time, "TIME", "Slurm: the time limit, as in 30, 1:30:00, 90m or 2h."
    )
    constraint: str | None = option(
        None, nodes.plain_word, "FEATURES", "Slurm: features that the nodes must have."
    )
    reservation: str | None = option(None, nodes.plain_word, "NAME", "Slurm: a reservation to use.")
    gpus_per_node: str | None = option(
        None, nodes.slurm_gpus, "[TYPE:]N", "Slurm: GPUs on each node. The default is one per rank."
    )
    cpus_per_rank: int | None = option(
        None,
        values.whole_number(1, 4096),
        "N",
        "Slurm: CPUs for each rank. The default is its GPU's share of the node.",
    )
    mem: str | None = option(None, nodes.slurm_memory, "SIZE", "Slurm: memory on each node.")
    jobid: str | None = option(
        None, nodes.slurm_job, "ID", "Slurm: use this running job, and leave it running."
    )
    slurm_arg: tuple[str, ...] = option(
        (),
        nodes.slurm_arguments,
        "ARG",
        "Slurm: one more argument for salloc, or for srun in a job that already runs, as in "
        "--slurm-arg=--exclusive. May be repeated.",
        repeats=True,
    )
    hosts: tuple[str, ...] = option(
        (), nodes.ssh_hosts, "A,B", "Start a node on each of these hosts, with your own ssh."
    )
    join_file: str | None = option(
        None, _join_file, "FILE", "Where --launcher external writes the file for `nbdist join`."
    )
    standalone: bool = option(False, values.switch, "", "One node, whose ranks meet on loopback.")
    rdzv_backend: str | None = option(
        None,
        values.choice("static", "c10d"),
        "static|c10d",
        "static: node ranks are fixed, and the endpoint is the ranks' store. c10d: nodes meet at "
        "the endpoint and are numbered there, and the store is a second port.",
    )
    rdzv_endpoint: nodes.Endpoint | None = option(  # noqa: RUF009
        None,
        nodes.endpoint,
        "HOST[:PORT]",
        "With static, an address of node 0. With c10d, an address of the notebook's machine.",
    )
    rdzv_id: str | None = option(
        None, nodes.plain_word, "ID", "The cluster's name. A node that gives another is refused."
    )
    master_addr: str | None = option(
        None, nodes.host, "HOST", "The address of the ranks' store, on node 0: MASTER_ADDR."
    )
    master_port: int | None = option(
        None, nodes.port, "PORT", "The port of the ranks' store: MASTER_PORT."
    )
    interface: tuple[str, ...] = option(
        (),
        nodes.interfaces,
        "NAME",
        "The network interface to use. Of several, each machine takes the first that it has.",
    )

    # For each option that was given, where its value came from, such as "flag".
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def elastic(self) -> bool:
        return bool(self.nnodes and self.nnodes.elastic)


@dataclass(frozen=True)
class Rendezvous:
    """Where things must listen. Whatever is None or 0 is found automatically."""

    static: bool
    nodes: Endpoint | None  # on the head's machine
    store_host: str | None
    store_port: int
    store_options: tuple[str, ...]  # those that placed the store


def rendezvous_of(options: LaunchOptions) -> Rendezvous:
    static, endpoint = is_static(options), options.rdzv_endpoint
    masters = tuple(_given(options, ("master_addr", "master_port")))
    if endpoint and static:
        port = (options.master_port or STATIC_PORT) if endpoint.port is None else endpoint.port
        return Rendezvous(True, None, endpoint.host, port, ("rdzv_endpoint",))
    if endpoint and endpoint.port is None:
        endpoint = Endpoint(endpoint.host, C10D_PORT)
    return Rendezvous(static, endpoint, options.master_addr, options.master_port or 0, masters)


def is_static(options: LaunchOptions) -> bool:
    """As in torchrun, an endpoint is static by default, unless the number of nodes may change."""
    if options.rdzv_backend:
        return options.rdzv_backend == "static"
    return bool(options.rdzv_endpoint) and not options.elastic


def named_launcher(options: LaunchOptions) -> str | None:
    """The launcher that the options name or imply."""
    return options.launcher or next(iter(_implied(vars(options))), None)


def by_slurm_arg(options: LaunchOptions, name: str) -> str | None:
    """The value that --slurm-arg gives for one of our own Slurm options."""
    for argument in options.slurm_arg:
        if (flag := slurm_flag(argument)) in (flag_of(name), _SHORT_FLAGS.get(name)):
            return argument.removeprefix(flag).removeprefix("=")
    return None


def displaced(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """The earlier options that give way to these: a preset's partition to --launcher local."""
    launcher = given.get("launcher") or next(iter(_implied(given)), None)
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
    gone -= set(given)
    if given.get("device") == "cpu":
        gone.add("gpus")
    if given.get("gpus") and earlier.get("device") == "cpu":
        gone.add("device")
    return gone & set(earlier)


def _implied(given: Mapping[str, Any]) -> dict[str, str]:
    """Each launcher that some of these options belong to, with the first of them."""
    own = {launcher: list(filter(given.get, names)) for launcher, names in _OPTIONS_OF.items()}
    return {launcher: names[0] for launcher, names in own.items() if names}


def _given(options: LaunchOptions, names: Iterable[str]) -> list[str]:
    return [name for name in names if getattr(options, name)]


def check(options: LaunchOptions) -> None:
    """Raises OptionError for options that cannot all be honoured."""
    _check_standalone(options)
    _check_launcher(options)
    _check_size(options)
    _check_rendezvous(options)


def _check_launcher(options: LaunchOptions) -> None:
    implied, launcher = _implied(vars(options)), named_launcher(options)
    for other, name in implied.items():
        if launcher and other != launcher:
            chooser = "launcher" if options.launcher else implied[launcher]
            cause = f"--launcher {launcher}" if options.launcher else flag_of(chooser)
            fact = f"{flag_of(name)} is for the {other} launcher, but {cause} chooses {launcher}."
            raise OptionConflict(f"{fact}\nDrop one of them.", name, chooser)
    if launcher == "ssh" and not options.hosts:
        fact = "--launcher ssh needs to know the hosts."
        raise OptionConflict(f"{fact}\nAdd --hosts a,b.", "launcher")
    if launcher == "external" and (names := _given(options, ("python", "setup"))):
        fact = f"{flag_of(names[0])} cannot apply to nodes that you start yourself."
        fix = "Run `nbdist join` in the environment that the ranks should have."
        raise OptionConflict(f"{fact}\n{fix}", names[0])
    for name in _given(options, (*NEW_JOB_OPTIONS, "mem")):
        if by_slurm_arg(options, name) is not None:
            fact = f"{flag_of(name)} is also given in --slurm-arg."
            raise OptionConflict(f"{fact}\nKeep one of them.", name, "slurm_arg")
    if options.jobid and (names := _given(options, NEW_JOB_OPTIONS)):
        fact = f"{flag_of(names[0])} describes a new job, but --jobid uses one that already runs."
        raise OptionConflict(f"{fact}\nDrop one of them.", names[0], "jobid")


def _check_size(options: LaunchOptions) -> None:
    size, hosts = options.nnodes, len(options.hosts)
    if size and size.most > 1 and options.launcher == "local":
        fact = f"--launcher local is this one machine, but --nnodes is {size}."
        fix = "Use --launcher slurm, --hosts a,b or --launcher external."
        raise OptionConflict(f"{fact}\n{fix}", "launcher", "nnodes")
    if size and hosts and not size.least <= hosts <= size.most:
        fact = f"--nnodes is {size}, but --hosts names {hosts}."
        raise OptionConflict(f"{fact}\nLeave --nnodes out to use them all.", "nnodes", "hosts")
    if "last_call" in options.sources and not options.elastic:
        message = (
            "--last-call is the wait for more nodes than the minimum, and the number of nodes is "
            "fixed.\nGive a range such as --nnodes 1:3, or drop --last-call."
        )
        raise OptionConflict(message, "last_call", "nnodes")


def _check_standalone(options: LaunchOptions) -> None:
    if not options.standalone:
        return
    others = _given(options, ("rdzv_backend", "rdzv_endpoint", "interface"))
    others += ["nnodes"] if options.nnodes and options.nnodes.most > 1 else []
    others += ["hosts"] if len(options.hosts) > 1 else []
    if options.master_addr not in (None, *_LOOPBACK):
        others.append("master_addr")
    if others:
        message = (
            "--standalone is one node whose ranks meet on loopback, which rules out this "
            f"{flag_of(others[0])}.\nDrop one of them."
        )
        raise OptionConflict(message, "standalone", others[0])


def _check_rendezvous(options: LaunchOptions) -> None:
    endpoint, rdzv = options.rdzv_endpoint, rendezvous_of(options)
    if rdzv.static and options.elastic:
        message = (
            "--rdzv-backend static fixes each node's rank, so the number of nodes cannot vary as "
            f"in --nnodes {options.nnodes}.\nUse --rdzv-backend c10d, or one number."
        )
        raise OptionConflict(message, "rdzv_backend", "nnodes")
    if endpoint and rdzv.static:
        for name, wanted in (("master_addr", rdzv.store_host), ("master_port", rdzv.store_port)):
            if getattr(options, name) not in (None, wanted):
                message = (
                    f"{flag_of(name)} {getattr(options, name)} differs from --rdzv-endpoint "
                    f"{endpoint}. With the static backend the endpoint is the ranks' store, so "
                    "MASTER_ADDR and MASTER_PORT equal it.\n"
                    "Drop one of them, or use --rdzv-backend c10d, whose store is a second port."
                )
                raise OptionConflict(message, name, "rdzv_endpoint", "rdzv_backend")
    several = named_launcher(options) == "slurm" and options.nnodes and options.nnodes.least > 1
    for host in (rdzv.store_host, rdzv.nodes and rdzv.nodes.host):
        if several and host in _LOOPBACK:
            raise OptionError(
                f"The nodes of a Slurm job cannot meet at {host}: each has its own loopback.\n"
                "Leave the address out to have one found."
            )
    same_port = rdzv.nodes and rdzv.store_port and rdzv.nodes.port == rdzv.store_port
    here = named_launcher(options) in (None, "local") and not options.nnodes
    if rdzv.nodes and same_port and (here or rdzv.store_host == rdzv.nodes.host):
        message = (
            f"--master-port {rdzv.store_port} is also the port of --rdzv-endpoint. With c10d, "
            "nodes meet at the endpoint and the ranks' store is a second port.\n"
            "Choose another --master-port, or leave it out."
        )
        raise OptionConflict(message, "master_port", "rdzv_endpoint")
