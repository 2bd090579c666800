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
from nbdist.saves.manifest import SaveManifest
from nbdist.text import units
from nbdist.text.ranges import name_ranks

_NAMED = "what was named for it"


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
    partial: dict[str, str] = field(default_factory=dict)  # by folder, what such a save has

    @property
    def is_save_named(self) -> bool:
        return self.partial.get(self.save) == _NAMED

    def note_save(self, folder: str, manifest: SaveManifest, set_aside: str = "") -> None:
        """`set_aside` is where the save that was in this folder has gone."""
        if self.save not in self.partial:
            self.whole_save = self.save
        if set_aside and self.whole_save == folder and folder not in self.partial:
            self.whole_save = set_aside
        self.save = folder
        self.partial.pop(folder, None)
        if manifest.is_named:
            self.partial[folder] = _NAMED
        elif manifest.emptied:
            self.partial[folder] = f"all but what {name_ranks(manifest.emptied)} had lost"

    def load_hint(self) -> str:
        """For ranks on other nodes, of which a snapshot knows nothing."""
        if not self.save:
            return IF_SAVED
        whole, hints = self.save, []
        if self.save in self.partial:
            hints = [f"{load_command(self.save)} brings back {self.partial[self.save]}."]
            whole = "" if self.whole_save in self.partial else self.whole_save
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
