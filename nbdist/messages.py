"""What passes between the head, the agents and the ranks."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbdist.errors import Failure


@dataclass(frozen=True)
class Call:
    """Run a function in another process. A Reply with the same id answers it."""

    id: int
    function: str  # "module:name"; for an agent, the name of a method
    kwargs: Mapping[str, Any]
    side: bool = False  # on a rank: use the side thread, which answers during a cell


@dataclass(frozen=True)
class Reply:
    id: int
    value: Any = None
    error: BaseException | None = None


def resolve(function: str) -> Callable[..., Any]:
    """The function that `module:name` stands for."""
    module, _, name = function.partition(":")
    found: Callable[..., Any] = getattr(importlib.import_module(module), name)
    return found


# From the head to an agent. A slot names one rank's process for good, whatever its number.


@dataclass(frozen=True)
class ToRanks:
    slots: tuple[int, ...]
    call: bytes  # a pickled Call, which the agent passes on unread


# From an agent to the head.


@dataclass(frozen=True)
class FromRanks:
    events: list[tuple[int, RankEvent]]  # by slot, each rank's in the order that they happened


@dataclass(frozen=True)
class NodeFault:
    """A process that the node's ranks depend on has ended."""

    process: str
    status: int | None
    log: str


@dataclass(frozen=True)
class Runtime:
    """The software that a node's ranks run on."""

    python: str
    torch: str
    gpu_build: bool
    backends: tuple[str, ...]  # that this torch can use
    unsafe_to_fork: str  # the reason, or empty
    nccl_settings: Mapping[str, str]  # from the environment and the nccl.conf files


# Events of one rank.


@dataclass(frozen=True)
class Began:
    """The rank has started on a Work, and can be interrupted."""


@dataclass(frozen=True)
class Text:
    stream: str  # "stdout" or "stderr"
    text: str


@dataclass(frozen=True)
class Display:
    data: Mapping[str, Any]  # by MIME type, always with text/plain
    metadata: Mapping[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    update: bool = False


@dataclass(frozen=True)
class Clear:
    wait: bool


READING_INPUT, DEBUGGING = "waiting for input", "debugging"


@dataclass(frozen=True)
class State:
    """The rank has stopped at a prompt, or is running again."""

    name: str


@dataclass(frozen=True)
class Question:
    """A prompt at which a rank has stopped."""

    number: int
    prompt: str
    preface: str  # what pdb has said since its last prompt
    secret: bool


@dataclass(frozen=True)
class Exited:
    status: int  # negative for a signal
    out_of_memory: bool = False  # the kernel's out-of-memory killer sent it


@dataclass(frozen=True)
class Answer:
    reply: bytes  # a pickled Reply, which the agent passes on unread


RankEvent = Began | Text | Display | Clear | State | Exited | Answer


# What ranks are given to do.

STANDARD_LIBRARY, PACKAGES = "<standard library>", "<site-packages>"  # in an import path


@dataclass(frozen=True)
class Work:
    """A cell, or a function of ours that is watched and interrupted like one."""

    code: str = ""
    function: str = ""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    number: int = 0  # names the cell in tracebacks: <cell 3>
    import_path: tuple[str, ...] = ()
    # Context managers around the work, as "module:name" with keywords. What each yields is
    # returned in Outcome.reports under its name, after it has been left.
    hooks: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    failure: Failure | None = None
    reports: Mapping[str, Any] = field(default_factory=dict)
