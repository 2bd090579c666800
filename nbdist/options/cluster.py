"""Options for a cluster."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import launching, nodes, values
from nbdist.options.parser import option, options_of, spell_option
from nbdist.placement.bind import parse_bind
from nbdist.system.environment import TORCHRUN_VARIABLES, native_mode

MOST_RANKS_PER_NODE = 512
DEFAULT_KEEP_SECONDS = 3600.0

_USUAL_BACKENDS = ("auto", "gloo", "nccl", "none")


def _backend(value: Any, flag: str) -> str:
    # Plug-ins add backends, so only the ranks' torch can tell whether a name is unknown.
    name = values.text(value, flag).strip().lower()
    if not re.fullmatch(r"[\w-]+|\w+:[\w-]+(,\w+:[\w-]+)*", name):
        wanted = f"{', '.join(_USUAL_BACKENDS)} or a torch backend such as cpu:gloo,cuda:nccl"
        raise values.refuse(flag, wanted, value)
    return name


def _bind(value: Any, flag: str) -> str:
    parse_bind(values.text(value, flag))
    return str(value)


def _env(value: Any, flag: str) -> dict[str, str]:
    found = values.variables(value, flag)
    for name in found:
        if name in TORCHRUN_VARIABLES:
            raise OptionError(
                f"{flag} cannot set {name}: nbdist sets it on each rank, as torchrun does.\n"
                "Leave it out."
            )
    native_mode(found)
    return found


def _keep(value: Any, flag: str) -> float | None:
    if isinstance(value, bool):
        return DEFAULT_KEEP_SECONDS if value else None
    return values.seconds(value, flag)


def _join_file(value: Any, flag: str) -> str:
    return os.path.abspath(values.path(value, flag))


@dataclass(frozen=True)
class ClusterOptions:
    nproc: int | None = option(
        None,
        values.whole_number(1, MOST_RANKS_PER_NODE),
        "N",
        "Ranks per node. The default is one per visible GPU, or 2 with none.",
        aliases=("nproc_per_node",),
    )
    backend: str = option(
        "auto",
        _backend,
        "NAME",
        "auto (NCCL for GPU tensors and gloo for CPU ones), nccl, gloo, any other string that "
        "torch takes, or none to make the process group yourself.",
    )
    device: str = option(
        "auto",
        values.choice("auto", "cuda", "cpu"),
        "auto|cuda|cpu",
        "The kind of device that each rank gets. auto takes GPUs where there are any.",
    )
    gpus: tuple[int, ...] | None = option(
        None, values.number_list, "LIST", "Which of the visible GPUs to use, as in 0,2-3."
    )
    share_gpus: bool = option(
        False,
        values.switch,
        "",
        "Allow more ranks than GPUs, dealt round the GPUs with NCCL between them. For trying "
        "code, not for speed. With a GPU for each rank it changes nothing.",
    )
    bind: str = option(
        "auto",
        _bind,
        "auto|local|none|MAP",
        "The cores of each rank: those near its GPU and a share of the rest (auto), only those "
        "near it (local), any (none), or one CPU list per local rank, joined by colons.",
    )
    threads: int | None = option(
        None,
        values.whole_number(1, 4096),
        "N",
        "Threads for torch, OpenMP and BLAS on each rank. The default is its number of cores.",
    )
    safe_steps: str = option(
        "on",
        values.on_or_off,
        "on|off",
        "On by default: an optimizer step is applied whole, on good gradients, or not at all. "
        "It waits for the collectives before it.",
    )
    env: Mapping[str, str] = option(
        {},
        _env,
        "NAME=VALUE",
        "Set a variable on the ranks, before torch is imported. May be repeated.",
        repeats=True,
    )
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
        30.0, nodes.last_call, "S", "With MIN nodes there, how long to wait for more (30 s)."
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
    dry_run: bool = option(
        False, values.switch, "", "Print what would be launched, and launch nothing."
    )
    keep: float | None = option(
        None,
        _keep,
        "IDLE",
        "Let the cluster outlive the kernel, until it has been idle this long (1h if left out).",
        bare=True,
    )
    preset: str | None = option(
        None, values.text, "NAME", "Take options from this preset of nbdist.toml."
    )

    # For each option that was given, where its value came from, such as "flag".
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if self.device == "cpu" and self.gpus is not None:
            raise OptionError("--gpus chooses GPUs, but --device cpu uses none.\nDrop one of them.")
        launching.check(self)

    @property
    def elastic(self) -> bool:
        return bool(self.nnodes and self.nnodes.elastic)

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.sources}


CLUSTER_OPTIONS = options_of(ClusterOptions)


def spell_options(given: Mapping[str, Any]) -> str:
    """Cluster options as they would stand on a magic's line."""
    spelled = (spell_option(o, given[o.name]) for o in CLUSTER_OPTIONS if o.name in given)
    return " ".join(filter(None, spelled))
