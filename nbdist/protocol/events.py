"""What agents and ranks tell the head unasked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nbdist.output.events import Clear, Display, Text

# From the head to an agent. A slot names one rank's process for good, whatever its number.


@dataclass(frozen=True)
class ToRanks:
    slots: tuple[int, ...]
    request: bytes  # which the agent passes on unread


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
class AgentError:
    """Something has failed in an agent, which goes on."""

    fact: str


@dataclass(frozen=True)
class Signalled:
    """With --autosave: an agent or a rank has had a signal that would have ended it."""

    number: int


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
    """The rank has started on a RunRequest, and can be interrupted."""


RUNNING, READING_INPUT, DEBUGGING = "running", "waiting for input", "debugging"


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
class Logged:
    """Points of `nbdist.log`."""

    points: dict[str, str]  # by name, as `metrics.pack_points` gives them
    owed: int  # how many more wait for the rank's GPU
    lost: int


@dataclass(frozen=True)
class Exited:
    status: int  # negative for a signal
    out_of_memory: bool = False  # the kernel's out-of-memory killer sent it


@dataclass(frozen=True)
class Answer:
    reply: bytes  # which the agent passes on unread


RankEvent = Began | Text | Display | Clear | State | Logged | Signalled | Exited | Answer


def check(event: object) -> RankEvent:
    """Refuse an event with a field of the wrong type, before that gets into anything lasting."""
    match event:
        case (
            Began()
            | Text("stdout" | "stderr", str())
            | Display({"text/plain": _}, dict(), str() | None, bool())
            | Clear(bool())
            | State(str())
            | Logged(dict(), int(), int())
            | Signalled(int())
            | Exited(int(), bool())
            | Answer(bytes())
        ):
            return event
    raise TypeError(f"Not a well-formed event: {type(event).__name__}")
