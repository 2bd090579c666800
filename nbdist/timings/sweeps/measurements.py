"""What one run of `p2p` or `collectives` measured. The fields' names are keys of saved files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from nbdist.text import units
from nbdist.timings.links import RankLocation
from nbdist.timings.sweeps.rows import CollectiveRow, PairRow, SlowLink


@dataclass(frozen=True, repr=False, kw_only=True)
class Measurements:
    kind: ClassVar[str]

    rows: tuple[Any, ...]
    created: str
    seconds: float
    machine: tuple[RankLocation, ...]
    software: Mapping[str, str]

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(row.backend for row in self.rows))

    @property
    def sizes(self) -> list[int]:
        return sorted({row.bytes for row in self.rows})

    @property
    def where(self) -> str:
        hosts = list({location.node: location.host for location in self.machine}.values())
        return hosts[0] if len(hosts) == 1 else units.count(len(hosts), "node")


@dataclass(frozen=True, repr=False, kw_only=True)
class P2PMeasurements(Measurements):
    kind: ClassVar[str] = "p2p"

    rows: tuple[PairRow, ...]
    sampled: bool = False
    slow_links: tuple[SlowLink, ...] = ()
    unsettled: int = 0  # links that seemed slow, and that there was no time to try again

    @property
    def ranks(self) -> list[int]:
        """The ranks that took part."""
        return sorted({rank for row in self.rows for rank in (row.src, row.dst)})

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return sorted({(row.src, row.dst) for row in self.rows})

    def by_kind(self) -> dict[tuple[str, str], list[PairRow]]:
        """The rows by backend and kind of link. Pairs that share a core are a kind of their own."""
        kinds: dict[tuple[str, str], list[PairRow]] = {}
        for row in sorted(self.rows, key=lambda row: (row.shared_core, row.link)):
            kinds.setdefault((row.backend, row.label), []).append(row)
        order = self.backends
        return dict(sorted(kinds.items(), key=lambda each: order.index(each[0][0])))


@dataclass(frozen=True, repr=False, kw_only=True)
class CollectiveMeasurements(Measurements):
    kind: ClassVar[str] = "collectives"

    rows: tuple[CollectiveRow, ...]
    members: tuple[int, ...]
    crowded: tuple[int, ...] = ()  # the ranks that take turns on a core
    rounded: bool = False  # whether the sizes are not quite those asked for

    @property
    def sites(self) -> list[RankLocation]:
        """Those of the ranks that took part."""
        return [location for location in self.machine if location.rank in self.members]
