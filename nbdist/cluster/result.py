"""What `Cluster.run` gives back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from nbdist.output.transcript import Output
from nbdist.text.ranges import name_ranks


@dataclass(frozen=True, repr=False)
class Result:
    """What the ranks said in a cell. The lists follow `ranks`."""

    ranks: tuple[int, ...]
    outputs: Mapping[int, Output]

    @property
    def stdout(self) -> list[str]:
        return self._text("stdout")

    @property
    def stderr(self) -> list[str]:
        return self._text("stderr")

    def _text(self, stream: str) -> list[str]:
        return [self.outputs.get(rank, Output()).text(stream) for rank in self.ranks]

    def __repr__(self) -> str:
        return f"<nbdist.Result of {name_ranks(self.ranks)}>"

    def _ipython_display_(self) -> None:
        """Its output has been shown already."""
