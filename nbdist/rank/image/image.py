"""What is known of some variables once they are taken apart. It holds none of their tensors' data.

Saves hold these records, so a field may be added only with a default.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from nbdist.protocol.recovery import GroupPlan
from nbdist.transfer.storages import StorageBlock, TensorSpan


@dataclass(frozen=True)
class Entry:
    """One variable."""

    bundle: int
    spans: tuple[int, ...]
    groups: tuple[str, ...]
    is_tied: bool  # to this number of ranks, as a group, a mesh, a DTensor or a DDP model is
    has_code: bool  # bytecode, which only this version of Python can run
    digest: bytes  # of all but its tensors' data. Ranks that hold the like have the same.
    holes: tuple[str, ...]  # what it holds that cannot leave the process, as "an open file"
    origin: str = ""  # the cell that last bound it


@dataclass(frozen=True)
class Bundle:
    """Variables that share objects. Each can be rebuilt only after those before it."""

    names: tuple[str, ...]
    stream: bytes
    spans: tuple[int, ...]  # by the numbers that the stream has for them


@dataclass(frozen=True)
class Image:
    variables: dict[str, Entry]
    bundles: list[Bundle]
    spans: list[TensorSpan]
    blocks: list[StorageBlock]
    groups: tuple[GroupPlan, ...]
    left_out: dict[str, str]  # by name, what the variable is, as in "an open file"
    cells: dict[str, str]  # the sources of its functions and origins, by file name
    imports: tuple[str, ...] = ()  # as of `import a.b`, which binds only `a`
    path: tuple[str, ...] = ()  # the user's own folders on sys.path
    order: tuple[str, ...] = ()  # in which the variables are rebuilt
    hook_ids: int = 0  # how many were used

    def needed_for(self, names: Collection[str]) -> Iterator[tuple[Bundle, tuple[str, ...]]]:
        """The bundles of these variables, each with the names that must be read of it."""
        wanted = set(names)
        for bundle in self.bundles:
            if places := [at for at, name in enumerate(bundle.names) if name in wanted]:
                yield bundle, bundle.names[: places[-1] + 1]

    def blocks_for(self, names: Collection[str]) -> set[int]:
        needed = (self.variables[name] for _, some in self.needed_for(names) for name in some)
        return {self.spans[span].block for entry in needed for span in entry.spans}
