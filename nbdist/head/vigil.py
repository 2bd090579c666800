"""What the head keeps track of for --autosave and --release-idle. `automatic/` acts on it."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbdist.head.operation import Operation
from nbdist.head.state import log
from nbdist.options.cluster import ClusterOptions
from nbdist.protocol.belongings import Surroundings
from nbdist.protocol.status import ClusterStatus, SaveStatus
from nbdist.system.tasks import BackgroundTasks
from nbdist.text import units


@dataclass
class Release:
    """It lasts from the release until the save has been loaded, or a restart has given it up."""

    fact: str  # what was given back
    save: SaveStatus | None  # None if the ranks had no variables
    was: ClusterStatus
    cells: int
    surroundings: Sequence[Surroundings]  # by rank
    had_snapshot: bool
    ambient: Sequence[bytes] = ()  # by rank, the random states, where no save has them

    def describe(self) -> str:
        if not self.save:
            return f"{self.fact} They had no variables. The next cell starts them again."
        return (
            f"{self.fact} The variables are in {self.save.folder}. The next cell starts the ranks "
            "again and loads them."
        )


@dataclass
class Vigil:
    folder: str = ""  # where automatic saves go
    watches: BackgroundTasks = field(default_factory=BackgroundTasks)
    saver: asyncio.Task[None] | None = None

    # The ranks, and the save in that folder.
    used_at: float = field(default_factory=time.monotonic)
    changed: bool = False  # since the start, or since all was saved there or loaded from there
    ancestor: float | None = None  # when the save was made that the variables go on from
    since: float = -math.inf  # when it was written or loaded, on the monotonic clock
    cells: int = 0  # how many had run then
    generation: int = 0  # of the process groups then
    models: Mapping[str, str] = field(default_factory=dict)  # then, with the cell that built each
    left_out: frozenset[str] = frozenset()  # of that save, if this head wrote it
    saved_at: float = -math.inf  # by itself, on the monotonic clock
    tried_at: float = -math.inf
    outcome: str = ""  # of the last automatic save, in words
    cause: str = ""  # of the save in the folder, if --autosave made it
    failed: bool = False
    set_aside: str = ""  # in words, where a save of other variables has gone

    # A save that is asked for.
    due: str = ""  # its cause
    by_signal: bool = False
    ends_head: bool = False
    roused: asyncio.Event = field(default_factory=asyncio.Event)
    stoppable: Operation | None = None  # the running one, if it is of a kind that may take long
    stopped: Operation | None = None
    has_interrupted: bool = False  # it, where the user had not
    is_saving: bool = False

    # The time limit.
    size: int = 0  # of a save, at best knowledge
    pace: float = 0.0  # seconds for each step of the running cell
    rate: float | None = None  # bytes a second, as measured
    saves_at: float | None = None  # seconds before the limit
    saved_ahead: bool = False

    # Idleness.
    release: Release | None = None
    refusal: str = ""  # why the ranks were not released

    def note_use(self) -> None:
        self.used_at = time.monotonic()

    def begin_anew(self) -> None:
        """For empty ranks, perhaps in another job."""
        self.changed = self.failed = self.saved_ahead = False
        self.ancestor, self.left_out, self.saved_at = None, frozenset(), -math.inf
        self.outcome = self.cause = self.refusal = ""

    def ask_for_save(self, cause: str, by_signal: bool = False) -> None:
        """Stops the running cell. A signal comes many times over, so the first cause stands."""
        if not self.due:
            log.info("A save is due: %s", cause)
        self.due, self.by_signal = self.due or cause, self.by_signal or by_signal
        self.roused.set()
        if (running := self.stoppable) and self.stopped is not running:
            self.stopped = running
            running.note(f"{self.due}. Stopping this cell, to save to {self.folder}.", True)
            self.has_interrupted = not running.interrupts  # a second one would cut the step
            if self.has_interrupted:
                running.interrupt(shown=0)  # which confirms no offer to replace a rank

    def caveat(self, save: str, cells: int) -> str:
        """What to know before loading that save, when so many cells have run."""
        if self.failed:
            return self.outcome
        if save != self.folder or self.ancestor is None:
            return ""
        cause = f"{self.cause}, and --autosave made it. " * bool(self.cause)
        return (cause + "Cells have run since that save." * (cells > self.cells)).strip()

    def describe(self, options: ClusterOptions) -> tuple[str, ...]:
        lines = [self.outcome, self.refusal]
        if options.autosave and self.saves_at is not None and not self.saved_ahead:
            lines.append(f"--autosave saves {units.age(self.saves_at)} before the job's end.")
        if options.release_idle and not (options.autosave or self.release):
            lines.append(f"--release-idle saves to {self.folder}.")
        return tuple(filter(None, lines))
