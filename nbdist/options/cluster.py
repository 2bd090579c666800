"""Options for a cluster."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.environment import TORCHRUN_VARIABLES
from nbdist.errors import OptionError
from nbdist.options import values
from nbdist.options.parser import option, options_of, spell_option
from nbdist.placement.bind import parse_bind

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
    return found


def _keep(value: Any, flag: str) -> float | None:
    if isinstance(value, bool):
        return DEFAULT_KEEP_SECONDS if value else None
    return values.seconds(value, flag)


def _python(value: Any, flag: str) -> str:
    return os.path.expanduser(values.text(value, flag))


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
    env: Mapping[str, str] = option(
        {},
        _env,
        "NAME=VALUE",
        "Set a variable on the ranks, before torch is imported. May be repeated.",
        repeats=True,
    )
    python: str | None = option(
        None, _python, "PATH", "The ranks' Python. The default is the notebook's."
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
    start_timeout: float = option(
        600.0, values.seconds, "S", "How long a start may take before it is given up."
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

    def updated(self, given: Mapping[str, Any], source: str = "flag") -> ClusterOptions:
        """These options, with checked values laid over them."""
        sources = {**self.sources, **dict.fromkeys(given, source)}
        return dataclasses.replace(self, **given, sources=sources)

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.sources}


CLUSTER_OPTIONS = options_of(ClusterOptions)


def spell_options(given: Mapping[str, Any]) -> str:
    """Cluster options as they would stand on a magic's line."""
    spelled = (spell_option(o, given[o.name]) for o in CLUSTER_OPTIONS if o.name in given)
    return " ".join(filter(None, spelled))
