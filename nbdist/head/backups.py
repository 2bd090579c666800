"""The head's note of where the ranks' variables can be had back from: a snapshot, and a save."""

import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbdist.errors import IF_SAVED
from nbdist.head.nodes.agents import AgentHandle
from nbdist.head.ranks import Rank
from nbdist.protocol.snapshots import SnapshotPart
from nbdist.protocol.status import SaveStatus
from nbdist.text import units


@dataclass
class Snapshot:
    nodes: Sequence[AgentHandle]  # by rank: whose memory holds its part
    parts: Mapping[int, SnapshotPart]
    cells: int  # how many had run
    filled: set[int]  # the slots that took it, or were rolled back to it
    taken_at: float = field(default_factory=time.monotonic)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts.values())

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts.values() for name in part.names))

    @property
    def age(self) -> float:
        return time.monotonic() - self.taken_at

    @property
    def is_lost(self) -> bool:
        return any(node.gone for node in self.nodes)

    def fits(self, ranks: Sequence[Rank]) -> bool:
        return not self.is_lost and [rank.node for rank in ranks] == list(self.nodes)


@dataclass
class Backups:
    snapshot: Snapshot | None = None
    owed_rollback: bool = False  # an outage has cut an atomic cell short
    save: str = ""  # the folder that was last saved to or loaded, or that --autosave has found
    summary: SaveStatus | None = None  # of that save, so that a status reads no file
    whole_save: str = ""  # the last that was of all variables, if `save` is not
    named_saves: set[str] = field(default_factory=set)

    def note_save(self, folder: str, is_named: bool) -> None:
        if self.save not in self.named_saves:
            self.whole_save = self.save
        self.save = folder
        self.named_saves = self.named_saves - {folder} | ({folder} if is_named else set())

    def load_hint(self) -> str:
        """For ranks on other nodes, of which a snapshot knows nothing."""
        if not self.save:
            return IF_SAVED
        whole, hints = self.save, []
        if self.save in self.named_saves:
            hints = [f"{load_command(self.save)} brings back what was named for it."]
            whole = "" if self.whole_save in self.named_saves else self.whole_save
        if whole:
            hints.insert(0, f"{load_command(whole)} takes all ranks back to that save.")
        return " ".join(hints)

    def way_back(self, ranks: Sequence[Rank]) -> str:
        """The commands that give these ranks their variables back. Pass none for other nodes."""
        ways = []
        if (snapshot := self.snapshot) and snapshot.fits(ranks):
            age = units.age(snapshot.age)
            ways.append(f"%nbdist rollback takes all ranks back to the snapshot of {age} ago.")
        if self.save:
            ways.append(self.load_hint())
        return " ".join(ways) or (
            f"No snapshot or save is known. {IF_SAVED} "
            "Next time, keep your work with %nbdist snapshot or %nbdist save DIR."
        )


def load_command(folder: str) -> str:
    return f"%nbdist load {shlex.quote(folder)}"
