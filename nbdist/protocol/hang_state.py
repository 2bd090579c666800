"""What ranks tell the head about their communication: the evidence for a verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

# No member can finish one of these before every member has begun it.
_NEED_EVERY_MEMBER = {"all_reduce", "all_gather", "reduce_scatter", "barrier", "new_group"}


@dataclass(frozen=True)
class CommOp:
    """A collective, send or receive that a rank has begun."""

    name: str
    members: tuple[int, ...]  # every rank that may take part, this one included
    channel: str = ""  # the members number their operations on a channel alike
    number: int | None = None  # gloo's sends and receives match by tag, and have none
    tensors: str = ""
    background: bool = False  # begun by a thread that outlives the cell
    binding: bool = False  # the rank cannot go on without it, whatever else finishes
    over_sockets: bool = False  # its progress shows in `RankState.traffic`
    # On NCCL, which waits for ever if the members differ in one of these.
    size: int | None = None  # in bytes
    root: int | None = None
    splits: tuple[tuple[int, ...], ...] | None = None  # all_to_all's bytes to and from each member

    @property
    def pairwise(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def needs_every_member(self) -> bool:
        return self.name in _NEED_EVERY_MEMBER or self.pairwise or self.binding


@dataclass(frozen=True)
class Launch:
    """An NCCL kernel that a rank's GPU has not finished: one operation, or a batch of them."""

    number: int  # among the rank's own
    communicator: str
    operations: tuple[CommOp, ...]
    started: bool  # the GPU has reached it
    behind: tuple[int, ...] = ()  # the launches that must finish first
    detached: bool = False  # asynchronous, and not waited for yet
    may_stay_open: bool = False  # the cell can end well without it
    call: str = ""
    where: str = ""
    during: str = ""


@dataclass(frozen=True)
class PendingError:
    """An error that has not ended the cell: it is still being handled, or has ended a thread."""

    name: str
    where: str
    thread: str = ""  # the one that it has ended


@dataclass(frozen=True)
class UnjudgedWait:
    """A wait that may end by itself, or that the cell may not depend on."""

    call: str
    where: str
    why: str  # it can get no verdict
    operations: tuple[CommOp, ...] = ()  # as far as they are known
    mark: int = 0  # tells it from the next such wait


class Phase(Enum):
    RUNNING = "running"  # computing, sleeping, or too busy to answer
    WAITING = "waiting"
    ENDED = "ended"
    RAISED = "raised"
    EXCLUDED = "excluded"  # left out by --ranks


@dataclass(frozen=True)
class RankState:
    """One rank at one moment. Two equal states mean that nothing happened between them."""

    rank: int
    phase: Phase = Phase.RUNNING
    waits: tuple[CommOp, ...] = ()  # it goes on when one of these finishes
    queue: tuple[Launch, ...] = ()  # the first on each channel
    held_by: tuple[int, ...] = ()  # it goes on when all of these launches have finished
    latest: tuple[CommOp, ...] = ()  # its unfinished collectives, and each channel's last
    begun: Mapping[str, int] = field(default_factory=dict)  # by channel
    threads: tuple[str, ...] = ()  # the user's threads that could still communicate
    activity: int = 0  # changes whenever the waiting threads run
    traffic: int | None = None  # changes whenever bytes move; None while some are on their way
    call: str = ""  # the wait in the user's words, where they differ from the operation's
    where: str = ""  # as in "line 3"
    during: str = ""  # as in ", in DDP's backward pass"
    error: str = ""  # the name of what it raised
    after: str = ""  # the error that led to that one, and its place
    overflowed: bool = False  # gloo was sent more than the receiving tensor holds
    idle: bool = False  # it runs no cell; the head knows how the last one ended
    gpu_busy: bool = False  # when idle: its GPU has not reached the end of the last cell
    gpu_error: str = ""  # when idle: a sticky one
    nccl_error: str = ""  # met in the background
    unwatchable: str = ""  # why this rank cannot be watched
    # For the wording alone. No verdict rests on these.
    pending_error: PendingError | None = field(default=None, compare=False)
    unjudged: tuple[UnjudgedWait, ...] = field(default=(), compare=False)


@dataclass
class CellCounts:
    """The little that a rank counts at the end of every cell."""

    begun: Mapping[str, int] = field(default_factory=dict)  # collectives, by channel
    group_count: int = 0  # torch names each new group after this
    communicated: bool = False  # in this cell
    on_gloo: bool = False  # some of it
    left_open: bool = False  # it began a send or receive in this cell, and did not wait for it
    unfinished: bool = False  # a collective, or the GPU, may still be at work
    broken: bool = False  # a connection has failed
    gpu_error: str = ""  # a sticky one
    nccl_error: str = ""  # met in the background


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str
    code: str
    users: bool  # as against a library's
