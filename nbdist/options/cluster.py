"""Options for a cluster. Those for its nodes are in launching.py."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import OptionError
from nbdist.options import launching, values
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


def _or_off(read: values.Reader) -> values.Reader:
    """So that a flag can undo a preset, and a restart an earlier flag."""
    return lambda value, flag: None if value is False or str(value) == "off" else read(value, flag)


@dataclass(frozen=True)
class RankOptions:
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


@dataclass(frozen=True)
class ClusterOptions(launching.LaunchOptions, RankOptions):  # a later base's options come first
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
    autosave: str | None = option(
        None,
        _or_off(values.folder),
        "DIR|off",
        "Save all variables to this folder ahead of the job's time limit, and on SIGTERM or "
        "SIGUSR1. A running cell is stopped between steps first.",
    )
    release_idle: float | None = option(
        None,
        _or_off(values.seconds),
        "TIME|off",
        "When no cell has run for this long, save and give the job or the GPUs back. The next "
        "cell starts again and loads. Without --autosave, it saves beside the notebook.",
    )
    preset: str | None = option(
        None, values.text, "NAME", "Take options from this preset of nbdist.toml."
    )

    # For each variable of --env, where it came from.
    env_sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.device == "cpu" and self.gpus is not None:
            fact = "--gpus chooses GPUs, but --device cpu uses none."
            raise launching.OptionConflict(f"{fact}\nDrop one of them.", "gpus", "device")
        launching.check(self)
        if self.release_idle and launching.named_launcher(self) == "external":
            raise launching.OptionConflict(
                "--release-idle cannot apply to nodes that you start yourself: nbdist could not "
                "start them again.\nDrop it, or give --release-idle off. --autosave works there.",
                *("release_idle", "launcher", "join_file"),
            )

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.sources}


CLUSTER_OPTIONS = options_of(ClusterOptions)


def spell_options(given: Mapping[str, Any]) -> str:
    """Cluster options as they would stand on a magic's line."""
    spelled = (spell_option(o, given[o.name]) for o in CLUSTER_OPTIONS if o.name in given)
    return " ".join(filter(None, spelled))
